"""The original and the compressed model are measured, and the run's figures gathered."""

from collections.abc import Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import kerf
from kerf.core.execution import Execution
from kerf.core.report import ModelReport, RecoveryReport, Report, StageReport
from kerf.evaluation.subject import Subject
from kerf.learners.base import Levels, Planner
from kerf.nets.kernels import find_kernels
from kerf.nets.net import Net
from kerf.nets.profile import profile
from kerf.nets.tree import hooked
from kerf.recovery.compressed import Compressed
from kerf.reports.json_report import FORMAT, VERSION
from kerf.rl_agents.problem import Trial
from kerf.targets.deployment import Deployment


def describe_subject(subject: Subject) -> str:
    data, head = subject.data, subject.task.head
    loss = head.loss.__name__ if head.loss else "none (no labels)"
    return (
        f"{subject.net.model.name}: {subject.net.model.count_params():,} parameters, gives "
        f"{head.kind.value}. Loss: {loss}. Metric: {subject.task.metric.name}. Samples: "
        f"{len(data.train):,} train, {len(data.validation):,} validation, {len(data.test):,} test."
    )


def describe_stage(
    learner: Planner, levels: Levels, search: str, trials: Sequence[Trial]
) -> StageReport:
    return {
        "learner": learner.name,
        "level": learner.level_name,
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
        "search": search if trials else None,
        "trials": [
            {"source": trial.source, "divergence": trial.divergence, "dropped": trial.dropped}
            for trial in trials
        ],
    }


def make_report(
    subject: Subject,
    compressed: Compressed,
    stages: list[StageReport],
    recovery: RecoveryReport,
    deployment: Deployment,
) -> Report:
    execution, timing, metric = deployment.execution, deployment.options, subject.task.metric
    after = _measure(subject, compressed.net, "compressed", execution)
    if compressed.activations is not None:
        # A net of its own, since `predict` keeps the graph that it first traced.
        rounding = compressed.net.with_model(compressed.net.model)
        with hooked(compressed.hooks()):
            value = subject.evaluate(
                rounding.predict, subject.data.test, execution.console, "8-bit"
            )
        after["metric_with_8_bit_activations"] = value
    return {
        "format": FORMAT,
        "version": VERSION,
        "software": {
            "kerf": kerf.__version__,
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
        },
        "model": subject.net.model.name,
        "metric": {"name": metric.name, "higher_is_better": metric.higher_is_better},
        "samples": {name: len(samples) for name, samples in vars(subject.data).items()},
        "precision": subject.precision,
        "devices": execution.devices.replicas,
        "timing": {"batch": timing.latency_batch, "threads": timing.latency_threads},
        "before": _measure(subject, subject.net, "original", execution),
        "after": after,
        "stages": stages,
        "recovery": recovery,
        "shortened": execution.clock.shortened,
        "files": {},
        "unmet": {},
        "digests": {},
        "sweep": [],
        # These two are the console's own, so an export adds to them.
        "warnings": execution.console.warnings,
        "seconds": execution.console.seconds,
    }


def _measure(subject: Subject, net: Net, label: str, execution: Execution) -> ModelReport:
    kernels = find_kernels(net)[0]
    weights = sum(kernel.size for kernel in kernels)
    nonzero = sum(int(np.count_nonzero(kernel.variable.numpy())) for kernel in kernels)
    evaluate = partial(subject.evaluate, net.predict, subject.data.test, execution.console, label)
    return {
        "metric": execution.checkpoint.remember(("metric", label, net.digest()), evaluate),
        "parameters": int(net.model.count_params()),
        "nonzero_kernel_weights": nonzero,
        "sparsity": (weights - nonzero) / max(weights, 1),
        "flops": profile(net, subject.data.train.take(slice(1)).inputs).flops,
    }
