"""A run on several devices. They must be set up before TensorFlow's first op.

Usage: python -m tests.device_driver INPUTS OUT mirrored|multi-worker
"""

import json
import sys
from pathlib import Path

import tensorflow as tf

import kerf

FLAGS = {
    "learner": "channel-pruned",
    "search": "sensitivity",
    "finetune_steps": 12,
    "batch_size": 33,
    "calibration_samples": 128,
    "exports": "packed",
    "quiet": True,
}


def main(inputs, out, strategy):
    given = (Path(inputs) / "model.keras", Path(inputs) / "data.npz")
    if strategy == "mirrored":
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], halves
        )
    result = kerf.compress(*given, output_dir=out, strategy=strategy, **FLAGS)
    if strategy == "mirrored":
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = tf.keras.models.load_model(given[0])
            own = kerf.compress(model, given[1], **FLAGS)
        assert own.report["devices"] == 2
        assert own.report["recovery"] == result.report["recovery"]
    print(json.dumps(result.report))


if __name__ == "__main__":
    main(*sys.argv[1:])
