"""Calibration finds the range of every float tensor in a .tflite file's main graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kerf.core.quantized import Quantized
from kerf.core.ranges import LEVELS, Histogram, affine
from kerf.nets.net import Net
from kerf.nets.tree import hooked
from kerf.targets.litert.integer import lstm
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.targets.litert.integer.flow import Flow
from kerf.targets.litert.integer.ops import LSTM, SATURATION
from kerf.targets.litert.running import cores, exposed
from kerf.targets.signature import SIGNATURE, as_served
from kerf.utils.arrays import Array, one_by_one

UNBOUNDED, LAST = "a calibrated range would clip its input", "it computes an output"
_HEADROOM, _ROOM_PAST_ALL = 1.3, 1.1
"""Later samples will exceed the extremes of a few hundred, and those of all by less."""
_LOGITS_KEPT = 20_000
"""At most this many are kept from each batch, which bounds the memory for many classes."""


@dataclass(frozen=True)
class ActivationPlan:
    ranges: Mapping[int, tuple[float, float]]
    """The keys are tensors. One that holds infinities has no range."""
    spared: Mapping[int, str] = field(default_factory=dict)
    """No op rounds these tensors to their range, each for the reason given."""
    exact: frozenset[int] = frozenset()
    """The layers that make these spared tensors don't round their inputs dynamically either."""
    wide: frozenset[int] = frozenset()
    """These tensors have 16 bits in a file of 8."""
    extremes: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """These ranges would clip nothing."""
    factors: Mapping[int, Array] = field(default_factory=dict, compare=False)
    """The rest is about the file once `Equaliser` has applied these."""


class _Seen(NamedTuple):
    """This is what the calibration samples have shown, by tensor."""

    histograms: dict[int, Histogram]
    fed: dict[int, list[Array]]
    logits: dict[int, list[Array]]
    fingerprints: dict[int, Array]


def calibrate(
    content: bytes, net: Net, quantized: Quantized, floors: Mapping[int, Array] | None = None
) -> ActivationPlan:
    """Values below a tensor's `floors`, one for each channel, all have the same effect."""
    flow, batches = Flow(file := File(content)), quantized.calibration
    first = file.model.subgraphs[0].tensors[flow.inputs[0]]
    if (first.shape if first.shapeSignature is None else first.shapeSignature)[0] == 1:
        batches = [row for batch in batches for row in one_by_one(batch)]
    limits = _saturations(file, flow) | {t: (x, np.inf) for t, x in (floors or {}).items()}
    histograms, fed, logits, fingerprints = _observed(
        file, _runs(content, net, batches), bool(quantized.ranges), limits
    )
    unbounded = flow.unbounded(quantized.unbounded)
    unclipped = dict.fromkeys(flow.last_stretch(), LAST) | dict.fromkeys(unbounded, UNBOUNDED)
    spared = {} if quantized.demanded else unclipped
    # Only a classifier gains from giving up a tensor's rare large values for finer steps.
    covered, room = set(histograms), _HEADROOM
    if quantized.activation_bits == 8 and not quantized.regresses:
        covered &= fed.keys() | unbounded | (unclipped.keys() - logits.keys())
    if quantized.training and (quantized.demanded or quantized.regresses):
        watched = (covered - spared.keys()).intersection([*fed, *flow.makers])
        _extend({t: histograms[t] for t in watched}, file, net, quantized.training())
        room = _ROOM_PAST_ALL
    trained, ranges = _trained_ranges(net, quantized, batches[0]) if quantized.ranges else [], {}
    for tensor, histogram in histograms.items():
        whole = (histogram.low, histogram.high)
        if not histogram.is_finite:
            continue
        if tensor in fed and tensor not in unbounded:
            ranges[tensor] = _input_range(fed[tensor], *whole, room)
        elif tensor in covered or tensor in spared:
            ranges[tensor] = (room * histogram.low, room * histogram.high)
        elif tensor in logits:
            ranges[tensor] = _softmax_range(np.concatenate(logits[tensor]), *whole)
        else:
            same = (ends for sums, ends in trained if _is_same(sums, fingerprints[tensor]))
            ranges[tensor] = next(same, None) or histogram.best_range()
    extremes = {t: (_HEADROOM * x.low, _HEADROOM * x.high) for t, x in histograms.items()}
    return ActivationPlan(ranges, spared, extremes=extremes)


def _saturations(file: File, flow: Flow) -> dict[int, tuple[Any, Any]]:
    """Return the limits beyond which a tensor's value makes no difference to what reads it."""
    found: dict[int, tuple[Any, Any]] = {}
    for tensor in flow.makers.keys() - flow.last_stretch():
        if gated := flow.gated(tensor):
            found[tensor] = -SATURATION[file.name(gated[0])], np.inf
        elif [*map(file.name, flow.reading(tensor))] == ["LOGISTIC"]:
            found[tensor] = -SATURATION["LOGISTIC"], SATURATION["LOGISTIC"]
    return found


def _observed(
    file: File,
    runs: Iterable[Callable[[int], Array]],
    has_trained: bool,
    limits: Mapping[int, tuple[Any, Any]],
) -> _Seen:
    graph = file.model.subgraphs[0]
    inputs = [int(t) for t in graph.inputs if graph.tensors[t].type == Type.FLOAT32]
    tensors = [*inputs, *(int(t) for op in graph.operators for t in op.outputs)]
    # A loop's outputs that nothing reads have no values.
    unread = {int(t) for op in graph.operators if file.name(op) == "WHILE" for t in op.outputs}
    unread -= {int(t) for op in graph.operators for t in op.inputs} | set(map(int, graph.outputs))
    loops = [op for op in graph.operators if file.name(op) == LSTM]
    tensors += [int(op.inputs[lstm.CELL]) for op in loops]
    floats = (t for t in tensors if graph.tensors[t].type == Type.FLOAT32 and t not in unread)
    histograms = {tensor: Histogram() for tensor in floats}
    logits: dict[int, list[Array]] = {
        int(op.inputs[0]): [] for op in graph.operators if file.name(op) == "SOFTMAX"
    }
    fed: dict[int, list[Array]] = {tensor: [] for tensor in inputs}
    fingerprints: dict[int, Array] = {}
    for read in runs:
        for tensor, histogram in histograms.items():
            values = read(tensor)
            histogram.add(np.clip(values, *limits[tensor]) if tensor in limits else values)
            if has_trained and tensor not in fingerprints:
                fingerprints[tensor] = _fingerprint(values)
            if tensor in fed:
                fed[tensor].append(values)
            if tensor in logits:
                rows = values.reshape(-1, values.shape[-1])
                logits[tensor].append(rows[:: -(-rows.size // _LOGITS_KEPT)])
    return _Seen(histograms, fed, logits, fingerprints)


def _extend(
    histograms: Mapping[int, Histogram], file: File, net: Net, batches: Iterable[Sequence[Array]]
) -> None:
    """Let each tensor's histogram reach to its extremes on these batches. The file is used up."""
    if histograms:
        read = exposed(file, net, histograms)
        for batch in batches:
            for histogram, values in zip(histograms.values(), read(batch), strict=True):
                histogram.extend(values)


def _runs(
    content: bytes, net: Net, batches: Sequence[Sequence[Array]]
) -> Iterator[Callable[[int], Array]]:
    """After each batch, yield a function that reads any tensor."""
    interpreter = Interpreter(
        model_content=content,
        num_threads=cores(),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    runner = interpreter.get_signature_runner(SIGNATURE)
    for batch in batches:
        runner(**{port.name: as_served(x) for port, x in zip(net.inputs, batch, strict=True)})
        yield interpreter.get_tensor
        interpreter.reset_all_variables()  # A fused LSTM keeps its state.


def _fingerprint(values: Array) -> Array:
    """Return sums that tell one tensor from another, whatever the shape and order of its values."""
    values = np.nan_to_num(values.astype(float))
    return np.array([values.size, np.abs(values).sum(), np.square(values).sum(), values.sum()])


def _is_same(first: Array, second: Array) -> bool:
    return bool((np.abs(first - second) <= 1e-4 * first[[0, 1, 2, 1]] * [0, 1, 1, 1]).all())


def _trained_ranges(
    net: Net, quantized: Quantized, batch: Sequence[Array]
) -> list[tuple[Array, tuple[float, float]]]:
    """Return each with the fingerprint of its tensor on this batch."""
    found = []

    def record(ends: tuple[float, float], call: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        output = call(*args, **kw)
        found.append((_fingerprint(np.asarray(output)), ends))
        return output

    pairs = quantized.ranges.items()
    with hooked((net.layers[path], partial(record, ends)) for path, ends in pairs):
        net(batch)
    return found


def _input_range(
    batches: Sequence[Array], low: float, high: float, room: float
) -> tuple[float, float]:
    """Whole numbers that fit, such as pixels, get a scale of 1 and lose nothing."""
    whole = high - low <= LEVELS and all(np.array_equal(x, np.rint(x)) for x in batches)
    if whole and high - low > LEVELS / 2:
        return low, low + LEVELS
    # An extreme that comes up more than once is a bound of the data.
    low, high = (
        end if sum(np.count_nonzero(x == end) for x in batches) > 1 else room * end
        for end in (low, high)
    )
    return low, high


def _softmax_range(logits: Array, low: float, high: float) -> tuple[float, float]:
    """Logits far below the largest hardly count, so the levels go where the probabilities are."""
    wanted = scipy.special.softmax(logits, axis=1)

    def error(ends: tuple[float, float]) -> float:
        scale = affine(*ends)[0]
        got = scipy.special.softmax(np.rint(np.clip(logits, *ends) / scale) * scale, axis=1)
        return float(np.square(got - wanted).sum())

    return min(((low * share, high) for share in np.geomspace(1, 0.1, 12)), key=error)
