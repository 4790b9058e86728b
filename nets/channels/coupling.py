"""This module finds the groups of channels that can be removed from a model, and cuts them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kerf.nets.channels.rules import rule_for
from kerf.nets.channels.trace import Channels, Site, Slice, Trace, UnsupportedError
from kerf.nets.graph import Step
from kerf.nets.net import Net
from kerf.utils.arrays import Array, generator


@dataclass(frozen=True, eq=False)
class Group:
    """A group's channels pass through the same layers, so only their number sets the cost."""

    name: str
    channels: Array


class Coupling:
    """A coupling counts tied channel numbers as one channel; `label` maps numbers to channels."""

    def __init__(self, net: Net, left_alone: Mapping[str, str]) -> None:
        self.trace = trace = _trace(net, left_alone)
        size = len(trace.sources)
        ties = np.concatenate([np.zeros((2, 0), dtype=int), *trace.ties], axis=1)
        links = coo_array((np.ones(ties.shape[1], dtype=bool), tuple(ties)), shape=(size, size))
        self.size, self.label = connected_components(links, directed=False)
        paths = {id(weight): path for path, weight in net.weights.items()}
        self.slices: dict[str, list[Slice]] = {}
        for part in {(id(s.weight), s.axis): s for s in trace.slices}.values():
            self.slices.setdefault(paths[id(part.weight)], []).append(part)
        reasons: dict[int, str] = {}
        for numbers, reason in reversed(trace.pins):
            reasons.update(dict.fromkeys(self.label[numbers].tolist(), reason))
        self.groups = self._groups(reasons)
        self.pinned = self._explain(reasons)
        """It says why, for each layer whose output channels can't all go."""

    def _groups(self, reasons: Mapping[int, str]) -> list[Group]:
        trace = self.trace
        places = [found.numbers for found in trace.tensors.values()]
        places += [part.numbers for part in trace.slices]
        # Two channels get the same sum of random marks only if they appear in the same places.
        marks = generator(0, "marks").integers(2**62, size=len(places))
        signature = np.zeros(self.size, dtype=np.int64)
        for numbers, mark in zip(places, marks, strict=True):
            np.add.at(signature, self.label[numbers], mark)
        first = np.unique(self.label, return_index=True)[1]
        members: dict[int, list[int]] = {}
        for channel in np.argsort(first).tolist():
            if channel not in reasons:
                members.setdefault(int(signature[channel]), []).append(channel)
        found = [channels for channels in members.values() if len(channels) > 1]
        names = [trace.sources[first[channels[0]]] for channels in found]
        return [
            Group(
                name if names.count(name) == 1 else f"{name}#{names[:i].count(name) + 1}",
                np.array(channels),
            )
            for i, (name, channels) in enumerate(zip(names, found, strict=True))
        ]

    def _explain(self, reasons: Mapping[int, str]) -> dict[str, str]:
        totals = Counter(self.trace.sources)
        held: dict[str, list[str]] = {}
        for source, channel in zip(self.trace.sources, self.label.tolist(), strict=True):
            if source and channel in reasons:
                held.setdefault(source, []).append(reasons[channel])
        explained = {}
        for source, why in held.items():
            which = "its" if len(why) == totals[source] else f"{len(why)} of its"
            explained[source] = f"{which} channels stay: {why[0]}"
        return self.trace.unsupported | explained

    def along(self, part: Slice, values: Array) -> Array:
        """Spread a value for each channel over the slice's whole weight."""
        shape = [-1 if axis == part.axis else 1 for axis in range(len(part.weight.shape))]
        return np.broadcast_to(values[self.label[part.numbers]].reshape(shape), part.weight.shape)

    def narrowed(self, path: str, values: Array, keep: Array) -> Array:
        """Return an array of a weight's shape without the channels that go."""
        for part in self.slices.get(path, []):
            values = np.compress(keep[self.label[part.numbers]], values, part.axis)
        return values

    def cut(self, net: Net, keep: Array, weights_from: Net | None = None) -> Net:
        """Return a plain, narrower copy of the traced net. `keep` has a flag for each channel."""
        source = (weights_from or net).weights
        edits = {key: make(lambda n: keep[self.label[n]]) for key, make in self.trace.edits.items()}
        weights = {path: self.narrowed(path, w.numpy(), keep) for path, w in source.items()}
        return net.copy(edits, weights)


def _trace(net: Net, left_alone: Mapping[str, str]) -> Trace:
    assert net.graph is not None
    trace = Trace()
    whole: dict[int, str] = {}
    calls: dict[int, list[Site]] = {}
    for step in net.graph.steps:
        site = Site(trace, step)
        if (reason := _follow(site)) is not None:
            whole.update({id(w): reason for w in getattr(step.operation, "weights", [])})
            trace.edits.pop(id(step.operation), None)
            if rule_for(step.operation) is None and _has_matrix(step.operation):
                cause = net.origin.whole.get(step.path) if net.origin else None
                trace.unsupported[step.path] = _no_rule(step.operation, cause)
        calls.setdefault(id(step.operation), []).append(site)
    for sites in calls.values():
        _tie_calls(trace, sites)
    for number in net.graph.outputs:
        if number in trace.tensors:
            trace.pins.insert(0, (trace.tensors[number].numbers, "they are outputs of the model"))
    if net.from_hub and trace.heads:
        for found in trace.norms.values():
            trace.pin(found.numbers, "they are the residual stream, which every block reads")
    for path, reason in left_alone.items():
        whole.update(
            {id(w): f"{path} is not to change: {reason}" for w in net.layers[path].weights}
        )
    for part in trace.slices:
        if id(part.weight) in whole:
            trace.pin(part.numbers, whole[id(part.weight)])
    return trace


def _follow(site: Site) -> str | None:
    """Apply the step's rule. If there is none that fits, return the reason."""
    step, trace = site.step, site.trace
    title = _title(step)
    rule, failure = rule_for(site.op), None
    try:
        if rule is None:
            raise UnsupportedError("Kerf has no rule for it")
        result = rule(site)
        results = result if isinstance(result, list) else [result]
        for number, found in zip(step.outputs, results, strict=False):
            if isinstance(found, Channels):
                trace.tensors[number] = found
    except UnsupportedError as error:
        site.taken.clear()
        failure = f"they pass through {title}, and {error}"
    for number in set(step.inputs) - site.taken:
        if number in trace.tensors:
            trace.pin(
                trace.tensors[number].numbers, failure or f"{title} uses them as another axis"
            )
    return failure


def _tie_calls(trace: Trace, sites: list[Site]) -> None:
    """Tie the calls of a shared operation, which is rebuilt once and so must be cut alike."""
    op = sites[0].op
    # A shared nested model repeats its nodes; a shared ReLU, which may take any width, doesn't.
    repeated = len({id(site.step.node) for site in sites}) < len(sites)
    fixed = (
        id(op) in trace.edits or getattr(op, "weights", None) or sites[0].step.path in trace.norms
    )
    if len(sites) < 2 or not (repeated or fixed):
        return
    for index in range(min(len(site.tensors) for site in sites)):
        found = [site.peek(index) for site in sites]
        for channels in filter(None, found):
            if all(other is not None and other.axis == channels.axis for other in found):
                trace.tie_repeats((id(op), "input", index), channels.numbers)
            else:
                trace.pin(
                    channels.numbers, f"the shared {_title(sites[0].step)} also takes fixed ones"
                )


def _has_matrix(operation: Any) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(operation, "weights", []))


def _no_rule(layer: Any, unopened: str | None) -> str:
    """Say that a layer with weights keeps its channels, and what would change that."""
    kind = type(layer).__name__
    if isinstance(layer, keras.layers.TimeDistributed):
        fix = "a Dense layer needs no such wrapper, and weight-sparse or a quantizer takes any"
    elif type(layer).__module__.startswith("keras."):
        fix = "try weight-sparse or a quantizer"
    else:
        fix = "describe it with kerf.register_layer"
    why = f", and can't open it ({unopened})" if unopened else ""
    return f"its channels stay: Kerf has no rule for {kind}{why}; {fix}"


def _title(step: Step) -> str:
    return f"{step.path} ({type(step.operation).__name__})"
