"""Kerf is automatic model compression for TensorFlow 2 and Keras 3.

    import kerf

    result = kerf.compress(model, (x, y), learner="weight-sparse", sparsity=0.8)
    result.export("runs/sparse")

Importing this package loads neither TensorFlow nor any flag.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kerf.api import compress, finalize, prepare
    from kerf.core.errors import KerfError, MismatchError
    from kerf.learners.plugin import Learner
    from kerf.nets.channels.rules import register_layer
    from kerf.recovery.prepared import PreparedModel
    from kerf.run.result import Result
    from kerf.targets.packed.exporter import load

_PUBLIC = {
    "compress": "kerf.api",
    "finalize": "kerf.api",
    "prepare": "kerf.api",
    "PreparedModel": "kerf.recovery.prepared",
    "KerfError": "kerf.core.errors",
    "Learner": "kerf.learners.plugin",
    "load": "kerf.targets.packed.exporter",
    "MismatchError": "kerf.core.errors",
    "Result": "kerf.run.result",
    "register_layer": "kerf.nets.channels.rules",
}
__all__ = [
    "KerfError",
    "Learner",
    "MismatchError",
    "PreparedModel",
    "Result",
    "compress",
    "finalize",
    "load",
    "prepare",
    "register_layer",
]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'kerf' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
