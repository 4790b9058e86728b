"""Wins accuracy back by fine-tuning, and never leaves the model worse than it found it."""

from typing import Any

import numpy as np

from kerf.core.errors import KerfError
from kerf.data_sources.augment import Augmentation, shifted
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed
from kerf.recovery.step import Recipe
from kerf.recovery.trainer import assign, train, values_of
from kerf.utils.arrays import Array, generator

Figures = dict[str, Any]
_INDIFFERENT = 0.8
"""The share of its answers that the original must keep for a transform to be used unasked."""
_EPOCHS_BEFORE_CROPPING = 4
"""In a shorter run there is nothing to overfit yet, and cropped images only slow it down."""
_MEMORISED = 0.97
"""The accuracy on its training samples from which a model has little left to learn from them."""
_CURVE_POINTS = 100
_LABEL = "fine-tune"


def recover(
    job: Job, compressed: Compressed, earlier: Figures | None = None, time_share: float = 0.95
) -> Figures:
    """Fine-tune the compressed net in place, and return the figures for the report.

    `earlier` are those of the steps that the chain took before its last stage.
    """
    figures = _recovered(job, compressed, (earlier or {}).get("divergence_after", 0.0), time_share)
    if not earlier or not earlier["steps"] or not figures["steps"]:
        return figures if figures["steps"] else earlier or figures
    losses = np.concatenate([_each_step(part) for part in (earlier, figures)])
    return figures | {
        "steps": len(losses),
        "kept": earlier["kept"] or figures["kept"],
        "divergence_before": earlier["divergence_before"],
        "loss_curve": _curve(losses),
    }


def _each_step(figures: Figures) -> Array:
    curve = np.array(figures["loss_curve"])
    return curve[np.arange(figures["steps"]) * len(curve) // figures["steps"]]


def _curve(losses: Array) -> list[float]:
    return [float(part.mean()) for part in np.array_split(losses, min(_CURVE_POINTS, len(losses)))]


def _recovered(job: Job, compressed: Compressed, settled: float, time_share: float) -> Figures:
    """`settled` is the part of the divergence that training has already failed to remove."""
    net, settings, steps = compressed.net, job.settings, job.finetune_steps
    if not steps or not net.model.trainable_weights:
        return {"steps": 0}
    # Getting ready takes about as long as applying the plan did.
    late = job.clock.left() < 1.5 * job.console.seconds.get("apply", 0.0)
    if job.devices.share(late or job.clock.interrupted):
        job.clock.shorten(_LABEL)
        return {"steps": 0}
    samples = job.data.validation.draw(4 * len(job.score_samples), settings.seed, "recovery")
    divergence = Comparison(job, net, samples, compressed.hooks())
    state = [v for constraint in compressed.all_constraints() for v in constraint.state()]
    variables = [*net.model.weights, *state]
    start, before = values_of(variables), job.devices.share(divergence())
    if compressed.gradual is not None:
        compressed.gradual()
    augmentation = choose_augmentation(job)
    # A model that lost little needs small steps, or they cost more than they win back.
    rate_factor = compressed.rate_factor * float(
        np.clip(max(before - 0.9 * settled, 0) ** 0.5, 0.05, 1)
    )
    distill = job.devices.share(distill_weight(job, compressed))
    recipe = Recipe(_LABEL, steps, settings.learning_rate, distill, augmentation, rate_factor)
    losses = train(job, compressed, recipe, job.clock.deadline(time_share))
    after = divergence()
    kept = after < before or (np.isfinite(after) and _metric_improved(job, compressed, start))
    if not kept:
        job.console.say("Fine-tuning did no better on the validation samples, so it is undone.")
        assign(variables, start)
    return {
        "steps": len(losses),
        "kept": bool(kept),
        "distill_weight": distill,
        "crop": augmentation.crop,
        "flip": augmentation.flip,
        "divergence_before": before,
        "divergence_after": after,
        "loss_curve": _curve(np.array(losses)),
    }


def distill_weight(job: Job, compressed: Compressed) -> float:
    """Labels that the original still gets wrong teach more than it can, and hints hold the rest."""
    if job.settings.distill_weight is not None:
        return job.settings.distill_weight
    if compressed.hints and job.task.metric == "accuracy":
        right = job.evaluate(job.teacher, job.calibration_samples, "validate")
        return 0.15 if right < _MEMORISED else 0.5
    return 0.5


def _metric_improved(job: Job, compressed: Compressed, start: list[Any]) -> bool:
    """The labels may have taken the model away from the original, and to a better place."""
    if not job.task.labelled:
        return False
    earlier = compressed.net.copy()
    earlier.model.set_weights(start[: len(earlier.model.weights)])
    old, new = (
        job.evaluate(net, job.data.validation, "validate") for net in (earlier, compressed.net)
    )
    return new > old if job.task.higher_is_better else new < old


def can_augment(job: Job) -> bool:
    """Whether the model takes one image, and has no output that would have to move with it."""
    net = job.net
    first = any(getattr(x, "data_format", "") == "channels_first" for x in net.layers.values())
    images = len(net.inputs) == 1 and len(net.inputs[0].shape) == 3 and not first
    possible = images and all(len(port.shape) <= 1 for port in net.outputs)
    if job.settings.augment and not possible:
        raise KerfError(
            "--augment crops and flips, so it needs a model that takes one (height, width, "
            "channels) image and gives one answer for it. Leave the flag out."
        )
    return possible


def choose_augmentation(job: Job) -> Augmentation:
    wish, head = job.settings.augment, job.task.head
    if wish is not None:
        return Augmentation(wish, wish)
    epochs = job.finetune_steps * job.settings.batch_size / len(job.data.train)
    if not can_augment(job) or not head.picks_class:
        return Augmentation()
    rng = generator(job.settings.seed, "invariance")
    same = []
    for batch in job.score_samples.batches(job.profile.batch_size()):
        (images,) = batch.inputs
        views = (images, shifted(images, rng), images[:, :, ::-1])
        plain, *others = (
            head.decide(job.teacher.predict([view])[job.task.judged]) for view in views
        )
        same.append(np.equal(others, plain))
    crop, flip = np.concatenate(same, axis=1).mean(axis=1) >= _INDIFFERENT
    return Augmentation(bool(crop) and epochs >= _EPOCHS_BEFORE_CROPPING, bool(flip))
