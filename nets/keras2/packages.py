"""This module checks for the packages that Keras 2 files need, which tensorflow-cpu leaves out."""

from importlib.util import find_spec
from pathlib import Path

import tensorflow as tf

from kerf.core.errors import KerfError

_MODULES = ("tf_keras", "tensorflow_model_optimization", "setuptools")
"""tfmot imports distutils, which setuptools supplies from Python 3.12 on."""


def require_keras2(path: Path) -> None:
    if missing := [name for name in _MODULES if find_spec(name) is None]:
        major, minor, *_ = tf.__version__.split(".")
        raise KerfError(
            f"{path} is from Keras 2, and reading it needs {' and '.join(missing)}. Run: pip "
            f'install --no-deps "tf_keras=={major}.{minor}.*" tensorflow-model-optimization'
            + " setuptools"
            * ("setuptools" in missing)
        )
