"""The command line chooses TensorFlow's kernels.

oneDNN trains up to twice as fast on CPUs where TensorFlow leaves it off. But without AVX-512 it
convolves a batch of one sample a hundred times as slowly as a batch of two, so Kerf avoids those.
"""

import os
from pathlib import Path

_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
_FORCED = "KERF_FORCED_ONEDNN"


def cpu_flags() -> set[str]:
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()


def turn_on() -> None:
    """Call this before TensorFlow is imported. The user's own choice stands."""
    if _SWITCH not in os.environ and "avx512_vnni" not in cpu_flags():
        os.environ[_FORCED] = "1"
    os.environ.setdefault(_SWITCH, "1")
    # By default it builds the kernels of a convolution's gradient again for every step.
    os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "false")


def stock_environment() -> dict[str, str] | None:
    """Return the environment without Kerf's choice, or None where it made none."""
    if _FORCED not in os.environ:
        return None
    return {name: value for name, value in os.environ.items() if name not in (_SWITCH, _FORCED)}
