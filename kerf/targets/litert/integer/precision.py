"""Each activation gets the cheapest form with which the file still answers as the model does.

In LiteRT a tensor goes from a calibrated range, to none, so that the layers around it round
dynamically, to float arithmetic. On a microcontroller it goes from 8 bits to 16.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce

from kerf.core.quantized import Tolerance
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.litert.integer.calibration import ActivationPlan, calibrate
from kerf.targets.litert.integer.flatbuffer import File
from kerf.targets.litert.integer.float_file import FloatFile, Rewritten
from kerf.targets.litert.integer.flow import Flow
from kerf.targets.litert.integer.support import RuntimeSupport
from kerf.targets.litert.integer.walk import blamed, tensor_errors, walked
from kerf.targets.litert.running import exposed, loaded

COSTLY = "rounding it to a calibrated range costs too much"
_GROWTH = 1.5


def choose_activations(floats: FloatFile, support: RuntimeSupport) -> ActivationPlan:
    net, tolerance = floats.net, floats.quantized.tolerance
    calibration = calibrate(floats.content, net, floats.quantized)
    if tolerance is None or (support.embedded and support.activation_bits == 16):
        return calibration
    rewrite = partial(floats.to_integers, support=support)
    first = loaded(rewrite(calibration).file.finished(), net)
    if tolerance.excess(first, loaded(floats.content, net)) <= 1:
        return calibration
    return _refined(Flow(File(floats.content)), net, rewrite, calibration, tolerance, support)


def _refined(
    flow: Flow,
    net: Net,
    rewrite: Callable[[ActivationPlan], Rewritten],
    calibration: ActivationPlan,
    tolerance: Tolerance,
    support: RuntimeSupport,
) -> ActivationPlan:
    """Make the tensors at which the most error enters finer, in ever larger steps."""
    finer = partial(_widened if support.embedded else _spared, flow)
    tensors = [t for t in (*flow.inputs, *flow.makers) if t in calibration.ranges]

    def with_tensors(written: Rewritten) -> Predict:
        return exposed(written.file, net, (written.forms[tensor] for tensor in tensors))

    # No choice undoes the error of integer ports or weights, so the finest file is the standard.
    finest = finer(finer(calibration, tensors), tensors)
    standard = loaded(rewrite(finest).file.finished(), net)
    inside = walked(with_tensors(rewrite(finest)), tolerance.batches)

    def is_close(tried: ActivationPlan) -> bool:
        return tolerance.excess(loaded(rewrite(tried).file.finished(), net), standard) <= 1

    steps, current = list[list[int]](), calibration
    while not is_close(current):
        written = rewrite(current)
        errors = tensor_errors(tensors, with_tensors(written), inside)
        ranked = blamed(flow, errors, written.rounded - current.exact)
        steps.append(ranked[: round(_GROWTH ** len(steps))])
        if current == (current := finer(current, steps[-1])):
            return finest
    for step in steps[:-1]:  # A later step may have made an earlier one needless.
        others = [each for each in steps if each is not step]
        if is_close(tried := reduce(finer, others, calibration)):
            steps, current = others, tried
    return current


def _spared(flow: Flow, calibration: ActivationPlan, tensors: Iterable[int]) -> ActivationPlan:
    spared, tensors = calibration.spared, set(tensors)
    exact = calibration.exact | tensors.intersection(spared)
    return replace(calibration, spared=dict.fromkeys(tensors, COSTLY) | dict(spared), exact=exact)


def _widened(flow: Flow, calibration: ActivationPlan, tensors: Iterable[int]) -> ActivationPlan:
    """Not every runtime can go from 8 bits to 16, so all that comes before is widened too."""
    tensors = set(tensors)
    wide = flow.upstream(tensors | flow.readers(tensors), lambda _: False)
    return replace(calibration, wide=calibration.wide | wide)
