from pathlib import Path

import keras
import nbformat
import numpy as np
from keras import layers

import kerf
from kerf.config.checks import UserObjects, resolve
from kerf.config.settings import Settings
from kerf.stages.chain import Chain
from kerf.stages.inputs import deployment_for, load_inputs
from kerf.utils.console import Console

ROOT = Path(__file__).resolve().parent.parent
QUICK = {"search": "uniform", "finetune_steps": 0, "calibration_samples": 128, "quiet": True}


class Mystery(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        return x @ self.table


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [layers.Dense(16, activation="relu"), layers.Dense(3)]

    def call(self, x):
        return self.blocks[1](self.blocks[0](x))


def quick(model, data, **settings):
    return kerf.compress(model, data, **{**QUICK, **settings})


def job_for(model, data, /, **settings):
    given = UserObjects(model, data), Settings(**{**QUICK, **settings})
    return load_inputs(*given, Console(quiet=True))[1]


def chain_for(model, data, /, objects=None, **settings):
    """The pipeline's chain before it has done any work. Its `first` is the learner."""
    objects, console = UserObjects(model, data, task=objects or {}), Console(quiet=True)
    checked, plan = resolve(Settings(**{**QUICK, **settings}), console, objects)
    checked, job, execution = load_inputs(objects, checked, console)
    return Chain(checked, plan, job, deployment_for(checked, job, execution), execution)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def chain(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def randomised(model, seed=0):
    """Biases and statistics start at 0 or 1, which would hide a wrong slice or shift."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if "kernel" not in weight.name and "float" in weight.dtype:
            positive = weight.name in ("moving_variance", "variance", "gamma")
            weight.assign(rng.uniform(0.5 if positive else -0.5, 1.0, tuple(weight.shape)))
    return model


def zero_share(model):
    kernels = [w.numpy() for w in model.weights if "kernel" in w.name or w.name == "embeddings"]
    return sum((k == 0).sum() for k in kernels) / sum(k.size for k in kernels)


def same_weights(first, second):
    pairs = zip(first.get_weights(), second.get_weights(), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def run_notebook(name, **given):
    """Runs a notebook's code in this process, but for the first cell, which installs Kerf."""
    cells = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells
    _, *code = (cell.source for cell in cells if cell.cell_type == "code")
    exec("\n".join(code), given)
