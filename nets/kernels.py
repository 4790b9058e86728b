"""This module shows every kind of kernel as matrices that multiply rows of inputs.

For each group g, a layer computes `rows[g] @ matrix[g]`, with rows (groups, n, inputs) and the
matrix (groups, inputs, outputs). Refitting, masking and rounding work on that view alone.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.nets.net import Net
from kerf.nets.patches import windows
from kerf.nets.tree import Hook, join, overridden, own_weights
from kerf.utils.arrays import Array

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_CELLS = (layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell)
_CONV_LSTMS = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
_TABLES = ("embeddings", "reverse_embeddings")
_ELEMENTWISE = (
    layers.LayerNormalization,
    layers.RMSNormalization,
    layers.Normalization,
    layers.PReLU,
)

Reader = Callable[..., tuple[Array, int]]
"""A reader turns a layer's input into unflattened rows, and says how many axes count them."""


@dataclass(frozen=True)
class Layout:
    """A layout reshapes a weight to `split`, and orders its axes as groups, inputs, outputs."""

    split: tuple[int, ...]
    groups: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.groups, *self.inputs, *self.outputs)

    @property
    def shape(self) -> tuple[int, int, int]:
        groups, inputs, outputs = (
            math.prod(self.split[axis] for axis in axes)
            for axes in (self.groups, self.inputs, self.outputs)
        )
        return groups, inputs, outputs

    def to_matrix(self, weight: Any) -> Any:
        """This and its inverse take arrays and tensors alike."""
        on = np if isinstance(weight, np.ndarray) else keras.ops
        split = self._flip(on.reshape(weight, self.split))
        return on.reshape(on.transpose(split, self.order), self.shape)

    def from_matrix(self, matrix: Any) -> Any:
        on = np if isinstance(matrix, np.ndarray) else keras.ops
        split = on.reshape(matrix, [self.split[axis] for axis in self.order])
        return self._flip(on.transpose(split, np.argsort(self.order).tolist()))

    def _flip(self, split: Any) -> Any:
        """Keras 3.12 flips a tensor along only one axis at a time."""
        for axis in self.flipped:
            split = (np if isinstance(split, np.ndarray) else keras.ops).flip(split, axis)
        return split


@dataclass(frozen=True, eq=False)
class Kernel:
    path: str
    """This is the weight's path, not the layer's."""
    kind: str
    variable: Any
    layout: Layout
    source: Any = None
    """This layer's input gives the rows. It is None where there are none to read."""
    reader: Reader | None = None
    bias: Any = None
    """This variable is added to the product. It is None unless it has a value for each output."""
    reads_states: bool = False
    """The rows are a recurrent layer's states, so the reader also takes the steps' mask."""

    @property
    def by_token(self) -> bool:
        """Tell whether this is an embedding whose matrix has a column for each token."""
        return self.kind == "embedding" and self.layout.outputs == (0,)

    @property
    def layer_path(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def name(self) -> str:
        return self.path.removesuffix("/kernel")

    @cached_property
    def size(self) -> int:
        return math.prod(self.layout.split)

    @property
    def stride(self) -> int:
        return max(getattr(self.source, "strides", (1,)))

    def to_matrix(self, weight: Array) -> Array:
        return self.layout.to_matrix(weight)

    def from_matrix(self, matrix: Array) -> Array:
        return np.ascontiguousarray(self.layout.from_matrix(matrix).reshape(self.variable.shape))

    def matrix(self) -> Array:
        return self.to_matrix(self.variable.numpy().astype(np.float32, copy=False))

    def input_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the tensor that a call of `source` multiplies, or None if it only looks up."""
        if is_reversible(self.source) and not (kwargs.get("reverse") or args[1:] == (True,)):
            return None
        return keras.tree.flatten(args[0] if args else next(iter(kwargs.values())))[0]

    def rows(
        self, x: Any, pick: Callable[[int], Array] = np.arange, mask: Array | None = None
    ) -> Array:
        """Return the rows for one input of `source`. `pick` takes their number and chooses some."""
        assert self.reader is not None
        x = np.asarray(keras.ops.convert_to_numpy(x), np.float32)
        view, leading = self.reader(x, mask) if self.reads_states else self.reader(x)
        counts = view.shape[:leading]
        chosen = view[np.unravel_index(pick(math.prod(counts)), counts)]
        groups, inputs, _ = self.layout.shape
        return chosen.reshape(-1, groups, inputs).transpose(1, 0, 2)


def watching(
    kernels: Iterable[Kernel], see: Callable[[Kernel, Any], object]
) -> list[tuple[Any, Hook]]:
    """Return hooks that show each kernel with each tensor that it multiplies."""

    def hook(kernel: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (x := kernel.input_of(args, kwargs)) is not None:
            see(kernel, x)
        return call(*args, **kwargs)

    return [(k.source, partial(hook, k)) for k in kernels if k.source is not None]


def is_reversible(layer: Any) -> bool:
    """Tell whether this is an embedding that can also turn vectors into logits."""
    return hasattr(layers, "ReversibleEmbedding") and is_stock(layer, layers.ReversibleEmbedding)


def is_stock(layer: Any, *classes: type) -> bool:
    """Tell whether the layer is of one of these classes and computes what that class does."""
    return any(isinstance(layer, cls) and type(layer).call is cls.call for cls in classes)  # type: ignore[attr-defined]


def is_altered(layer: Any) -> bool:
    return bool(getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None))


def find_kernels(net: Net) -> tuple[list[Kernel], dict[str, str]]:
    """Return the kernels in the order of use, and why each other matrix is left as it is.

    Every weight of rank 2 or more, but for biases, is in one of the two. A reason goes by the
    layer's path, or by the weight's where the layer has a kernel as well.
    """
    found: dict[int, Kernel] = {}
    runners = {id(x.cell): x for x in net.layers.values() if isinstance(x, layers.RNN)}
    for path, layer in net.layers.items():
        if own_weights(layer) and not is_altered(layer):
            for kernel in _kernels_of(path, layer, runners.get(id(layer)), net.origin is not None):
                found.setdefault(id(kernel.variable), kernel)
    kernels = list(found.values())
    with_kernels, skipped = {kernel.layer_path for kernel in kernels}, {}
    for path in _other_matrices(net, kernels):
        owner = path.rpartition("/")[0]
        name = path if owner in with_kernels else owner or net.model.name
        skipped[name] = _why_no_kernel(net.layers[owner], owner in with_kernels)
    return kernels, skipped


def uncompressed_matrices(net: Net) -> list[Any]:
    """Return the variables of rank 2 or more that `find_kernels` lists with a reason."""
    return list(_other_matrices(net, find_kernels(net)[0]).values())


def _other_matrices(net: Net, kernels: list[Kernel]) -> dict[str, Any]:
    taken = {id(kernel.variable) for kernel in kernels}
    # The bias of a GRU or of attention has two axes, and is no more a matrix than any other.
    layers_with_kernels = (net.layers[kernel.layer_path] for kernel in kernels)
    taken |= {id(getattr(layer, "bias", None)) for layer in layers_with_kernels}
    return {p: w for p, w in net.weights.items() if len(w.shape) > 1 and id(w) not in taken}


def _why_no_kernel(layer: Any, has_kernel: bool) -> str:
    if is_altered(layer):
        return "it uses Keras's own quantization, or LoRA that its own code turns on"
    if has_kernel:
        return "Kerf doesn't know how the layer uses this weight beside its kernel"
    if is_stock(layer, *_ELEMENTWISE):
        return "its weights act on each value alone"
    return f"Kerf doesn't know how the layer type {type(layer).__name__} uses its weights"


def _kernels_of(path: str, layer: Any, runner: Any, opened: bool) -> list[Kernel]:
    at = join(path, "kernel")
    if is_stock(layer, layers.Dense):
        layout = _plain(layer.kernel)
        return [Kernel(at, "dense", layer.kernel, layout, layer, _last_axis, layer.bias)]
    if is_stock(layer, layers.EinsumDense):
        return [_einsum(at, layer)]
    if is_stock(layer, *CONVOLUTIONS):
        return [_convolution(at, layer)]
    if is_stock(layer, *TRANSPOSED):
        taps = tuple(range(len(layer.kernel_size)))
        layout = Layout(tuple(layer.kernel.shape), (), (*taps, len(taps) + 1), (len(taps),), taps)
        reader = lambda x: (windows(x, layer, transposed=True), len(taps) + 1)  # noqa: E731
        return [Kernel(at, "transposed", layer.kernel, layout, layer, reader, layer.bias)]
    if is_stock(layer, *DEPTHWISE):
        return [_depthwise(at, layer, layer.kernel, layer.bias)]
    if is_stock(layer, *SEPARABLE):
        return _separable(path, layer)
    if is_reversible(layer) or (opened and is_stock(layer, layers.Embedding)):
        return _tables(path, layer)
    if isinstance(layer, layers.Embedding):
        # A table is judged by its values alone, so a subclass may use it in any way, as a tied
        # embedding does.
        tables = ((name, w) for name, w in own_weights(layer).items() if w.name in _TABLES)
        return [Kernel(join(path, name), "embedding", w, _plain(w)) for name, w in tables]
    if is_stock(layer, *_CELLS) or isinstance(runner, _CONV_LSTMS):
        return _recurrent(path, layer, runner)
    return []


def _plain(weight: Any) -> Layout:
    rank = len(weight.shape)
    return Layout(tuple(weight.shape), (), tuple(range(rank - 1)), (rank - 1,))


def _last_axis(x: Array) -> tuple[Array, int]:
    return x, x.ndim - 1


def _tables(path: str, layer: Any) -> list[Kernel]:
    """A runtime looks a token up with its own scale, and a tied head has it as an output."""
    table = layer.embeddings
    lookup = (join(path, "embeddings"), "embedding", table, Layout(table.shape, (), (1,), (0,)))
    if not is_reversible(layer):
        return [Kernel(*lookup)]
    if layer.tie_weights:
        return [Kernel(*lookup, layer, _last_axis)]
    head, at = layer.reverse_embeddings, join(path, "reverse_embeddings")
    return [Kernel(*lookup), Kernel(at, "dense", head, _plain(head), layer, _last_axis)]


def _convolution(path: str, layer: Any) -> Kernel:
    *taps, inputs, outputs = layer.kernel.shape
    rank, groups = len(taps), layer.groups
    split = (*taps, inputs, groups, outputs // groups)
    layout = Layout(split, (rank + 1,), tuple(range(rank + 1)), (rank + 2,))

    def reader(x: Array) -> tuple[Array, int]:
        view = windows(x, layer)
        return np.moveaxis(view.reshape(*view.shape[:-1], groups, inputs), -2, rank + 1), rank + 1

    return Kernel(path, "convolution", layer.kernel, layout, layer, reader, layer.bias)


def _depthwise(path: str, layer: Any, weight: Any, bias: Any) -> Kernel:
    rank = len(layer.kernel_size)
    layout = Layout(tuple(weight.shape), (rank,), tuple(range(rank)), (rank + 1,))

    def reader(x: Array) -> tuple[Array, int]:
        return np.moveaxis(windows(x, layer), -1, rank + 1), rank + 1

    return Kernel(path, "depthwise", weight, layout, layer, reader, bias)


def _separable(path: str, layer: Any) -> list[Kernel]:
    def reader(x: Array) -> tuple[Array, int]:
        geometry = (layer.strides, layer.padding, layer.data_format, layer.dilation_rate)
        middle = keras.ops.depthwise_conv(x, layer.depthwise_kernel, *geometry).numpy()
        first = layer.data_format == "channels_first"
        return _last_axis(np.moveaxis(middle, 1, -1) if first else middle)

    point, at = layer.pointwise_kernel, join(path, "pointwise_kernel")
    return [
        _depthwise(join(path, "depthwise_kernel"), layer, layer.depthwise_kernel, None),
        Kernel(at, "convolution", point, _plain(point), layer, reader, layer.bias),
    ]


def _einsum(path: str, layer: Any) -> Kernel:
    operands, result = layer.equation.replace(" ", "").replace("...", "*").split("->")
    given, letters = operands.split(",")
    groups = [c for c in letters if c in given and c in result]
    inputs = [c for c in letters if c in given and c not in result]
    outputs = [c for c in letters if c not in given]
    axes = [tuple(letters.index(c) for c in part) for part in (groups, inputs, outputs)]
    layout = Layout(tuple(layer.kernel.shape), axes[0], axes[1], axes[2])

    def reader(x: Array) -> tuple[Array, int]:
        names = given.replace("*", "*" * (x.ndim - len(given) + 1))
        inner = [names.index(c) for c in (*groups, *inputs)]
        outer = [axis for axis in range(x.ndim) if axis not in inner]
        return x.transpose(*outer, *inner), len(outer)

    per_output = [c for c in result if c in (layer.bias_axes or "")] == [*groups, *outputs]
    return Kernel(
        path, "dense", layer.kernel, layout, layer, reader, layer.bias if per_output else None
    )


def _recurrent(path: str, cell: Any, runner: Any) -> list[Kernel]:
    def states(x: Array, mask: Array | None) -> tuple[Array, int]:
        options = {"return_sequences": True, "return_state": False, "stateful": False}
        steps = None if mask is None or mask.ndim != 2 else keras.ops.convert_to_tensor(mask)
        with overridden((runner, name, value) for name, value in options.items()):
            found = type(runner).call(runner, keras.ops.convert_to_tensor(x), mask=steps).numpy()
        return _last_axis(found[:, ::-1] if runner.go_backwards else found)

    def kernel(name: str, reader: Reader) -> Kernel:
        weight = getattr(cell, name)
        # The cells of a stack or of a ConvLSTM have inputs that no layer shows.
        source, read = (runner, reader) if runner and isinstance(cell, _CELLS) else (None, None)
        at, layout = join(path, name), _plain(weight)
        return Kernel(at, "recurrent", weight, layout, source, read, reads_states=read is states)

    return [kernel("kernel", _last_axis), kernel("recurrent_kernel", states)]
