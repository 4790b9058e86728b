"""A model with layers for text gets a model.tflite that takes ids, and a file on making those."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter
from keras import layers

from kerf.core.errors import KerfError
from kerf.core.quantized import Quantized, Tolerance
from kerf.core.report import LayerDamage
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.decoding import joined
from kerf.nets.net import Net
from kerf.nets.opening.opener import CannotOpenError, is_closed, opened
from kerf.nets.vocabularies import LOOKUPS
from kerf.targets.exporter import ExportNotes
from kerf.targets.litert import VOCABULARIES
from kerf.targets.litert.damage.forms import named_like
from kerf.targets.litert.damage.layers import Walk
from kerf.targets.litert.exporter import LiteRTExporter
from kerf.targets.litert.lookups import ABSENT
from kerf.targets.litert.running import loaded
from kerf.targets.litert.token_ids import IdNet, TextCall, encoder_of, taking_ids
from kerf.utils.arrays import Array

FORMAT = "kerf-vocabularies"
VERSION = 1
_SETTINGS = (
    *("standardize", "split", "ngrams", "output_sequence_length"),
    *("num_bins", "salt", "mask_value", "mask_token", "num_oov_indices"),
)


class IdExporter(LiteRTExporter):
    """Its callers deal in the model's own inputs. Any other model passes straight through."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._behind = lru_cache(maxsize=2)(taking_ids)

    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        if (behind := self._behind(net)) is None:
            return super().write(net, path, quantized)
        written = super().write(behind, path, _on_ids(quantized, behind))
        pairs = zip(behind.inputs, behind.feeds, strict=True)
        made = {port.name: _recipe(behind, x) for port, x in pairs if isinstance(x, TextCall)}
        document = {"format": FORMAT, "version": VERSION, "inputs": made}
        path.with_name(VOCABULARIES).write_text(json.dumps(document, default=_name) + "\n", "utf-8")
        note = (
            f"it takes {', '.join(made)} in place of raw values, as LiteRT can't split text or "
            f"hash; {VOCABULARIES} tells how to make them"
        )
        return replace(written, notes=[note, *written.notes])

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        if (behind := self._behind(net)) is None:
            return super().load(net, path, threads)
        return _after(behind.from_raw, super().load(behind, path, threads))

    def load_any(self, net: Net, path: Path) -> Predict:
        content, ports, feed = self._opened(net, path)
        return _after(feed, loaded(content, ports))

    def damage(self, job: Job, path: Path, samples: int) -> list[LayerDamage]:
        return self.walk(job, path).layers(samples)

    def walk(self, job: Job, path: Path) -> Walk:
        net = job.teacher
        if net.origin is None and is_closed(net):
            with suppress(CannotOpenError):
                net = opened(net, job.data.train.take(slice(3)).inputs)
        if net.graph is None:
            raise KerfError("The model's layers can't be told apart. Give a Functional model.")
        return Walk(job, net, *self._opened(joined(job.teacher), path))

    def _opened(self, net: Net, path: Path) -> tuple[bytes, Net, Predict]:
        """Return the file with Kerf's names, the net that has its ports, and what feeds it."""
        if (content := path.read_bytes())[4:8] != b"TFL3":
            raise KerfError(f"{path} is no .tflite file.")
        Interpreter(model_content=content)  # It refuses a damaged file, which Python would misread.
        behind = self._behind(net)
        return (
            named_like(content, behind or net),
            behind or net,
            behind.from_raw if behind else list,
        )

    def runner(
        self, net: Net, path: Path, threads: int, inputs: Sequence[Array]
    ) -> Callable[[], object]:
        if behind := self._behind(net):
            net, inputs = behind, behind.from_raw(inputs)
        return super().runner(net, path, threads, inputs)


def _after(first: Predict, second: Predict) -> Predict:
    return lambda inputs: second(first(inputs))


@dataclass(frozen=True)
class _ToleranceOnIds:
    raw: Tolerance
    from_raw: Predict

    @property
    def batches(self) -> Sequence[Sequence[Array]]:
        return [*map(self.from_raw, self.raw.batches)]

    def excess(self, predict: Predict, reference: Predict) -> float:
        return self.raw.excess(_after(self.from_raw, predict), _after(self.from_raw, reference))


def _on_ids(quantized: Quantized, net: IdNet) -> Quantized:
    training, tolerance = quantized.training, quantized.tolerance
    # A longer text has larger counts.
    grows = (isinstance(feed, TextCall) or feed in quantized.unbounded for feed in net.feeds)
    return replace(
        quantized,
        calibration=[*map(net.from_raw, quantized.calibration)],
        training=(lambda: map(net.from_raw, training())) if training else None,
        unbounded=frozenset(place for place, each in enumerate(grows) if each),
        tolerance=_ToleranceOnIds(tolerance, net.from_raw) if tolerance else None,
    )


def _recipe(net: IdNet, site: TextCall) -> dict[str, Any]:
    layer = net.layers[site.path]
    config, encoder = layer.get_config(), encoder_of(layer)
    recipe = {
        "from": [net.raw_inputs[place].name for place in net.sources[site]],
        "layer": site.path,
        "class": type(layer).__name__,
        **{key: config[key] for key in _SETTINGS if key in config},
    }
    if isinstance(layer, layers.TextVectorization):
        recipe["padding"] = 0 if encoder.output_mode == "int" else ABSENT
    if isinstance(encoder, LOOKUPS):
        recipe["tokens"] = encoder.get_vocabulary()
    return recipe


def _name(value: Any) -> Any:
    """A function of the user's, such as one that standardizes, is given by its name."""
    return (
        value.item() if hasattr(value, "item") else getattr(value, "__name__", type(value).__name__)
    )
