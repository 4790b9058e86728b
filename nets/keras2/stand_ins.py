"""This module drops the idle arguments that Keras 2 wrote into .h5 files and Keras 3 refuses."""

from typing import Any

import keras

_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")


def _stand_in(name: str, idle: tuple[str, ...]) -> type:
    class StandIn:
        """A stand-in builds the stock layer, so nothing of Kerf's ends up in the model."""

        @staticmethod
        def from_config(config: dict[str, Any]) -> Any:
            kept = {key: value for key, value in config.items() if key not in idle}
            if not kept.get("time_major"):  # A true one does matter, and Keras then says so.
                kept.pop("time_major", None)
            return getattr(keras.layers, name).from_config(kept)

    return StandIn


KERAS2_LAYERS = {
    name: _stand_in(name, idle)
    for names, idle in (
        (("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"), _KERNEL),
        (("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"), ("groups",)),
        (("SimpleRNN", "GRU", "LSTM"), ()),
    )
    for name in names
}
