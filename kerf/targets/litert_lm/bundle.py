"""A .litertlm file is sections: the model, its tokenizer, and what the engine must know of both."""

import io
import tempfile
from pathlib import Path

from kerf.targets.litert_lm.chat import Chat

_LONGEST = 2**17


def write_bundle(path: Path, model: bytes, caches: int, chat: Chat) -> None:
    import litert_lm_builder as builders
    from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

    about = llm_metadata_pb2.LlmMetadata(
        max_num_tokens=chat.longest, jinja_prompt_template=chat.template
    )
    about.llm_model_type.generic_model.SetInParent()
    if chat.start is not None:
        about.start_token.token_ids.ids.append(chat.start)
    for token in chat.stops:
        about.stop_tokens.add().token_ids.ids.append(token)
    # Only from this does the engine learn that a cache grows with the text.
    executor = executor_metadata_pb2.ExecutorMetadata()
    for number in range(caches):
        for kind in ("key", "value"):
            sides = ("prefill_input", "prefill_output", "decode_input", "decode_output")
            executor.llm_executor_metadata.state_buffers.add(
                **{f"{side}_name": f"kv_cache_{kind[0]}_{number}" for side in sides},
                type=f"TYPE_GLOBAL_{kind.upper()}_CACHE",
                sequence_axis=2,
                maximum_sequence_length=_LONGEST,
            )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, path.open("wb") as file:

        def saved(name: str, content: bytes) -> str:
            Path(folder, name).write_bytes(content)
            return str(Path(folder, name))

        builder = builders.LitertLmFileBuilder()
        builder.add_llm_metadata(saved("about.pb", about.SerializeToString()))
        builder.add_executor_metadata(saved("executor.pb", executor.SerializeToString()))
        if chat.is_sentencepiece:
            builder.add_sentencepiece_tokenizer(saved("tokenizer.model", chat.tokenizer))
        else:
            builder.add_hf_tokenizer(saved("tokenizer.json", chat.tokenizer))
        kind = builders.TfLiteModelType.PREFILL_DECODE
        builder.add_tflite_model(saved("model.tflite", model), kind).build(file)


def read_model(path: Path) -> bytes:
    """Return the .tflite file inside."""
    from litert_lm_builder import litertlm_header_schema_py_generated as header
    from litert_lm_builder.litertlm_peek import read_litertlm_header

    listed = read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
    sections = map(listed.Objects, range(listed.ObjectsLength()))
    section = next(x for x in sections if x.DataType() == header.AnySectionDataType.TFLiteModel)
    with path.open("rb") as file:
        file.seek(section.BeginOffset())
        return file.read(section.EndOffset() - section.BeginOffset())
