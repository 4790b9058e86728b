"""The run's figures are gathered into its report."""

import math
from collections.abc import Sequence
from typing import cast

import keras
import numpy as np
import tensorflow as tf

import kerf
from kerf.core.report import ModelReport, OutputMetricReport, RecoveryReport, Report, StageReport
from kerf.evaluation.job import Job
from kerf.evaluation.measurement import standard_error
from kerf.evaluation.scores import Scores
from kerf.learners.base import Levels, Planner
from kerf.nets.kernels import find_kernels, uncompressed_matrices
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.reports.json_report import FORMAT, VERSION
from kerf.rl_agents.problem import Trial
from kerf.targets.deployment import Deployment
from kerf.targets.latency_table import processor


def describe_job(job: Job) -> str:
    data, task = job.data, job.task
    losses = ", ".join(loss.formula.name for loss in task.losses.values()) or "none (no labels)"
    metrics = ", ".join(output_metric.title for output_metric in task.metrics)
    return (
        f"{job.net.model.name}: {job.net.model.count_params():,} parameters, gives "
        f"{task.head.kind.value}. Loss: {losses}. Metric: {metrics}. Samples: "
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
            {
                "source": x.source,
                "divergence": x.divergence,
                "dropped": x.dropped,
                "refitted": x.refitted,
            }
            for x in trials
        ],
    }


def make_report(
    job: Job,
    compressed: Compressed,
    stages: list[StageReport],
    recovery: RecoveryReport,
    deployment: Deployment,
) -> Report:
    """It lacks its headline."""
    execution, timing, task = deployment.execution, deployment.options, job.task
    return {
        "format": FORMAT,
        "version": VERSION,
        "software": {
            "kerf": kerf.__version__,
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
        },
        "model": job.net.model.name,
        "metric": {"name": task.metric.name, "higher_is_better": task.metric.higher_is_better},
        "metrics": {},
        "samples": {name: len(samples) for name, samples in vars(job.data).items()},
        "precision": job.precision,
        "devices": execution.devices.replicas,
        "timing": {
            "batch": timing.latency_batch,
            "threads": timing.latency_threads,
            "processor": processor(),
        },
        "before": _describe_model(job, job.net),
        "after": _describe_model(job, compressed.net),
        "uncompressed": _uncompressed(compressed.net),
        "stages": stages,
        "recovery": recovery,
        "shortened": execution.clock.shortened,
        "files": {},
        "deploy": deployment.target.name,
        "shipped": None,
        "unmet": {},
        "digests": {},
        "sweep": [],
        # These two are the console's own, so an export adds to them.
        "warnings": execution.console.warnings,
        "seconds": execution.console.seconds,
    }


def set_headline(report: Report, original: Scores, shipped: str | None, scores: Scores) -> None:
    """Make `after`, and the sampling errors, those of this target's file."""
    report["shipped"], report["metrics"] = shipped, _describe_metrics(original, scores)
    report["before"] |= _describe_scores(original)
    report["after"] |= _describe_scores(scores)


def _describe_metrics(old: Scores, new: Scores) -> dict[str, OutputMetricReport]:
    return {
        output_metric.title: {
            "name": output_metric.metric.name,
            "higher_is_better": output_metric.metric.higher_is_better,
            "in_points": output_metric.metric.in_points,
            "output": output_metric.meter.head.name,
            "held": output_metric.held,
            "standard_error": standard_error(after),
            "standard_error_of_change": standard_error(after, before),
        }
        for (output_metric, before), (_, after) in zip(old.metrics, new.metrics, strict=True)
    }


def _describe_scores(scores: Scores) -> ModelReport:
    return cast(ModelReport, {**scores.figures(), "recall": scores.recall()})


def _describe_model(job: Job, net: Net) -> ModelReport:
    """The sparsity is that of all matrices, whether or not Kerf can compress them."""
    matrices = [*(kernel.variable for kernel in find_kernels(net)[0]), *uncompressed_matrices(net)]
    weights = sum(math.prod(matrix.shape) for matrix in matrices)
    nonzero = sum(int(np.count_nonzero(matrix.numpy())) for matrix in matrices)
    return {
        "parameters": int(net.model.count_params()),
        "nonzero_kernel_weights": nonzero,
        "sparsity": (weights - nonzero) / max(weights, 1),
        "flops": (job if net is job.net else job.with_net(net)).profile.flops,
    }


def _uncompressed(net: Net) -> dict[str, int]:
    """Return the size of each matrix that is no kernel, by its path, the largest first."""
    others = set(map(id, uncompressed_matrices(net)))
    sizes = {path: math.prod(w.shape) for path, w in net.weights.items() if id(w) in others}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))
