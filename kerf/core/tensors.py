"""Arithmetic on large arrays runs as TensorFlow graphs, and so on a GPU where there is one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.utils.arrays import Array

_SMALL = 384
"""Up to this size TensorFlow's own factoring is quick. It uses one thread, and products use all."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a function once for arrays of all sizes. Its keyword arguments are constants.

    With `xla=True` its loops are fused, which takes a fifth of a second for each new shape.
    """

    @cache
    def traced(xla: bool, *specs: Any, **constants: Any) -> Any:
        graph = tf.function(partial(function, **constants), autograph=False, jit_compile=xla)
        return graph.get_concrete_function(*specs)

    @wraps(function)
    def run(*arrays: Any, xla: bool = False, **constants: Any) -> Any:
        tensors = [tf.convert_to_tensor(each) for each in arrays]
        specs = (tf.TensorSpec([None] * len(x.shape), x.dtype) for x in tensors)
        return traced(xla, *specs, **constants)(*tensors)

    return run


def product(first: Any, second: Any, **transposed: bool) -> Array:
    return tf.matmul(first, second, **transposed).numpy()


def gram(rows: Any) -> Any:
    """Return X^T X for a stack of matrices. It is symmetric, which saves up to half of the work."""
    if (width := rows.shape[2]) <= 2 * _SMALL:
        return tf.matmul(rows, rows, transpose_a=True)
    left, right = tf.split(rows, [width // 2, -1], axis=2)
    corner = tf.matmul(right, left, transpose_a=True)
    return _joined(gram(left), tf.linalg.matrix_transpose(corner), corner, gram(right))


def cholesky(matrices: Any) -> tuple[Any, Any]:
    """Return the lower factors of a stack of positive definite matrices, and their inverses."""
    factors = _factored(matrices := tf.convert_to_tensor(matrices))
    if np.isfinite(tf.linalg.diag_part(factors[0])).all():
        return factors
    lower, inverse = _factored(tf.cast(matrices, tf.float64))  # It is nearly singular.
    return tf.cast(lower, tf.float32), tf.cast(inverse, tf.float32)


def _factored(matrices: Any) -> tuple[Any, Any]:
    if (half := matrices.shape[1] // 2) <= _SMALL // 2:
        lower = tf.linalg.cholesky(tf.cast(matrices, tf.float64))
        identity = tf.eye(lower.shape[1], batch_shape=lower.shape[:1], dtype=tf.float64)
        inverse = tf.linalg.triangular_solve(lower, identity)
        return tf.cast(lower, matrices.dtype), tf.cast(inverse, matrices.dtype)
    first, first_inverse = _factored(matrices[:, :half, :half])
    corner = tf.matmul(matrices[:, half:, :half], first_inverse, transpose_b=True)
    last, last_inverse = _factored(
        matrices[:, half:, half:] - tf.matmul(corner, corner, False, True)
    )
    zeros = tf.zeros((len(matrices), half, last.shape[1]), matrices.dtype)
    inverse = _joined(first_inverse, zeros, -last_inverse @ corner @ first_inverse, last_inverse)
    return _joined(first, zeros, corner, last), inverse


def _joined(*quarters: Any) -> Any:
    return tf.concat([tf.concat(quarters[:2], 2), tf.concat(quarters[2:], 2)], 1)


@contextmanager
def full_float32() -> Iterator[None]:
    """A recent GPU would multiply with 10 bits of each float, and give other results than a CPU."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
