"""--inspect: where a model's bytes, FLOPs and time go, what is fragile, and what to try."""

import shlex
import time

import numpy as np

from kerf.config.settings import INPUT
from kerf.costs import Costs
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.subject import Job
from kerf.learners.channel_pruned.costs import workload
from kerf.learners.quantization.grids import nearest_grid
from kerf.nets.channels.coupling import Coupling
from kerf.nets.kernels import find_kernels
from kerf.refit.patterns import Unstructured
from kerf.run.report import describe_job
from kerf.utils.arrays import Array
from kerf.utils.text import printable, table

_SECONDS = 45.0
_PROBE_FLOPS = 4e11
_FRAGILE = 4.0
"""A layer is fragile if a probe harms it this many times as much as the median layer."""
_MOST_LISTED = 12


def inspection(job: Job) -> str:
    sizes = np.array([k.variable.numpy().nbytes for k in job.kernels], float)
    whole = sum(np.asarray(weight.numpy()).nbytes for weight in job.net.weights.values())
    flops = np.array([2 * job.profile.positions.get(k.path, 0) * k.size for k in job.kernels])
    fixed, can_narrow = _limits(job)
    times, harms = _milliseconds(job), _harms(job)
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
    header = ["layer", "shape", "bytes", "FLOPs", "time", "half pruned", "4 bits", ""]
    parts = [
        printable(describe_job(job)),
        table([header, *rows], left=2),
        f"In all: {whole:,} bytes of weights, {job.profile.flops:,} FLOPs a sample, and an "
        f"estimated {times.sum():.3g} ms in kernels, each timed alone for --deploy "
        f"{job.settings.deploy or 'litert'}.\nThe last two columns are the divergence from the "
        "original when that layer alone is compressed, with no refit. A run does far better.",
    ]
    if fixed:
        lines = [printable(f"  {name}: {why}") for name, why in fixed.items()]
        more = [f"  and {len(lines) - _MOST_LISTED} more"] if lines[_MOST_LISTED:] else []
        parts.append("\n".join(["What can't be compressed:", *lines[:_MOST_LISTED], *more]))
    return "\n\n".join([*parts, _advice(job, whole, sizes.sum(), can_narrow)])


def _limits(job: Job) -> tuple[dict[str, str], bool]:
    """The reasons by name, and whether any channels can go."""
    reasons = find_kernels(job.net)[1] | job.left_alone
    if job.net.graph is None:
        return reasons | {"Channels": "a subclassed model has no graph to follow"}, False
    coupling = Coupling(job.net, job.left_alone)
    return coupling.pinned | reasons, bool(coupling.groups)


def _milliseconds(job: Job) -> Array:
    loads = {k.path: workload(job, k) for k in job.kernels if job.profile.positions.get(k.path)}
    times = Costs(job).milliseconds([load for load, _ in loads.values()])
    each = {path: ms * loads[path][1] for path, ms in zip(loads, times, strict=True)}
    return np.array([each.get(kernel.path, 0.0) for kernel in job.kernels])


def _harms(job: Job) -> Array:
    """(kernels, probes). The largest kernels go first, in case the time runs out."""
    net = job.net.copy()
    kernels, harms = find_kernels(net)[0], np.full((len(job.kernels), 2), np.nan)
    count = int(np.clip(_PROBE_FLOPS / max(job.profile.flops * harms.size, 1), 2, 128))
    divergence = Comparison(job, net, job.score_samples.select(slice(count)))
    order = sorted(range(len(kernels)), key=lambda index: -kernels[index].size)
    for index in job.console.track(order, "probe"):
        if time.perf_counter() > job.console.started + _SECONDS and np.isfinite(harms).any():
            break
        kernel, matrix = kernels[index], kernels[index].matrix()
        pruned = matrix * Unstructured().keep(np.abs(matrix), matrix.size // 2)
        for column, probe in enumerate((pruned, nearest_grid(matrix, 4).matrix())):
            kernel.variable.assign(kernel.from_matrix(probe))
            harms[index, column] = max(divergence(), 0.0)
        kernel.variable.assign(kernel.from_matrix(matrix))
    return harms


def _advice(job: Job, whole: int, in_kernels: float, can_narrow: bool) -> str:
    if not in_kernels:
        return "The model has no kernel that Kerf can compress. --learner full-prec exports it."
    settings, given = job.settings, []
    for name in [*settings.changed(INPUT), *(["deploy"] if settings.deploy else [])]:
        value = getattr(settings, name)
        text = ",".join(value) if isinstance(value, tuple) else str(value)
        given += [] if name == "learner" else [f"--{name}" if value is True else f"--{name}={text}"]
    start = printable(shlex.join(["kerf", "--learner=auto", *given]))
    # Four bits a weight, all else as it is, and a container.
    size = in_kernels / 8 + (whole - in_kernels) + 700 * len(job.kernels) + 1000
    lines = []
    if job.task.higher_is_better:
        lines.append(f"{start} --max_drop=1  # the smallest that loses at most a point")
    lines.append(f"{start} --max_bytes={float(f'{size:.2g}'):.0f}  # about 4 bits a weight")
    if can_narrow and settings.deploy != "packed":
        lines.append(f"{start} --keep_latency=0.5  # twice as fast")
    return "\n  ".join(["To try, the first one first:", *lines])
