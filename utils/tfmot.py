"""This is the only place that imports tensorflow-model-optimization.

Importing it sets TF_USE_LEGACY_KERAS=1, which would turn the user's `tf.keras` into Keras 2.
"""

import importlib
import os
from typing import Any

_SWITCH = "TF_USE_LEGACY_KERAS"


def load_tfmot() -> Any:
    """Import tfmot, and leave `tf.keras` and the environment as they were."""
    # `tf.keras` chooses its version on first use, so use it before the switch is set.
    _ = importlib.import_module("tensorflow").keras.layers
    before = os.environ.get(_SWITCH)
    try:
        return importlib.import_module("tensorflow_model_optimization")
    finally:
        if before is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = before
