"""Each BatchNorm is folded into the kernel before it, wherever the function stays the same."""

from typing import Any

import numpy as np

from kerf.nets.kernels import find_kernels
from kerf.nets.linear import following_norm, linear_step, norm_gain
from kerf.nets.net import Net
from kerf.nets.rewrite import Edit
from kerf.nets.tree import join


def fold_batch_norms(net: Net, paths: set[str]) -> tuple[Net, list[str]]:
    """Return the net with the norms behind these kernels folded in, and the paths of those norms.

    With gain = gamma / sqrt(variance + epsilon): W' = W gain, and b' = (b - mean) gain + beta.
    The net is a copy unless there was nothing to fold.
    """
    edits, weights, folded = {}, {}, []
    for kernel in find_kernels(net)[0]:
        step = linear_step(net, kernel) if kernel.path in paths else None
        after = following_norm(net, step) if step else None
        if step is None or after is None or net.graph is None:
            continue
        # An output is named after its layer, and a nested model can't be left empty.
        siblings = step.path.rpartition("/")[0] == after.path.rpartition("/")[0]
        if after.outputs[0] in net.graph.outputs or not siblings:
            continue
        norm = after.operation
        gain = norm_gain(norm)
        bias = (0 if kernel.bias is None else kernel.bias.numpy()) - norm.moving_mean.numpy()
        bias = bias * gain + (norm.beta.numpy() if norm.center else 0)
        matrix = kernel.matrix() * gain.reshape(kernel.layout.shape[0], 1, -1)
        weights[kernel.path] = kernel.from_matrix(matrix)
        weights[join(kernel.layer_path, "bias")] = bias.astype(np.float32)
        edits[id(kernel.source)] = Edit({"use_bias": True})
        edits[id(norm)] = Edit(call=_unchanged)
        folded.append(after.path)
    return net.copy(edits, weights) if folded else net, folded


def _unchanged(inputs: Any, *_: Any, **__: Any) -> Any:
    return inputs
