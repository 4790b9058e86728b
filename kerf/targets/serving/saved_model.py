"""A traced function becomes a SavedModel that holds only what loading and inference run.

`tf.saved_model.save` adds the means to save again and a description of every Python object, which
outweigh a small model's weights. This is one flat graph, whose restore op expands the weights.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.util import deprecation

from kerf.core.errors import ExportError
from kerf.nets.net import Net
from kerf.targets.serving.session import PLAIN
from kerf.targets.serving.signatures import Signature, as_input
from kerf.targets.serving.storage import Stored, compact
from kerf.targets.signature import SIGNATURE, resources

v1 = tf.compat.v1
_INITIALIZER = "__saved_model_init_op"
_NOTES = ("_output_shapes", "_handle_data", "_has_manual_control_dependencies")
"""Tracing leaves these attributes on nodes, and no loader needs them."""


def write_saved_model(
    folder: Path,
    function: Any,
    net: Net,
    stored: Mapping[int, Stored],
    checks: Sequence[Callable[[], Any]] = (),
) -> Any:
    """Write the folder, and return its GraphDef.

    `stored` has the variables that are not stored as they are, by the id of their handle. Each of
    the `checks` makes an op that must run without an error before the model is served.
    """
    (folder / "variables").mkdir(parents=True, exist_ok=True)
    tables = [table for each in _kept(net) for table in each.tables.values()]
    writer = _Writer(folder, function.variables, [*resources(net), *tables], stored)
    with writer.graph.as_default(), deprecation.silence():
        specs = function.structured_input_signature[0]
        inputs = {s.name: v1.placeholder(s.dtype, s.shape, f"{SIGNATURE}_{s.name}") for s in specs}
        results = writer.inline(function, list(inputs.values()), writer.captured)
        outputs = tf.nest.pack_sequence_as(function.structured_outputs, results)
        writer.initializers += [check() for check in checks]

        def model(given: list[Any]) -> list[Any]:
            found = writer.inline(function, [*map(as_input, given, specs)], writer.captured)
            named = tf.nest.pack_sequence_as(function.structured_outputs, found)
            return [named[port.name] for port in net.outputs]

        signatures = {each.name: each.around(model, writer.captured) for each in _kept(net)}
        meta_graph = writer.meta_graph(signatures | {plain_name(net): (inputs, outputs)})
    writer.write_checkpoint()
    content = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    (folder / "saved_model.pb").write_bytes(content.SerializeToString(deterministic=True))
    return meta_graph.graph_def


def plain_name(net: Net) -> str:
    return PLAIN if any(each.name == SIGNATURE for each in _kept(net)) else SIGNATURE


def _kept(net: Net) -> Sequence[Signature]:
    """A net that still lacks its decoder is written only to be checked."""
    return () if net.decoder else net.signatures


class _Writer:
    """This gives each thing that a function captured a counterpart in one graph."""

    def __init__(
        self,
        folder: Path,
        variables: Sequence[Any],
        resources: Sequence[Any],
        stored: Mapping[int, Stored],
    ) -> None:
        self.graph, self._folder = tf.Graph(), folder
        self._variables = {id(variable.handle): variable for variable in variables}
        self._assets = {id(x.asset_path): x for x in resources if hasattr(x, "asset_path")}
        self._resources = {
            id(x.resource_handle): x
            # A wrapper may give the handle of the table inside it, which is the one to store.
            for x in sorted(resources, key=lambda x: hasattr(x, "export"))
            if hasattr(x, "resource_handle")
        }
        self._stored, self._counterparts = stored, dict[int, Any]()
        self._restores: list[tuple[Stored, Callable[[Any], Any]]] = []
        self._variable_names: list[tuple[Any, int]] = []
        self._asset_paths: dict[int, tuple[str, Any]] = {}
        self.initializers: list[Any] = []

    def inline(self, function: Any, arguments: list[Any], captured: Callable[[Any], Any]) -> Any:
        """Copy a concrete function's nodes into the graph, and return its outputs."""
        graph = function.graph
        given = dict(zip((tensor.name for tensor in graph.inputs), arguments, strict=False))
        for outer, inner in graph.captures:
            if inner.op.type != "Const" or id(outer) in self._assets:
                given[inner.name] = captured(outer)
        nodes = graph.as_graph_def()
        # Tracing makes the outputs wait for every read, as if a read had an effect.
        reads = {f"^{node.name}" for node in nodes.node if node.op == "ReadVariableOp"}
        for node in (node for node in nodes.node if node.op == "NoOp"):
            node.input[:] = sorted(name for name in node.input if name not in reads)
        return tf.import_graph_def(nodes, given, [t.name for t in graph.outputs], name="")

    def captured(self, tensor: Any) -> Any:
        key = id(tensor)
        if key not in self._counterparts:
            self._counterparts[key] = self._counterpart(tensor)
        return self._counterparts[key]

    def _counterpart(self, tensor: Any) -> Any:
        if (variable := self._variables.get(id(tensor))) is not None:
            stored = self._stored.get(id(tensor)) or compact(_array(variable))
            handle = self._handle(variable.dtype, variable.shape)
            self._variable_names.append((handle, len(self._restores)))
            self._restores.append((stored, lambda value: _assign(handle, value)))
            return handle
        if id(tensor) in self._assets:  # Only the initializer is told where the file now is.
            handle = self._handle(tf.string, ())
            self.initializers.append(_assign(handle, self._asset_path(tensor)))
            return _read(handle)
        if id(tensor) in self._resources:
            return self._resource(self._resources[id(tensor)])
        if tensor.dtype == tf.resource:
            raise ExportError("a layer uses a table or other resource that is not its attribute")
        return tf.constant(tensor.numpy(), tensor.dtype)

    def _handle(self, dtype: Any, shape: Any) -> Any:
        name = self.graph.unique_name("w", mark_as_used=False)
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name, name="w")

    def _resource(self, resource: Any) -> Any:
        """A table's contents go into the checkpoint, so it needs no file that it was read from."""
        with tf.__internal__.eager_context.eager_mode():
            create = _traced(resource._create_resource)
            contents = resource.export() if hasattr(resource, "export") else None
            fill = None if contents else _traced(lambda: (resource._initialize(), 0)[1])
        (handle,) = self.inline(create, [], self._for_initializer)
        self._counterparts[id(resource.resource_handle)] = handle
        if contents is None:
            self.initializers += [t.op for t in self.inline(fill, [], self._for_initializer)]
            return handle
        keys, values = (part.numpy() for part in contents)

        def restore(parts: Mapping[str, Any]) -> Any:
            return tf.raw_ops.LookupTableImportV2(table_handle=handle, **parts)

        self._restores.append((Stored({"keys": keys, "values": values}, dict), restore))
        return handle

    def _for_initializer(self, tensor: Any) -> Any:
        return self._asset_path(tensor) if id(tensor) in self._assets else self.captured(tensor)

    def _asset_path(self, tensor: Any) -> Any:
        if id(tensor) not in self._asset_paths:
            source = Path(tensor.numpy().decode())
            name = f"{len(self._asset_paths)}-{source.name}"
            (self._folder / "assets").mkdir(exist_ok=True)
            copy = shutil.copytree if source.is_dir() else shutil.copyfile
            copy(source, self._folder / "assets" / name)
            self._asset_paths[id(tensor)] = (name, v1.placeholder(tf.string, (), "asset"))
        return self._asset_paths[id(tensor)][1]

    def _arrays(self) -> dict[str, Any]:
        return {
            f"{number}/{name}": array
            for number, (stored, _) in enumerate(self._restores)
            for name, array in stored.parts.items()
        }

    def write_checkpoint(self) -> None:
        if arrays := self._arrays():
            tf.raw_ops.SaveV2(
                prefix=str(self._folder / "variables/variables"),
                tensor_names=list(arrays),
                shape_and_slices=[""] * len(arrays),
                tensors=[tf.constant(array, _dtype(array)) for array in arrays.values()],
            )

    def _restoring(self, prefix: Any) -> list[Any]:
        """Return, for each variable and table, the op that fills it from the checkpoint."""
        arrays = self._arrays()
        restored = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(arrays),
            shape_and_slices=[""] * len(arrays),
            dtypes=[_dtype(array) for array in arrays.values()],
            name="r",
        )
        for tensor, array in zip(restored, arrays.values(), strict=True):
            tensor.set_shape(array.shape)
        tensors = iter(restored)
        return [
            fill(stored.expand({name: next(tensors) for name in stored.parts}))
            for stored, fill in self._restores
        ]

    def meta_graph(self, signatures: Mapping[str, tuple[Mapping[str, Any], ...]]) -> Any:
        meta = v1.MetaGraphDef()
        meta.meta_info_def.tags.append(tf.saved_model.SERVING)
        meta.meta_info_def.tensorflow_version = tf.__version__
        meta.meta_info_def.stripped_default_attrs = True
        for name, sides in signatures.items():
            meta.signature_def[name].CopyFrom(v1.saved_model.predict_signature_def(*sides))
        ends = [x.op for sides in signatures.values() for side in sides for x in side.values()]
        if self._restores:
            prefix = v1.placeholder(tf.string, (), "checkpoint")
            fills = self._restoring(prefix)
            ends.append(tf.group(fills, name="restore"))
            saver = meta.saver_def
            saver.filename_tensor_name = saver.save_tensor_name = prefix.name
            saver.restore_op_name, saver.version = ends[-1].name, saver.V2
            for handle, number in self._variable_names:  # `tf.saved_model.load` goes by these.
                reads = (op.outputs[0] for op in handle.consumers() if op.type == "ReadVariableOp")
                read = next(reads, None)
                read = _read(handle) if read is None else read
                ends.append(read.op)
                entry = VariableDef(
                    variable_name=handle.name,
                    initializer_name=fills[number].name,
                    snapshot_name=read.name,
                    is_resource=True,
                )
                meta.collection_def["variables"].bytes_list.value.append(entry.SerializeToString())
        if self.initializers:
            ends.append(tf.group(self.initializers, name="initialize"))
            meta.signature_def[_INITIALIZER].outputs[_INITIALIZER].name = ends[-1].name
        for name, path in self._asset_paths.values():
            meta.asset_file_def.add(filename=name).tensor_info.name = path.name
        meta.graph_def.CopyFrom(self._nodes_for(ends))
        return meta

    def _nodes_for(self, ends: Sequence[Any]) -> Any:
        """Default attributes are left out, so that a server from before they existed loads it."""
        whole = v1.train.export_meta_graph(
            graph=self.graph, collection_list=[], clear_devices=True, strip_default_attrs=True
        )
        graph = v1.graph_util.extract_sub_graph(whole.graph_def, [op.name for op in ends])
        for node in graph.node:
            for name in _NOTES:
                node.attr.pop(name, None)
            if node.op == "HashTableV2":  # Its own name may hold the path of a vocabulary's file.
                node.attr["shared_name"].s = node.name.encode()
        return graph


def _traced(function: Callable[[], Any]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function()


def _array(variable: Any) -> Any:
    with tf.__internal__.eager_context.eager_mode():
        return np.asarray(variable.numpy(), variable.dtype.as_numpy_dtype)


def _dtype(array: Any) -> Any:
    return tf.as_dtype(array.dtype)


def _assign(handle: Any, value: Any) -> Any:
    return tf.raw_ops.AssignVariableOp(resource=handle, value=value, name="set")


def _read(handle: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=handle.op.get_attr("dtype"))
