import numpy as np

from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.data import ModelPorts, Port
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.stages.inputs import load_inputs
from kerf.utils.console import Console


def taking(shape):
    return ModelPorts((Port("x", shape, "float32", "x"),))


def loaded(source, ports=None, console=None, **options):
    for name in {"label_column", "class_names"} & set(options):
        options[name] = tuple(options[name].split(","))
    return load_data(source, DataOptions(**options), console or Console(quiet=True), ports)


def x_and_y(samples):
    batch = samples.take(slice(None))
    return *batch.inputs, *batch.labels


def warnings_of(model, data, **settings):
    console = Console(quiet=True)
    load_inputs(UserObjects(model, data), Settings(**settings), console)
    return console.warnings


def rows(source, ports=None, console=None, **options):
    """Every sample with its label and its weight, whatever the split and the order."""
    splits = vars(loaded(source, ports, console, **options)).values()
    batches = (split.take(slice(None)) for split in splits)
    arrays = (batch.inputs + batch.labels + batch.weights for batch in batches)
    table = [np.column_stack([v.reshape(len(v), -1) for v in each]) for each in arrays]
    return sorted(np.concatenate(table).astype(np.float32).tolist())
