"""A BatchNorm that is wired with `training=True`, as in pix2pix, goes by its batch at inference.

Keras then also updates its moving statistics, which Kerf's passes must not do.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import layers

from kerf.nets.tree import hooked


def without_updates(among: Iterable[Any]) -> AbstractContextManager[None]:
    """Keep the moving statistics of the BatchNorms among these layers as they are."""

    def discarding(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with keras.StatelessScope() if kwargs.get("training") else nullcontext():
            return call(*args, **kwargs)

    return hooked((x, discarding) for x in among if isinstance(x, layers.BatchNormalization))


@cache
def wired_training_holds() -> bool:
    """Tell whether a layer's own `training=True` outranks the model's argument in this Keras."""
    given = keras.Input((1,), name="given")
    model = keras.Model(given, layers.BatchNormalization(name="norm")(given, training=True))
    return not np.asarray(model(np.ones((2, 1)), training=False)).round().any()
