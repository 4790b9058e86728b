"""The user's own function judges a model, in any way. It is given a function that predicts."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from kerf.core.column import as_bytes
from kerf.core.data import Samples
from kerf.core.errors import KerfError
from kerf.data_sources.targets import targets_of
from kerf.evaluation.meters import Answers, Meter
from kerf.evaluation.metric import Metric
from kerf.evaluation.output_metrics import OutputMetric, is_an_error
from kerf.evaluation.task import Predict, Task
from kerf.nets.decoding import joined
from kerf.nets.net import Net
from kerf.utils.arrays import Array
from kerf.utils.text import gist

_PARTS = 10
"""The function also sees this many parts of the samples, whose spread gives its sampling error."""


class _Outside(Meter):
    """It only says which output a figure is filed under."""

    def update(self, state: Array, answers: Answers) -> Array:
        raise NotImplementedError("The user's function sees the answers, and no meter does.")


@dataclass(frozen=True)
class Decoded:
    """A file with a decoder answers Kerf's meters with its heads, and the user's function whole."""

    heads: Predict
    whole: Predict

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return self.heads(inputs)


class Evaluation:
    def __init__(self, function: Callable[..., Any], net: Net, batch_size: int) -> None:
        self._function, self._net, self._size = function, net, batch_size
        self._name = getattr(function, "__name__", type(function).__name__).strip("<>")
        try:
            inspect.signature(function).bind(None, None)
            self.takes_data = True
        except TypeError:
            self.takes_data = False
        whole = joined(net)
        outputs = whole.nested_outputs([port.zeros().repeat(2, axis=0) for port in net.inputs])
        self._outputs = keras.tree.pack_sequence_as(outputs, list(range(len(whole.outputs))))
        self._names: list[str] = []

    def added_to(self, task: Task, samples: Samples) -> Task:
        """Try the function on the original, and let its first figure be the one that is held."""
        figures = self._figures(self._net.predict, samples)
        self._names = [*figures]
        if not math.isfinite(first := figures[self._names[0]]):
            raise KerfError(f"--evaluate gives the original model {first}. It must give a number.")
        metrics = [
            OutputMetric(
                Metric(name, not is_an_error(name), value > 1),
                _Outside(task.head),
                task.judged,
                title=name,
            )
            for name, value in figures.items()
        ]
        others = [
            replace(x, held=False, title=f"Kerf's {x.title}" if x.title in figures else x.title)
            for x in task.output_metrics
        ]
        own = (replace(metrics[0], held=True), *metrics[1:])
        return replace(task, output_metrics=tuple(others), evaluation=self, own_metrics=own)

    def measure(self, predict: Predict, samples: Samples, width: int) -> dict[str, Array]:
        """Return each figure's row of a `Measurement` with this many columns."""
        whole = self._figures(predict, samples)
        rows = {name: np.r_[whole[name], np.full(width - 1, np.nan)] for name in self._names}
        if self.takes_data and (count := min(_PARTS, width - 1, len(samples))) > 1:
            parts = (samples.select(slice(start, None, count)) for start in range(count))
            figures = [self._figures(predict, part) for part in parts]
            for name, row in rows.items():
                # These stand for the figure without each part, as they would be for a mean.
                each = np.array([part[name] for part in figures])
                row[1 : count + 1] = row[0] + (np.nanmean(each) - each) / (count - 1)
        return rows

    def _figures(self, predict: Predict, samples: Samples) -> dict[str, float]:
        data = [_Batches(samples, self._net, self._size)] if self.takes_data else []
        try:
            found = self._function(self._as_the_model(predict), *data)
            found = found if isinstance(found, Mapping) else {self._name: found}
            figures = {str(name): float(value) for name, value in found.items()}
        except Exception as error:  # The user's function may raise anything.
            raise KerfError(
                f"--evaluate failed with {type(error).__name__}: {gist(error)}. It takes (predict, "
                "batches) or (predict), and returns a number or a dict of numbers."
            ) from error
        if not figures or not figures.keys() >= set(self._names):
            raise KerfError("--evaluate must return the same names each time, and at least one.")
        return figures

    def _as_the_model(self, predict: Predict) -> Callable[[Any], Any]:
        """Return a function of any number of samples, nested as the model has them."""

        def whole(inputs: Sequence[Array]) -> list[Array]:
            if isinstance(predict, Decoded):
                return predict.whole(inputs)
            decoder, outputs = self._net.decoder, predict(inputs)
            return decoder.predict(inputs, outputs) if decoder else outputs

        def answer(given: Any) -> Any:
            inputs = self._flat(given)
            count = math.ceil(len(inputs[0]) / self._size)
            parts = zip(*(np.array_split(values, count) for values in inputs), strict=True)
            outputs = [*map(np.concatenate, zip(*map(whole, parts), strict=True))]
            return keras.tree.map_structure(outputs.__getitem__, self._outputs)

        return answer

    def _flat(self, given: Any) -> Sequence[Array]:
        ports = self._net.inputs
        if isinstance(given, Mapping):
            given = [given[port.name if port.name in given else port.alias] for port in ports]
        elif len(ports) == 1 and not keras.tree.is_nested(self._net.structure):
            given = [given]
        pairs = zip(ports, map(np.asarray, given), strict=True)
        return [as_bytes(x) if port.is_text else x.astype(port.dtype) for port, x in pairs]


class _Batches:
    """It yields (x, y), as often as it is asked to. `x` is what the model takes."""

    def __init__(self, samples: Samples, net: Net, size: int) -> None:
        self._samples, self._net, self._size = samples, net, size

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for positions in self._samples.batch_positions(self._size):
            inputs = self._samples.take(positions).inputs
            nested = keras.tree.map_structure(inputs.__getitem__, self._net.structure)
            yield nested, targets_of(self._samples, positions)
