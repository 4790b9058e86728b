"""Measures the original and the compressed model, and gathers the figures of a run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kerf
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, Learner
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.profile import profile
from kerf.nets.tree import hooked
from kerf.reports.json_report import FORMAT, VERSION
from kerf.rl_agents.problem import Trial


def describe_job(job: Job) -> str:
    data, head = job.data, job.task.head
    loss = head.loss.__name__ if head.loss else "none (no labels)"
    return (
        f"{job.net.model.name}: {job.net.model.count_params():,} parameters, gives "
        f"{head.kind.value}. Loss: {loss}. Metric: {job.task.metric}. Samples: "
        f"{len(data.train):,} train, {len(data.validation):,} validation, {len(data.test):,} test."
    )


def describe_stage(
    learner: Learner, levels: Mapping[str, float], trials: Sequence[Trial]
) -> dict[str, Any]:
    settings = learner.job.settings
    return {
        "learner": settings.learner,
        "level": learner.level_title,
        "units": [
            {
                "name": unit.name,
                "kind": unit.kind,
                "shape": list(unit.shape),
                "parameters": unit.parameters,
                "original_level": unit.original or unit.levels[0],
                "level": levels.get(unit.name, unit.original or unit.levels[0]),
            }
            for unit in learner.units
        ],
        "skipped": learner.skipped,
        "search": settings.search if trials else None,
        "trials": [
            {"source": trial.source, "divergence": trial.divergence, "dropped": trial.dropped}
            for trial in trials
        ],
    }


def make_report(
    job: Job,
    compressed: Compressed,
    stages: list[dict[str, Any]],
    recovery: Mapping[str, Any],
) -> dict[str, Any]:
    after = _measure(job, compressed.net, "compressed")
    if compressed.activations is not None:
        # A net of its own, since `predict` keeps the graph that it first traced.
        rounding = compressed.net.with_model(compressed.net.model)
        with hooked(compressed.hooks()):
            after["metric_with_8_bit_activations"] = job.evaluate(rounding, job.data.test, "8-bit")
    return {
        "format": FORMAT,
        "version": VERSION,
        "software": {
            "kerf": kerf.__version__,
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
        },
        "model": job.net.model.name,
        "metric": {"name": job.task.metric, "higher_is_better": job.task.higher_is_better},
        "samples": {name: len(samples) for name, samples in vars(job.data).items()},
        "precision": job.precision,
        "devices": job.devices.replicas,
        "timing": {"batch": job.settings.latency_batch, "threads": job.settings.latency_threads},
        "before": _measure(job, job.net, "original"),
        "after": after,
        "stages": stages,
        "recovery": dict(recovery),
        "shortened": job.clock.shortened,
        "files": {},
        "unmet": {},
        # These two are the console's own, so an export adds to them.
        "warnings": job.console.warnings,
        "seconds": job.console.seconds,
    }


def _measure(job: Job, net: Net, label: str) -> dict[str, Any]:
    kernels = [kernel.variable.numpy() for kernel in find_kernels(net)[0]]
    weights = sum(kernel.size for kernel in kernels)
    nonzero = sum(int(np.count_nonzero(kernel)) for kernel in kernels)
    evaluate = partial(job.evaluate, net, job.data.test, label)
    return {
        "metric": job.checkpoint.remember(("metric", label, net.digest()), evaluate),
        "parameters": int(net.model.count_params()),
        "nonzero_kernel_weights": nonzero,
        "sparsity": (weights - nonzero) / max(weights, 1),
        "flops": profile(net, job.data.train.take(slice(1)).inputs).flops,
    }
