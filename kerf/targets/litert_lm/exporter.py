"""model.litertlm is built from the named weights, with no converter and no float file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kerf.core.errors import KerfError
from kerf.core.quantized import Quantized
from kerf.core.report import FileReport
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.hub.tasks import preprocessor_of
from kerf.nets.language.attention import MASKED, CausalAttention
from kerf.nets.language.families import family_of, rebuilt
from kerf.nets.net import Net, Origin
from kerf.targets.exporter import Exporter, ExportNotes
from kerf.targets.litert.running import cores
from kerf.targets.litert_lm.bundle import read_model, write_bundle
from kerf.targets.litert_lm.chat import Chat, chat_of, source_texts
from kerf.targets.litert_lm.examining import examined
from kerf.targets.litert_lm.graph import DECODE, model_file
from kerf.utils.arrays import Array


class LiteRTLMExporter(Exporter):
    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._chat = lru_cache(maxsize=1)(_chat)

    def check_model(self, model: Any) -> None:
        family_of(model)
        if preprocessor_of(model) is None:
            raise KerfError("The model has no preprocessor, and the file needs its tokenizer.")

    def opened(self, net: Net, inputs: Sequence[Array]) -> Net:
        texts = source_texts(self.options.model, self.options.chat_template)
        result = rebuilt(net, inputs)
        assert result.origin is not None
        return replace(result, origin=replace(result.origin, texts=texts))

    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        content, types = model_file(net, quantized)
        caches = sum(isinstance(layer, CausalAttention) for layer in net.layers.values())
        write_bundle(path, content, caches, self._chat(net.origin))
        figures: FileReport = {"kernel_types": dict(types)}
        return ExportNotes([], figures, rounds_activations=bool(quantized.weights))

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        """The graph of `decode` takes a whole text too. The engine scores a token at a time."""
        interpreter = Interpreter(model_content=read_model(path), num_threads=threads or cores())
        runner, names = interpreter.get_signature_runner(DECODE), [x.name for x in net.inputs]
        caches = {k: x["shape"] for k, x in runner.get_input_details().items() if "cache" in k}

        def logits(tokens: Array, real: Array) -> Array:
            seen = np.tril(np.ones((len(tokens),) * 2, bool)) & real.astype(bool)
            given = {k: np.zeros((1, x[1], len(tokens), x[3]), "f4") for k, x in caches.items()}
            given |= {
                "tokens": tokens[None].astype("i4"),
                "input_pos": np.arange(len(seen), dtype="i4"),
            }
            return runner(**given, mask=np.where(seen, 0, MASKED).astype("f4")[None, None])[
                "logits"
            ]

        def predict(inputs: Sequence[Array]) -> list[Array]:
            given = dict(zip(names, inputs, strict=True))
            return [np.concatenate([*map(logits, given["token_ids"], given["padding_mask"])])]

        return predict

    def examine(self, job: Job, net: Net, path: Path, loaded: Predict) -> FileReport:
        given = (loaded, self._chat(net.origin), self.options.latency_threads)
        return {"generation": examined(job, net, path.absolute(), *given)}


EXPORTER = LiteRTLMExporter


def _chat(origin: Origin) -> Chat:
    positions = getattr(origin.net.model.backbone, "max_sequence_length", None)
    return chat_of(origin.preprocessor, origin.texts, positions)
