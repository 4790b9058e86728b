"""An LSTM becomes one op. Unrolled, each of its time steps would take a dozen."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from kerf.nets.kernels import is_stock
from kerf.nets.net import Net
from kerf.nets.tree import Hook
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.ops import LSTM

_FUSED = {"api_implements": "lstm_kerf", "time_major": False, "go_backwards": False}
"""The converter puts its own op in the place of a function with these attributes."""


def fusing_hooks(net: Net, fused: set[int]) -> list[tuple[Any, Hook]]:
    """The hooks add the `id` of each layer that they fuse to the set."""
    return [(x, partial(_fused, x, fused)) for x in net.layers.values() if _is_plain_lstm(x)]


def unrolled_notes(net: Net, fused: set[int]) -> list[str]:
    loops = (item for item in net.layers.items() if isinstance(item[1], keras.layers.RNN))
    return [
        f"{path} takes ops for each time step, as TFLite Micro has one op only for an LSTM with "
        "the default activations, no mask and no state of its own"
        for path, layer in loops
        if id(layer) not in fused
    ]


def without_cell_clip(file: File) -> None:
    """The converter clips the cell at 10, which Keras doesn't."""
    for operator in file.model.subgraphs[0].operators:
        if file.name(operator) == LSTM:
            operator.builtinOptions.cellClip = 0.0


def _is_plain_lstm(layer: Any) -> bool:
    if not is_stock(layer, keras.layers.LSTM) or layer.stateful or layer.return_state:
        return False
    functions = (layer.activation, layer.recurrent_activation)
    return functions == (keras.activations.tanh, keras.activations.sigmoid)


def _fused(layer: Any, fused: set[int], call: Callable[..., Any], x: Any, **options: Any) -> Any:
    if any(options.get(name) is not None for name in ("initial_state", "mask")):
        return call(x, **options)
    fused.add(id(layer))
    cell, start = layer.cell, tf.zeros((1, layer.units))
    bias = cell.bias if cell.use_bias else tf.zeros(4 * layer.units)
    weights = map(tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel, bias))
    function = tf.function(_shapes_only, autograph=False, experimental_attributes=_FUSED)
    states = function(tf.reverse(x, [1]) if layer.go_backwards else x, start, start, *weights)[1]
    return states if layer.return_sequences else tf.reshape(states[:, -1:], (1, layer.units))


def _shapes_only(x: Any, state: Any, cell: Any, kernel: Any, recurrent: Any, bias: Any) -> Any:
    """The converter discards this body. It only has to read each argument, and give the shapes."""
    states = (x @ kernel + state @ recurrent + bias)[..., : cell.shape[1]] + cell
    return states[:, -1], states, state, cell, tf.constant(0.0)
