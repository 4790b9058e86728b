"""Jobs whose three splits are the same arrays, so that a figure can be checked by hand."""

import keras
import numpy as np
from keras import layers

from kerf.config.settings import Settings
from kerf.core.column import Column
from kerf.core.data import Data, Samples
from kerf.evaluation.inference import TaskOptions, infer_task
from kerf.evaluation.job import Job, JobOptions
from kerf.nets.net import Net
from tests.helpers import chain


def echo(output):
    """Return a model whose output is its input."""
    return chain(output.shape[1:], layers.Identity())


def job_with(original, x, y=None, weights=None, **options):
    net = Net.of(original, None)
    x, names = x.astype(net.inputs[0].dtype), [port.name for port in net.outputs]

    def columns(arrays):
        each = [] if arrays is None else keras.tree.flatten(arrays)
        return {n: Column.of(a.astype(np.float32)) for n, a in zip(names, each, strict=False)}

    inputs = {net.inputs[0].name: Column.of(x)}
    samples = Samples(inputs, columns(y), np.arange(len(x)), columns(weights))
    outputs = dict(zip(names, net.predict([x[:64]]), strict=True))
    task, data = infer_task(
        outputs, Data(*[samples] * 3), TaskOptions(original=original, **options)
    )
    return Job(net, net, task, data, Settings().pick(JobOptions))


def task_of(*given, **options):
    return job_with(*given, **options).task


def figures(job):
    measurement = job.measure(job.net.predict, job.data.test, parts=1)
    return {
        g.title: float(row[0]) for g, row in zip(job.task.output_metrics, measurement, strict=True)
    }
