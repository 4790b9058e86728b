"""A SavedModel's signatures come through compression, so that its clients needn't change.

A signature is some ops around a call of the model, such as those that parse a `tf.Example`. Keras
names each op of that call after the model, which tells where to cut. The cut is then tried on real
samples. A signature that has no such call is kept whole, with its own copy of any weights.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2_as_graph,
)
from tensorflow.python.util import deprecation

from kerf.core.errors import KerfError
from kerf.nets.checks import differ
from kerf.nets.keras2.saved_model import find
from kerf.nets.net import Net
from kerf.nets.ports import legal_name
from kerf.targets.serving import NO_SIGNATURES
from kerf.targets.signature import SIGNATURE
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import gist

_MOST_ORDERS = 120
"""Inputs that no name tells apart are tried in this many orders."""


@dataclass(frozen=True, eq=False)
class Signature:
    """The tensors here are names in `graph`."""

    name: str
    graph: Any
    inputs: Mapping[str, tuple[str, Any]]
    """Each key has its tensor and its `TensorSpec`."""
    outputs: Mapping[str, str]
    tables: Mapping[str, Any]
    taken: Sequence[str] = ()
    """These go into the model, in the order of its inputs."""
    given: Mapping[str, int] | None = None
    """These are the model's outputs at these places. It is None if the model isn't called."""

    def around(
        self, model: Callable[[list[Any]], Sequence[Any]], captured: Callable[[Any], Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Add the ops to the current graph, and return the signature's inputs and outputs."""
        inputs = {
            key: tf.compat.v1.placeholder(spec.dtype, spec.shape, f"{self.name}_{key}")
            for key, (_, spec) in self.inputs.items()
        }
        feeds = {self.inputs[key][0]: tensor for key, tensor in inputs.items()}
        feeds |= {name: captured(table.resource_handle) for name, table in self.tables.items()}
        if self.given is not None:
            results = model(tf.import_graph_def(self.graph, feeds, [*self.taken], name="before"))
            feeds |= {name: results[place] for name, place in self.given.items()}
        outputs = tf.import_graph_def(self.graph, feeds, [*self.outputs.values()], name="after")
        return inputs, dict(zip(self.outputs, outputs, strict=True))


def as_input(tensor: Any, spec: Any) -> Any:
    """Keras casts what a model is given, and adds or drops a last axis of one."""
    tensor = tensor if tensor.dtype == spec.dtype else tf.cast(tensor, spec.dtype)
    if tensor.shape.rank in (None, spec.shape.rank):
        return tensor
    return tensor[..., None] if tensor.shape.rank < spec.shape.rank else tensor[..., 0]


def read_signatures(
    options: Any, net: Net, inputs: Sequence[Array], console: Console
) -> tuple[Signature, ...]:
    """Return the signatures of --signatures, or else of a --model that is a SavedModel."""
    source = options.signatures or options.model
    folder = find(Path(source).expanduser()) if source and source != NO_SIGNATURES else None
    if folder is None and options.signatures not in (None, NO_SIGNATURES):
        raise KerfError(f"--signatures is a SavedModel's folder, and {source} is none.")
    if folder is None:
        return ()
    try:
        (meta, *_) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
        names = sorted(name for name in meta.signature_def if not name.startswith("__"))
        if not options.signatures and all(_is_plain(x, meta.signature_def[x], net) for x in names):
            return ()
        if not options.allow_code:
            raise KerfError(
                f"Clients may call {folder} by {', '.join(names)}, and keeping those signatures "
                "runs the graph that comes with the file. If you trust it, pass --allow_code. To "
                f"drop them, pass --signatures {NO_SIGNATURES}."
            )
        with deprecation.silence():
            loaded = tf.saved_model.load(str(folder))
            found = [_carried(x, loaded.signatures[x], net, inputs, console) for x in names]
    except KerfError:
        raise
    except Exception as error:  # The graph may hold anything.
        raise KerfError(
            f"Can't keep the signatures of {folder}: {gist(error)}. To drop them, pass "
            f"--signatures {NO_SIGNATURES}."
        ) from error
    if found and options.serving_runtime == "litert":
        raise KerfError(
            "With --serving_runtime litert a server takes only tensors, so it can't keep "
            f"{', '.join(names)}. Choose another runtime, or pass --signatures {NO_SIGNATURES}."
        )
    return tuple(found)


def _is_plain(name: str, signature: Any, net: Net) -> bool:
    """Tell whether this is the signature that Kerf writes in any case."""
    sides = ((signature.inputs, net.inputs), (signature.outputs, net.outputs))
    return name == SIGNATURE and all(
        {key: tf.as_dtype(x.dtype).name for key, x in theirs.items()}
        == {port.name: port.dtype for port in ours}
        for theirs, ours in sides
    )


def _carried(
    name: str, function: Any, net: Net, inputs: Sequence[Array], console: Console
) -> Signature:
    frozen, graph = convert_variables_to_constants_v2_as_graph(function, False, True)
    for node in graph.node:  # Only these waits matter, and the others would hold on to the model.
        node.input[:] = [x for x in node.input if not x.startswith("^") or x.endswith("/Assert")]
    specs = dict(sorted(function.structured_input_signature[1].items()))
    pairs = zip(specs.items(), function.inputs, strict=False)
    results = zip(sorted(function.structured_outputs), frozen.outputs, strict=True)
    captures = {inner.name: outer for outer, inner in function.graph.captures}
    live = {t.name: t for t in frozen.inputs if t.name in captures}
    whole = Signature(
        name,
        graph,
        {key: (tensor.name, spec) for (key, spec), tensor in pairs},
        {key: tensor.name for key, tensor in results},
        {key: _table(tensor, captures[key]) for key, tensor in live.items()},
    )
    if cut := _cut(whole, frozen.graph, captures, net, inputs):
        return cut
    if function.variables:
        console.warn(
            f"The signature {name} is kept uncompressed, with its own weights: no part of it is "
            f"one call of {net.model.name!r} that answers as --model does."
        )
    return whole


def _table(tensor: Any, handle: Any) -> Any:
    """Copy the table that a signature looks things up in."""
    while (reader := tensor.consumers()[0]).type == "Identity":
        tensor = next((x.outputs[0] for x in tensor.consumers() if x.outputs[0].consumers()), None)
    if reader.type != "LookupTableFindV2":
        raise ValueError(f"its op {reader.type} uses a resource that is no table")
    types = {"Tkeys": reader.get_attr("Tin"), "Tvalues": reader.get_attr("Tout")}
    keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **types)
    unused = tf.zeros((), values.dtype)  # Each lookup brings its own default.
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), unused)


def _cut(
    whole: Signature, graph: Any, captures: Mapping[str, Any], net: Net, inputs: Sequence[Array]
) -> Signature | None:
    scope = re.compile(rf"(^|/){re.escape(legal_name(net.model.name))}(_\d+)?/")
    inside = {op for op in graph.get_operations() if scope.search(op.name)}
    keys = _feature_names(whole, graph)
    entering = {x.name: x for op in inside for x in op.inputs if x.op not in inside and keys(x)}
    made = (x for op in inside for x in op.outputs if x.dtype != tf.resource)
    leaving = [x for x in made if any(op not in inside for op in x.consumers())]
    if len(entering) != len(net.inputs) or not leaving:
        return None
    handles = [graph.get_tensor_by_name(name) for name in whole.tables]
    wanted = net.predict(inputs)

    def choices(port: Any) -> list[Any]:
        fitting = [x for x in entering.values() if (x.dtype == tf.string) == port.is_text]
        return [x for x in fitting if keys(x) in ({port.name}, {port.alias})] or fitting

    named = [choices(port) for port in net.inputs]
    sure = {each[0].name for each in named if len(each) == 1}
    left = [each if len(each) == 1 else [x for x in each if x.name not in sure] for each in named]
    for order in itertools.islice(itertools.product(*left), _MOST_ORDERS):
        if len({x.name for x in order}) < len(order):
            continue

        def answers(*given: Any, order: Sequence[Any] = order) -> Any:
            feeds = {x.name: as_input(y, x) for x, y in zip(order, given, strict=True)}
            feeds |= {x.name: tf.identity(captures[x.name]) for x in handles}
            return tf.import_graph_def(whole.graph, feeds, [x.name for x in leaving])

        try:
            got = tf.compat.v1.wrap_function(answers, net.specs)(*map(tf.constant, inputs))
        except (tf.errors.OpError, ValueError):
            continue
        places = [next((i for i, y in enumerate(wanted) if _same(x, y)), None) for x in got]
        if None not in places:
            given = {x.name: int(place or 0) for x, place in zip(leaving, places, strict=True)}
            return replace(whole, taken=[x.name for x in order], given=given)
    return None


def _same(got: Any, wanted: Array) -> bool:
    return got.dtype != tf.string and np.shape(got) == wanted.shape and not differ(wanted, got)


def _feature_names(signature: Signature, graph: Any) -> Callable[[Any], set[str]]:
    """Return what tells which of a request's keys, or of its examples', a tensor is made from."""
    found = {tensor: {key} for key, (tensor, _) in signature.inputs.items()}
    for op in graph.get_operations():
        sources = set().union(*(found.get(tensor.name, ()) for tensor in op.inputs))
        for tensor in op.outputs:
            found.setdefault(tensor.name, sources)
        if op.type == "ParseExampleV2":
            first = 3 * op.get_attr("num_sparse")
            names = tf.get_static_value(op.inputs[3])
            found |= {x.name: {y.decode()} for x, y in zip(op.outputs[first:], names, strict=False)}
    return lambda tensor: found[tensor.name]
