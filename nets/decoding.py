"""A model that ends by choosing its best answers is cut in two: its heads, and their decoder.

Non-maximum suppression has no gradient, and the smallest error reorders what it gives. So the part
up to the heads is compressed and compared, and the decoder is put back unchanged for each file.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from kerf.nets.graph import substituted
from kerf.nets.internals import functional_of, nodes_of, operation_of
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Decoder, Net
from kerf.nets.ports import ports
from kerf.nets.tree import layers_by_path

_CHOOSING = ("NonMaxSuppression", "CombinedNonMaxSuppression", "TopK")
_OF_A_HEAD = (
    *(layers.Reshape, layers.Flatten, layers.Permute, layers.Concatenate, layers.Add),
    *(layers.Activation, layers.Softmax, layers.ReLU, layers.BatchNormalization, layers.Dropout),
)
"""These stay with the layers before them, since probabilities compare better than raw outputs."""


def chooses(function: Any) -> bool:
    """Tell whether a traced function picks the best of some scores, anywhere."""
    graph = function.graph.as_graph_def()
    nodes = (*graph.node, *(node for each in graph.library.function for node in each.node_def))
    return any(node.op.startswith(_CHOOSING) for node in nodes)


def without_decoder(net: Net, labelled: Collection[str]) -> Net | None:
    """Return the part up to the heads, or None if there is no decoder after the last kernels.

    A model with labels for an output that isn't decoded trains as it is, and stays whole too.
    """
    graph, nodes = functional_of(net.model), _decoding_nodes(net)
    decoded = {id(tensor) for node in nodes for tensor in node.outputs}
    plain = {id(x): port for x, port in zip(graph.outputs, net.outputs, strict=True)}
    if not nodes or any(x.name in labelled for key, x in plain.items() if key not in decoded):
        return None
    needed = [*(tensor for node in nodes for tensor in node.input_tensors), *graph.outputs]
    crossing = {id(tensor): tensor for tensor in needed if id(tensor) not in decoded}
    read = {id(x) for node in nodes_of(net.model) if node not in nodes for x in node.input_tensors}
    places = [i for i, x in enumerate(graph.inputs) if id(x) in crossing and id(x) in read]
    direct = [crossing.pop(id(graph.inputs[place])) for place in places]
    sources, inputs = [*direct, *crossing.values()], {*map(id, graph.inputs)}
    # Keras wants every input to lead somewhere, even one that only the decoder reads.
    heads = [layers.Identity()(x) if key in inputs else x for key, x in crossing.items()]
    given = [keras.Input(x.shape[1:], dtype=x.dtype) for x in sources]
    decoder = keras.Model(given, _replayed(nodes, sources, given, graph.output), name="decoder")
    return replace(
        net,
        model=keras.Model(graph.input, heads if heads[1:] else heads[0], name=net.model.name),
        outputs=ports(heads, [operation_of(head).name for head in heads], heads),
        decoder=Decoder(replace(Net.around(decoder), outputs=net.outputs), tuple(places)),
    )


def joined(net: Net) -> Net:
    """Return the net with the outputs that its user knows. It shares the net's layers."""
    if net.decoder is None:
        return net
    graph, decoder = functional_of(net.model), net.decoder.net.model
    given = net.decoder.inputs(graph.inputs, graph.outputs)
    outputs = _replayed([*nodes_of(decoder)], decoder.inputs, given, decoder.output)
    model = keras.Model(graph.input, outputs, name=net.model.name)
    return replace(net, model=model, outputs=net.decoder.net.outputs, decoder=None)


def _replayed(nodes: Sequence[Any], old: Sequence[Any], new: Sequence[Any], ends: Any) -> Any:
    """Call the nodes again, on the `new` tensors, and return what stands for `ends`."""
    values = dict(zip(map(id, old), new, strict=True))
    for node in nodes:
        args, kwargs = substituted(node, values)
        outputs = keras.tree.flatten(node.operation(*args, **kwargs))
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return keras.tree.map_structure(lambda tensor: values[id(tensor)], ends)


def _decoding_nodes(net: Net) -> list[Any]:
    """Return the calls that choose, with the arithmetic that leads to them and all after that."""
    kernels = {id(net.layers[kernel.layer_path]) for kernel in find_kernels(net)[0]}
    nodes = [*nodes_of(net.model)]
    feeds_kernel, feeds_choice, found = (set[int]() for _ in range(3))
    for node in reversed(nodes):
        operation, made = node.operation, {*map(id, node.outputs)}
        inner = layers_by_path(operation).values() if isinstance(operation, keras.Layer) else ()
        if made & feeds_kernel or kernels.intersection(map(id, inner)):
            feeds_kernel.update(map(id, node.input_tensors))
        elif made & feeds_choice or chooses(_traced(node)):
            feeds_choice.update(map(id, node.input_tensors))
            found.update(() if type(operation) in _OF_A_HEAD else made)
    for node in nodes:
        if found.intersection(map(id, node.input_tensors)):
            found.update(map(id, node.outputs))
    return [node for node in nodes if id(node.outputs[0]) in found]


def _traced(node: Any) -> Any:
    def call(*tensors: Any) -> Any:
        values = dict(zip(map(id, node.input_tensors), tensors, strict=True))
        args, kwargs = substituted(node, values)
        return node.operation(*args, **kwargs)

    specs = (tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in node.input_tensors)
    return tf.function(call, autograph=False).get_concrete_function(*specs)
