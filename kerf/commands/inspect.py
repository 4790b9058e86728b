"""--inspect tells where a model's bytes, FLOPs and time go, what is fragile, and what to try."""

import shlex
import time
from functools import partial

import numpy as np

from kerf.config.checks import UserObjects
from kerf.config.settings import INPUT, OPTIONS, Settings
from kerf.core.patterns import Unstructured
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.job import Job
from kerf.learners.channel_pruned.costs import workload
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import Kernel, find_kernels
from kerf.run.report import describe_job
from kerf.stages.builtin_training import train_if_builtin
from kerf.stages.inputs import deployment_for, load_inputs, without_padding
from kerf.targets.base import Target
from kerf.targets.deployment import Deployment
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import printable, table

_SECONDS, _PROBE_FLOPS = 45.0, 4e11
"""The answer should come within a minute, so the probes stop at this time and share this work."""
_FRAGILE = 4.0
"""A layer is fragile if a probe harms it this many times as much as the median layer."""
_MOST_LISTED = 12


def inspection(settings: Settings, console: Console) -> str:
    settings, job, execution = load_inputs(UserObjects(), settings, console)
    job = without_padding(job)
    deployment = deployment_for(settings, job, execution)
    train_if_builtin(settings, job, execution)
    sizes = np.array([k.variable.numpy().nbytes for k in job.kernels], float)
    whole = sum(np.asarray(weight.numpy()).nbytes for weight in job.net.weights.values())
    flops = np.array([2 * job.profile.positions.get(k.path, 0) * k.size for k in job.kernels])
    fixed, can_narrow = _limits(job)
    times, harms = _milliseconds(job, deployment), _harms(job, console)
    # NaN, for a probe that time didn't allow, is never above anything.
    typical = np.nanmedian(harms, axis=0) if np.isfinite(harms).any() else np.ones(2)
    fragile = [(each > _FRAGILE * typical + 1e-6).any() for each in harms]
    rows = [
        [
            kernel.name,
            "x".join(map(str, kernel.variable.shape)),
            f"{sizes[i] / max(whole, 1):.1%}",
            f"{flops[i] / max(job.profile.flops, 1):.1%}",
            f"{times[i] / max(times.sum(), 1e-12):.1%}",
            *("-" if np.isnan(harm) else f"{harm:.2g}" for harm in harms[i]),
            "fragile" if fragile[i] else "",
        ]
        for i, kernel in enumerate(job.kernels)
    ]
    # With these two rows the columns add up to the whole model.
    attention = sum(job.profile.attention_flops.values())
    if attention:
        share = f"{attention / job.profile.flops:.1%}"
        rows.append(["attention scores", "", "0.0%", share, *["-"] * 3, ""])
    if other := whole - sizes.sum():
        rows.append(["other weights", "", f"{other / whole:.1%}", "0.0%", *["-"] * 3, ""])
    header = ["layer", "shape", "bytes", "FLOPs", "time", "half pruned", "4 bits", ""]
    parts = [
        printable(describe_job(job)),
        table([header, *rows], left=2),
        f"In all: {whole:,} bytes of weights, {job.profile.flops:,} FLOPs a sample, and an "
        f"estimated {times.sum():.3g} ms in kernels, each timed alone for --deploy "
        f"{deployment.timed_target.name}.\nThe last two columns are the divergence from the "
        "original when that layer alone is compressed, with no refit. A run does far better.",
    ]
    if fixed:
        lines = [printable(f"  {name}: {why}") for name, why in fixed.items()]
        more = [f"  and {len(lines) - _MOST_LISTED} more"] if lines[_MOST_LISTED:] else []
        parts.append("\n".join(["What can't be compressed:", *lines[:_MOST_LISTED], *more]))
    return "\n\n".join(
        [*parts, _advice(settings, job, deployment.target, whole - sizes.sum(), can_narrow)]
    )


def _limits(job: Job) -> tuple[dict[str, str], bool]:
    """Return the reasons by name, and whether any channels can go."""
    reasons = find_kernels(job.net)[1] | job.left_alone
    if job.net.graph is None:
        return reasons | {"Channels": "this subclassed model could not be opened"}, False
    coupling = Coupling(job.net, job.left_alone)
    return coupling.pinned | reasons, bool(coupling.groups)


def _milliseconds(job: Job, deployment: Deployment) -> Array:
    loads = {k.path: workload(job, k) for k in job.kernels if job.profile.positions.get(k.path)}
    times = deployment.milliseconds([load for load, _ in loads.values()])
    each = {path: ms * loads[path][1] for path, ms in zip(loads, times, strict=True)}
    return np.array([each.get(kernel.path, 0.0) for kernel in job.kernels])


def _harms(job: Job, console: Console) -> Array:
    """Return each kernel's divergence under each probe. The largest go first, in case time ends."""
    net = job.net.copy()
    kernels, harms = find_kernels(net)[0], np.full((len(job.kernels), 2), np.nan)
    count = int(np.clip(_PROBE_FLOPS / max(job.profile.flops * harms.size, 1), 2, 128))
    divergence = Comparison(job, net, job.score_samples.select(slice(count)))
    order = sorted(range(len(kernels)), key=lambda index: -kernels[index].size)
    for index in console.track(order, "probe"):
        if time.perf_counter() > console.started + _SECONDS and np.isfinite(harms).any():
            break
        kernel, matrix = kernels[index], kernels[index].matrix()
        pruned = matrix * Unstructured().keep(np.abs(matrix), matrix.size // 2).numpy()
        for column, probe in enumerate((pruned, nearest_grid(matrix, 4).matrix())):
            kernel.variable.assign(kernel.from_matrix(probe))
            harms[index, column] = max(divergence(), 0.0)
        kernel.variable.assign(kernel.from_matrix(matrix))
    return harms


def _at_4_bits(kernel: Kernel) -> Array:
    return nearest_grid(kernel.matrix(), 4).integers


def _advice(
    settings: Settings, job: Job, target: Target, other_bytes: float, can_narrow: bool
) -> str:
    if not job.kernels:
        return "The model has no kernel that Kerf can compress. --learner full-prec exports it."
    given = []
    for name in [*settings.changed(INPUT), *(["deploy"] if settings.deploy else [])]:
        value = getattr(settings, name)
        text = OPTIONS[name].to_text(value)
        given += [] if name == "learner" else [f"--{name}" if value is True else f"--{name}={text}"]
    start = printable(shlex.join(["kerf", "--learner=auto", *given]))
    # Four bits a weight, all else as it is, and a container.
    size = sum(target.kernel_bytes(k, 4, partial(_at_4_bits, k)) for k in job.kernels)
    size += other_bytes + 700 * len(job.kernels) + 1000
    lines = []
    if job.task.metric.higher_is_better:
        lines.append(f"{start} --max_drop=1  # the smallest that loses at most a point")
    else:
        lines.append(f"{start} --max_drop=1 --relative_drop  # the smallest with 1% more error")
    lines.append(f"{start} --max_bytes={float(f'{size:.2g}'):.0f}  # about 4 bits a weight")
    if can_narrow and target.timed:
        lines.append(f"{start} --keep_latency=0.5  # twice as fast")
    return "\n  ".join(["To try, the first one first:", *lines])
