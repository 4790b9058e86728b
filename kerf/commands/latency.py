"""--measure_latency times a model's layers on this machine, for a search on another."""

from pathlib import Path

from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.learners.channel_pruned.costs import Timings
from kerf.learners.joint.blocks import time_blocks
from kerf.nets.channels.coupling import Coupling
from kerf.stages.chain import Chain
from kerf.stages.inputs import deployment_for, load_inputs
from kerf.utils.console import Console


def measure_latency(settings: Settings, console: Console) -> None:
    settings, job, execution = load_inputs(UserObjects(), settings, console)
    deployment = deployment_for(settings, job, execution)
    Chain(settings, None, job, deployment, execution)  # Its check times the float kernels.
    if deployment.target.integer_kernels:
        coupling = Coupling(job.net, job.left_alone)
        for bits in (deployment.target.widths[0], deployment.target.widths[-1]):
            Timings(job, coupling, deployment, bits)
        time_blocks(job, job.kernels, deployment)
    table, path = deployment.used(), Path(str(settings.measure_latency)).expanduser()
    assert table is not None
    try:
        table.write(path)
    except OSError as error:
        raise KerfError(f"Can't write {path}: {error.strerror}.") from error
