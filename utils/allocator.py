"""A model of gigabytes needs its memory back as soon as a step is done with it."""

import ctypes
import gc
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_LARGE_BYTES = 400_000_000
"""With fewer bytes of weights, freeing promptly costs a tenth of the time and saves nothing."""

owns_process = False
"""The command line sets this. Kerf leaves the allocator of a user's own program as it is."""


def prepare_for(model_bytes: int) -> None:
    """Call this before the model is loaded."""
    if owns_process and model_bytes > _LARGE_BYTES:
        free_promptly()


def free_promptly() -> None:
    """Call this before TensorFlow runs its first op.

    Its own pool never gives back its peak, and glibc keeps that of each thread. Here all share one
    heap, and large arrays stay out of it. A small model's many steps do better with the pool.
    """
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    if _IS_GLIBC:
        for option in ((_TRIM_THRESHOLD, 2**27), (_MMAP_THRESHOLD, 2**24), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(*option)


def give_back() -> None:
    """Free the Keras models that only refer to themselves, and the gaps that arrays have left."""
    gc.collect()
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
