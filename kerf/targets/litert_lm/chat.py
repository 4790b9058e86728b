"""The engine needs a model's tokenizer, its start and stop tokens, and its chat template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kerf.core.errors import KerfError
from kerf.nets.hub.presets import is_preset, preset_texts
from kerf.utils.files import open_text

_TEMPLATE = "chat_template.jinja"
_FILES = ("config", "generation_config", "tokenizer_config", "tokenizer")
_LONGEST = 4096
"""This is the engine's default limit on a text. An app may set another."""
_TURNS = {
    "<|im_end|>": ("<|im_start|>", "\n", "<|im_end|>\n", "assistant"),
    "<|eot_id|>": ("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "assistant"),
    "<end_of_turn>": ("<start_of_turn>", "\n", "<end_of_turn>\n", "model"),
}
"""By the token that ends a turn: what comes before a role, after it and after the text, and the
model's own role. A model that was loaded in Python has only its vocabulary to tell."""
_PLAIN = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_AS_TEXTS = (
    "{% set kerf = namespace(all=[]) %}{% for each in messages %}"
    "{% set text = each['content'] if each['content'] is string else "
    "each['content'] | map(attribute='text') | join %}"
    "{% set kerf.all = kerf.all + [dict(each, content=text)] %}"
    "{% endfor %}{% set messages = kerf.all %}"
)
"""The engine gives a message's content as a list of parts, and most templates take it for text."""


class Chat(NamedTuple):
    tokenizer: bytes
    is_sentencepiece: bool
    template: str
    start: int | None
    stops: list[int]
    longest: int


def source_texts(model: str | None, given: str | None) -> dict[str, str]:
    """Return the files of the model's preset, or of the preset or template that is `given`."""
    names = [*(f"{name}.json" for name in _FILES), _TEMPLATE]
    if given and is_preset(given):
        return preset_texts(given, names)
    texts = preset_texts(model, names) if model and is_preset(model) else {}
    try:
        if given:
            with open_text(Path(given).expanduser()) as file:
                texts[_TEMPLATE] = file.read()
    except (OSError, UnicodeError) as error:
        raise KerfError(
            f"--chat_template is a Jinja file in UTF-8, or a preset; {given} is neither."
        ) from error
    return texts


def chat_of(preprocessor: Any, texts: Mapping[str, str], positions: int | None) -> Chat:
    own = preprocessor.tokenizer
    config, generation, described = (json.loads(texts.get(f"{x}.json", "{}")) for x in _FILES[:3])
    is_sentencepiece = hasattr(own, "proto")
    words = {word: number for number, word in enumerate(own.get_vocabulary())}
    words = words if is_sentencepiece else own.vocabulary
    ends = [end for end in _TURNS if end in words]
    template = texts.get(_TEMPLATE) or described.get("chat_template")
    if isinstance(template, list):
        template = next(x["template"] for x in template if x["name"] == "default")
    if not template:
        template = _usual_template(*_TURNS[ends[0]]) if ends and not described else _PLAIN
    start = getattr(own, "start_token_id", None) if preprocessor.add_start_token else None
    if start == words.get("<|im_start|>"):  # It starts each turn, and not the text.
        start = None
    stops = [own.end_token_id, *(words[end] for end in ends)]
    for listed in (each.get("eos_token_id") for each in (config, generation)):
        stops += listed if isinstance(listed, list) else [listed]
    end = described.get("eos_token") or own.end_token
    end = json.dumps(end["content"] if isinstance(end, dict) else end)
    return Chat(
        own.proto if is_sentencepiece else (texts.get("tokenizer.json") or _pairs(own)).encode(),
        is_sentencepiece,
        # The engine itself puts the start token first.
        f"{{% set bos_token = '' %}}{{% set eos_token = {end} %}}{_AS_TEXTS}{template}",
        start,
        [token for token in dict.fromkeys(stops) if token is not None],
        min(positions or config.get("max_position_embeddings") or _LONGEST, _LONGEST),
    )


def _usual_template(before: str, between: str, after: str, own: str) -> str:
    before, between, after, own = map(json.dumps, (before, between, after, own))
    role = f"({own} if message['role'] in ['assistant', 'model'] else message['role'])"
    turn = f"{{{{ {before} + {role} + {between} + message['content'] + {after} }}}}"
    return (
        f"{{% for message in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {before} + {own} + {between} }}}}{{% endif %}}"
    )


def _pairs(tokenizer: Any) -> str:
    """Return the tokenizer.json that splits a text as KerasHub's byte-pair tokenizer does."""
    import tokenizers
    from keras_hub.src.tokenizers.byte_pair_tokenizer import SPLIT_PATTERN_TOKENIZERS

    merges = [tuple(x.split(" ")) for x in tokenizer.merges if not x.startswith("#version:")]
    found = tokenizers.Tokenizer(tokenizers.models.BPE(dict(tokenizer.vocabulary), merges))
    found.add_special_tokens([*(tokenizer.unsplittable_tokens or ())])
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(SPLIT_PATTERN_TOKENIZERS), "isolated")
    bytewise = steps.ByteLevel(add_prefix_space=tokenizer.add_prefix_space, use_regex=False)
    found.pre_tokenizer = steps.Sequence([split, bytewise])
    found.decoder = tokenizers.decoders.ByteLevel()
    return found.to_str()
