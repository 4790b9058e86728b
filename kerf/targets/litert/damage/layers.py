"""A file's error, bytes and time are laid to the layers of the model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kerf.core.noise import Noise
from kerf.core.report import LayerDamage
from kerf.evaluation.attribution import error_shares, layers_of, run_changed
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.litert.damage import costs
from kerf.targets.litert.damage.forms import float_twin
from kerf.targets.litert.damage.pairing import Pair, Rows, paired, stacked, thinned
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.ports import affine_of
from kerf.targets.litert.running import exposed
from kerf.utils.arrays import Array, one_by_one

_NUMBERS = (Type.FLOAT32, Type.INT8, Type.UINT8, Type.INT16, Type.INT32, Type.INT64, Type.BOOL)
_VALUES = 10_000_000
"""A batch has as many samples as have this many values inside."""
REST = "the rest"


class TensorDamage(NamedTuple):
    pair: Pair
    share: float
    of_weights: float
    """This part of the share would be there with float activations too."""
    noise: float


class Walk:
    """It runs the original, the file and the file's float twin on the same samples."""

    def __init__(self, job: Job, net: Net, content: bytes, ports: Net, feed: Predict) -> None:
        """`net` is the original with a graph. `ports` and `feed` give what the file takes."""
        self._job, self._net, self._feed, self.file = job, net, feed, File(content)
        graph = self.file.model.subgraphs[0]
        self._live = [*map(int, graph.inputs)]
        for operator in graph.operators:  # A kernel that is expanded as the file loads isn't live.
            if set(self._live).intersection(operator.inputs):
                self._live += (
                    int(t) for t in operator.outputs if graph.tensors[t].type in _NUMBERS
                )
        tensors = ((number, graph.tensors[number]) for number in self._live)
        self._floats = [n for n, x in tensors if x.type == Type.FLOAT32 or affine_of(x)[0]]
        self._real = exposed(File(content), ports, self._live)
        self._first = job.data.validation.take(slice(1)).inputs
        try:
            self._twin = exposed(File(float_twin(content)), ports, self._live)
            self._twin(feed(self._first))
        except (RuntimeError, ValueError):  # Some integer ops, such as an LSTM, have no twin.
            self._twin = self._real

    def tensors(self, count: int) -> dict[int, TensorDamage]:
        """Return the damage at each of the model's tensors that the file has."""
        samples = self._job.data.validation.draw(count, 0, "damage")
        inside = sum(x.size for x in self._inside(self._real, self._first).values())
        size = max(_VALUES // inside, self._job.profile.fewest)
        batches = [batch.inputs for batch in samples.batches(size)]
        ours, theirs = self._model_rows(batches), self._file_rows(self._twin, batches)
        pairs, real = paired(theirs, ours), self._file_rows(self._real, batches)
        shares = np.zeros((2, len(pairs)))
        for inputs in batches:
            forms = (self._stand_ins(each, pairs, inputs) for each in (self._real, self._twin))
            shares += len(inputs[0]) * error_shares(self._job.task, self._net, inputs, forms)
        shares = np.clip(np.nan_to_num(shares), 0, None)
        shares = np.minimum(shares, shares[0]) / (shares[0].sum() or 1)
        found = {}
        for (number, pair), (share, of_weights) in zip(pairs.items(), shares.T, strict=True):
            noise, wanted = Noise(), ours[number].values
            got = pair.onto(real[pair.tensor].values, wanted)
            noise.add(got[:, pair.channels], wanted[:, pair.channels])
            found[number] = TensorDamage(pair, float(share), float(of_weights), noise.overall)
        return found

    def layers(self, count: int) -> list[LayerDamage]:
        tensors, names = self.tensors(count), layers_of(self._net)
        own = defaultdict[str, list[TensorDamage]](list)
        for number, each in tensors.items():
            own[names[number]].append(each)
        removed = self._of_removed_channels(tensors, names)
        operators = self._operators({x.pair.tensor: names[n] for n, x in tensors.items()})
        values, counted, rows = self._inside(self._real, self._first), set[int](), []
        harsh = list[LayerDamage]()
        for name in dict.fromkeys([*own, *operators]):
            bits, is_pruned = costs.kernel_form(self.file, operators[name])
            damage, ops, moved = own[name], operators[name], removed[name]
            noise = damage[-1].noise if damage else np.nan
            row: LayerDamage = {
                "name": name,
                "snr_db": float(-10 * np.log10(max(noise, 1e-12))),
                "share": sum(x.share for x in damage) + moved,
                "of_weights": sum(x.of_weights for x in damage) + moved,
                "bits": bits,
                "bytes": costs.stored_bytes(self.file, ops, counted),
                "milliseconds": costs.milliseconds(self.file, ops, values) if ops else 0.0,
            }
            rows.append(row)
            if is_pruned or (bits or 8) < 8 or any(x.pair.is_narrower for x in damage):
                harsh.append(row)
            else:
                _lay_refit_to(harsh, row)
        return rows

    def _of_removed_channels(
        self, tensors: dict[int, TensorDamage], names: dict[int, str]
    ) -> dict[str, float]:
        """A removed channel is missed by the next kernel, and is laid to the layer that lost it."""
        assert self._net.graph is not None
        moved, before = defaultdict[str, float](float), dict[int, int]()
        for step in self._net.graph.steps:
            source = next((x if x in tensors else before.get(x) for x in step.inputs), None)
            if source is None:
                continue
            for number in step.outputs:
                before[number] = source
                if number in tensors and tensors[source].pair.is_narrower:
                    moved[names[number]] -= tensors[number].of_weights
                    moved[names[source]] += tensors[number].of_weights
        return moved

    def _operators(self, names: dict[int, str]) -> dict[str, list[Any]]:
        """An op belongs to the layer of the first paired tensor that it leads to."""
        operators, owners = self.file.model.subgraphs[0].operators, []
        leads_to = dict[int, str]()
        for operator in reversed(operators):
            found = (names.get(tensor) or leads_to.get(tensor) for tensor in operator.outputs)
            owners.append(owner := next(filter(None, found), REST))
            leads_to |= dict.fromkeys(map(int, operator.inputs), owner)
        grouped = defaultdict[str, list[Any]](list)
        for operator, owner in zip(operators, reversed(owners), strict=True):
            grouped[owner].append(operator)
        return grouped

    def _inside(self, predict: Predict, sample: Sequence[Array]) -> dict[int, Array]:
        return dict(zip(self._live, predict(self._feed(sample)), strict=True))

    def _file_rows(self, predict: Predict, batches: Iterable[Sequence[Array]]) -> dict[int, Rows]:
        found = defaultdict[int, list[Rows]](list)
        for sample in (sample for inputs in batches for sample in one_by_one(inputs)):
            values = self._inside(predict, sample)
            for tensor in (x for x in self._floats if values[x].size):
                found[tensor].append(thinned(np.atleast_1d(values[tensor])))
        return {tensor: stacked(rows) for tensor, rows in found.items()}

    def _model_rows(self, batches: Iterable[Sequence[Array]]) -> dict[int, Rows]:
        found = defaultdict[int, list[Rows]](list)

        def keep(count: int, number: int, tensor: Any) -> Any:
            if len(tensor.shape) > 1 and tensor.shape[0] == count and all(tensor.shape):
                found[number] += map(thinned, tensor.numpy())
            return tensor

        for inputs in batches:
            run_changed(self._net, inputs, partial(keep, len(inputs[0])))
        return {number: stacked(rows) for number, rows in found.items()}

    def _stand_ins(
        self, predict: Predict, pairs: dict[int, Pair], inputs: Sequence[Array]
    ) -> dict[int, Any]:
        answers = [self._inside(predict, sample) for sample in one_by_one(inputs)]
        return {
            number: partial(pair.onto, np.stack([each[pair.tensor] for each in answers]))
            for number, pair in pairs.items()
        }


def _lay_refit_to(harsh: Sequence[LayerDamage], row: LayerDamage) -> None:
    """A layer that has all its weights at 8 bits errs by being refitted to those that don't."""
    if (total := sum(each["of_weights"] for each in harsh)) > 0:
        for each in (*harsh, row):
            moved = row["of_weights"] * (-1 if each is row else each["of_weights"] / total)
            each["share"] += moved
            each["of_weights"] += moved
