"""A run stops if the model shows that it was trained on another scale than the data has.

The metric may not show it, since a ReLU net gives the same classes for inputs 255 times as large.
But every range and every refit would then be for values that the model never gets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from kerf.core.data import Samples
from kerf.core.errors import KerfError
from kerf.data_sources.binding import scaled
from kerf.data_sources.scalings import Scaling, usual_scalings
from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.job import Job
from kerf.evaluation.stored_statistics import distance_from_stored
from kerf.utils.arrays import Array

_SATURATED = 15.0
"""Beyond this margin of logits, a probability is 1 in float32. No answer's loss counts more."""
_MOSTLY = 0.9
"""A net is saturated if this share of its answers is."""
_FAR_SMALLER = 0.02
"""A net that is merely too sure no longer is, once its inputs are this much smaller."""
_SURE = 2.0
"""This margin gives a probability of 0.88."""
_SKILLED, _GUESSING = 0.75, 0.9
"""These are shares of the loss of a guess."""
_FAR, _NEAR = 1.2, 0.5
"""These are distances from a layer's stored statistics. Inputs 3.3 times too large are far."""
_PROOF = 3.0
"""Fewer mistakes by this many standard deviations are no accident."""
_FIRST_LOOK = 32
"""Most scalings are ruled out on this many samples."""
_MOST_VALUES = 2_000_000
_MOST_LISTED = 32


@dataclass(frozen=True)
class ScaledAnswers:
    """This is how the model answers under one scaling. Without labels, the first two are NaN."""

    loss: float
    """It is a share of the loss of a guess."""
    mistakes: float
    """This counts samples, and ignores how sure the answers are: for values, it is n (1 - r^2)."""
    saturated: float = 0.0
    """This is a share of the answers."""
    margin: float = 0.0
    """It is the median."""
    variety: float = 0.0
    """This is the entropy of the chosen classes."""

    def is_righter(self, other: "ScaledAnswers", deviations: float) -> bool:
        spread = math.sqrt(self.mistakes + other.mistakes)
        return other.mistakes - self.mistakes > deviations * spread


def check_scaling(job: Job) -> None:
    floats = [port for port in job.net.inputs if "float" in port.dtype]
    if not floats:
        return
    train, head = job.data.train, job.task.head
    name = max(floats, key=lambda port: math.prod(train.inputs[port.name].shape)).name
    column = train.inputs[name]
    rows = train.draw(max(_MOST_VALUES // math.prod(column.shape), 16), 0, "scaling").rows
    candidates = usual_scalings(column.read(np.sort(rows)), by_channel=len(floats) > 1)
    samples = train.draw(job.affordable(0.2, 16, 256), 0, "scaling")
    has_labels = head.form in (Form.CLASSES, Form.DENSE)
    if not has_labels and (distance := distance_from_stored(job.net, _few(samples))):
        found = _by_statistics(job, samples, candidates, distance)
    elif has_labels or head.kind is not Kind.VALUES:
        found = _by_answers(job, samples, candidates)
    else:
        return
    if found:
        raise KerfError(_message(name, *found))


def _message(name: str, scalings: Sequence[Scaling], evidence: str) -> str:
    first, *others = scalings
    fix = "Scale the data as training did."
    if len(first.offset) <= _MOST_LISTED:
        fix = f"Give {first.flags}, if that is what training used."
        fix += "".join(
            f" For {each.name}, which fit too, give {each.flags}." for each in others[:2]
        )
    return (
        f"The model was trained on another scale than {name!r} has in the data: with "
        f"{first.name}, {evidence}. {fix} If the model does get the values as they are, give "
        "--input_scale 1."
    )


def _few(samples: Samples) -> list[Array]:
    return samples.take(slice(_FIRST_LOOK)).inputs


def _under(scaling: Scaling, job: Job, samples: Samples) -> Samples:
    inputs = scaled([*samples.inputs.values()], job.net.inputs, scaling.scale, scaling.offset)
    return replace(samples, inputs=inputs)


def _by_statistics(
    job: Job, samples: Samples, candidates: Sequence[Scaling], distance: float
) -> tuple[list[Scaling], str] | None:
    if distance < _FAR or not candidates:
        return None
    distances = [
        distance_from_stored(job.net, _few(_under(each, job, samples))) or math.inf
        for each in candidates
    ]
    near = [(x, each) for x, each in zip(distances, candidates, strict=True) if x < _NEAR]
    if not near:
        return None
    # The data's own statistics fit whatever a convention near them does, so they come second.
    best = min(near, key=lambda pair: (pair[1].is_fitted, pair[0]))[1]
    return [best], "the statistics of its first normalising layer fit"


def _by_answers(
    job: Job, samples: Samples, candidates: Sequence[Scaling]
) -> tuple[list[Scaling], str] | None:
    first = samples.select(slice(_FIRST_LOOK))
    given, given_at_first = _trial(job, samples), _trial(job, first)
    if not (given.mistakes > _PROOF**2 or given.loss > _GUESSING or given.saturated > _MOSTLY):
        return None  # No scaling could be shown to be better.
    trials = {}
    for scaling in candidates:
        trial = _trial(job, _under(scaling, job, first))
        if trial.loss > given_at_first.loss and given.saturated <= _MOSTLY:
            continue
        trial = _trial(job, _under(scaling, job, samples))
        if _shows_mistake(scaling, trial, given):
            trials[scaling] = trial
    best = [x for x in trials if not any(y.is_righter(trials[x], 1) for y in trials.values())]
    if not best:
        return None
    best = [each for each in best if each.is_fitted == best[0].is_fitted]
    if (loss := trials[best[0]].loss) < given.loss / 2:
        return best, f"its loss falls by {min(1 - loss / given.loss, 0.99):.0%}"
    return best, "its probabilities are no longer all 0 or 1"


def _shows_mistake(scaling: Scaling, trial: ScaledAnswers, given: ScaledAnswers) -> bool:
    """A scaling also acts as a temperature, so a lower loss alone proves nothing.

    Larger inputs lower it for a net that is unsure, and smaller ones for one that is too sure.
    """
    if trial.loss > _SKILLED or given.is_righter(trial, 1):
        return False
    is_halved = trial.loss < given.loss / 2
    if is_halved and trial.mistakes < given.mistakes / 2 and trial.is_righter(given, _PROOF):
        return True
    if scaling.is_fitted:
        return False
    if given.saturated <= _MOSTLY:
        return is_halved and given.loss > _GUESSING and given.margin < _SURE
    if trial.saturated > _MOSTLY:
        return False
    # On samples that it has learned, or that have no labels, saturation is the only sign.
    is_sure = trial.margin > _SURE and trial.variety > 0.8 * given.variety > 0
    return is_halved or (is_sure and max(scaling.scale) < _FAR_SMALLER)


def _trial(job: Job, samples: Samples) -> ScaledAnswers:
    head, ours, truths = job.task.head, [], []
    has_labels = head.form in (Form.CLASSES, Form.DENSE)
    for (batch,) in job.answers(job.net.predict, samples, job.task.output_metrics[:1]):
        counted = batch.each(batch.output[..., 0] if head.picks_class else batch.output) > 0
        step = -(-batch.output.size * len(samples) // (len(batch.output) * _MOST_VALUES))
        ours.append(np.nan_to_num(np.asarray(head.scores(batch.output)))[counted][::step])
        if has_labels:
            truths.append(np.asarray(head.dense(batch.labels), float)[counted][::step])
    scores, truth = np.concatenate(ours).astype(float), np.concatenate(truths) if truths else None
    if not len(scores):
        return ScaledAnswers(math.nan, math.nan)
    if head.kind is Kind.VALUES and truth is not None:
        return _of_values(head, scores, truth, len(samples))
    return _of_classes(head, scores, truth, len(samples))


def _of_values(head: Head, scores: Array, truth: Array, count: int) -> ScaledAnswers:
    values = scores * head.spread**0.5
    if not truth.var():
        return ScaledAnswers(math.inf, count)
    related = max(np.corrcoef(values, truth)[0, 1], 0) if values.var() else 0
    return ScaledAnswers(
        float(np.square(values - truth).mean() / truth.var()), count * (1 - related**2)
    )


def _of_classes(head: Head, scores: Array, truth: Array | None, count: int) -> ScaledAnswers:
    if not head.picks_class:
        scores = np.column_stack([np.zeros_like(scores), scores])
        truth = None if truth is None else np.column_stack([1 - truth, truth])
    margins, chosen = np.ptp(np.sort(scores)[:, -2:], axis=1), scores.argmax(axis=1)
    loss = mistakes = math.nan
    if truth is not None:
        losses = (truth * np.minimum(-scipy.special.log_softmax(scores, 1), _SATURATED)).sum(1)
        guess = scipy.special.entr(truth.mean(axis=0)).sum()
        loss = float(losses.mean() / guess) if guess > 0 else math.inf
        mistakes = count * float((chosen != truth.argmax(axis=1)).mean())
    saturated = (margins > _SATURATED).mean()
    variety = scipy.special.entr(np.bincount(chosen) / len(chosen)).sum()
    return ScaledAnswers(
        loss, mistakes, float(saturated), float(np.median(margins)), float(variety)
    )
