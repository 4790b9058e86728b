"""Fine-tuning wins accuracy back, and never leaves the model worse than it found it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.errors import KerfError
from kerf.core.execution import Execution
from kerf.core.report import RecoveryReport
from kerf.data_sources.augment import Augmentation, shifted
from kerf.evaluation.divergence import Comparison
from kerf.evaluation.job import Job
from kerf.nets.net import Net
from kerf.recovery.compressed import Compressed
from kerf.recovery.progress import assign, values_of
from kerf.recovery.step import LABELS_LEAD, Recipe
from kerf.recovery.trainer import train
from kerf.utils.arrays import Array, generator

_HEAVY = 50_000_000
"""Training takes about ten times the weights' memory, which is gigabytes from this many on."""
_PRETRAINED_FLOPS = 5e13
"""These take two cores ten minutes. A pretrained model that needs more is left as refitted."""
_UNHARMED = 0.01
"""Below this divergence, the refit has left fine-tuning next to nothing to win back."""
_INVARIANT = 0.8
"""A transform is used unasked if the teacher keeps this share of its answers under it."""
_EPOCHS_TO_OVERFIT = 4
"""In a shorter run there is nothing to overfit yet, so crops and a teacher only slow it down."""
_NEAR_TEACHER = 0.1
"""Below this divergence, a teacher mostly holds a model back from what its labels can teach."""
_LABELS_ALONE_RATE = 0.8
"""Nothing then pulls the model back, so its steps are smaller by this factor."""
_MEMORISED = 0.97
"""From this accuracy on its training samples, a model has little left to learn from them."""
_CURVE_POINTS = 100
_LABEL = "fine-tune"


@dataclass(frozen=True)
class RecoveryOptions:
    finetune_steps: int | None
    batch_size: int
    learning_rate: float | None
    distill_weight: float | None
    augment: bool | None

    def steps(self, job: Job) -> int:
        asked = self.finetune_steps
        if asked is None and job.net.from_hub and not tf.config.list_logical_devices("GPU"):
            step = 4 * self.batch_size * job.profile.flops
            asked = 0 if 1400 * step > _PRETRAINED_FLOPS else None
        return min(1400, self.steps_for(job, epochs=20)) if asked is None else asked

    def steps_for(self, job: Job, epochs: int) -> int:
        return max(epochs * len(job.data.train) // self.batch_size, 100)


def joined(earlier: RecoveryReport | None, figures: RecoveryReport) -> RecoveryReport:
    """Return the figures of a chain's two fine-tunings as those of one."""
    if not earlier or not earlier["steps"] or not figures["steps"]:
        return figures if figures["steps"] else earlier or figures
    curves = [(np.array(part["loss_curve"]), part["steps"]) for part in (earlier, figures)]
    losses = np.concatenate([curve[np.arange(n) * len(curve) // n] for curve, n in curves])
    return figures | {
        "steps": len(losses),
        "kept": earlier["kept"] or figures["kept"],
        "divergence_before": earlier["divergence_before"],
        "loss_curve": _curve(losses),
    }


def _curve(losses: Array) -> list[float]:
    parts = np.array_split(losses, min(_CURVE_POINTS, len(losses)))
    return [float(np.nanmean(part)) if np.isfinite(part).any() else np.nan for part in parts]


def recover(
    job: Job,
    compressed: Compressed,
    steps: int,
    options: RecoveryOptions,
    execution: Execution,
    settled: float = 0.0,
    time_share: float = 0.95,
) -> RecoveryReport:
    """Fine-tune the compressed net in place, and return the figures for the report.

    `settled` is the part of the divergence that earlier training has already failed to remove.
    """
    net, console, seed = compressed.net, execution.console, job.options.seed
    if not steps or not net.model.trainable_weights:
        return {"steps": 0}
    # Getting ready takes about as long as applying the plan did.
    if execution.must_stop(1.5 * console.seconds.get("apply", 0.0)):
        execution.clock.shorten(_LABEL)
        return {"steps": 0}
    samples = job.data.validation.draw(4 * len(job.score_samples), seed, "recovery")
    divergence = Comparison(job, net, samples, compressed.hooks())
    before, heavy = divergence(), net.model.count_params() > _HEAVY
    if heavy and before < _UNHARMED and options.finetune_steps is None:
        console.say("This large model lost too little to fine-tune. --finetune_steps insists.")
        return {"steps": 0}
    state = [v for constraint in compressed.all_constraints() for v in constraint.state()]
    start = values_of(variables := [*net.model.weights, *state])
    if compressed.gradual is not None:
        compressed.gradual()
    epochs = steps * options.batch_size / len(job.data.train)
    augmentation = choose_augmentation(job, options.augment, epochs)
    # A model that lost little needs small steps, or they cost more than they win back.
    factor = compressed.rate_factor * float(np.clip(max(before - 0.9 * settled, 0) ** 0.5, 0.05, 1))
    if (distill := options.distill_weight) is None:
        distill = distill_weight(job, compressed, epochs, before)
        factor *= 1 if distill else _LABELS_ALONE_RATE
    size, rate = options.batch_size, options.learning_rate
    recipe = Recipe(_LABEL, steps, size, rate, distill, augmentation, factor)
    losses = train(job, compressed, recipe, execution, execution.clock.deadline(time_share))
    after = divergence()
    # A weight can be NaN where no validation sample reaches, such as in a rare token's embedding.
    finite = np.isfinite(after) and not any(
        "float" in old.dtype.name and (np.isfinite(old) > np.isfinite(new.numpy())).any()
        for old, new in zip(start, variables, strict=True)
    )
    kept = finite and (after < before or _metric_improved(job, compressed, start))
    if not kept:
        console.say("Fine-tuning did no better on the validation samples, so it is undone.")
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


def distill_weight(job: Job, compressed: Compressed, epochs: float, divergence: float) -> float:
    """Return the teacher's share of the loss. Labels that it gets wrong teach more than it."""
    if job.task.by_accuracy and (compressed.hints or epochs < _EPOCHS_TO_OVERFIT):
        right = job.evaluate(job.teacher.predict, job.calibration_samples)
        if right < _MEMORISED:
            return LABELS_LEAD if compressed.hints or divergence > _NEAR_TEACHER else 0.0
    return 0.5


def _metric_improved(job: Job, compressed: Compressed, start: list[Any]) -> bool:
    """Tell whether the labels took the model away from its teacher to better metrics."""
    if not job.task.labelled:
        return False
    earlier = compressed.net.copy()
    earlier.model.set_weights(start[: len(earlier.model.weights)])
    held = [output_metric for output_metric in job.task.output_metrics if output_metric.held]
    old, new = (
        job.measure(net.predict, job.data.validation, output_metrics=held, parts=1)[:, 0]
        for net in (earlier, compressed.net)
    )
    drops = np.array(
        [
            output_metric.metric.drop(a, b)
            for output_metric, a, b in zip(held, old, new, strict=True)
        ]
    )
    return bool((drops <= 0).all() and drops.any())


def can_augment(net: Net, asked: bool | None = None) -> bool:
    """Tell whether the model takes one image, and has no output that must move with it."""
    possible = net.takes_an_image and all(len(port.shape) <= 1 for port in net.outputs)
    if asked and not possible:
        raise KerfError(
            "--augment crops and flips, so it needs a model that takes one (height, width, "
            "channels) image and gives one answer for it. Leave the flag out."
        )
    return possible


def choose_augmentation(job: Job, asked: bool | None, epochs: float) -> Augmentation:
    if asked is not None:
        return Augmentation(asked, asked)
    if not can_augment(job.net) or not (head := job.task.head).picks_class:
        return Augmentation()
    rng = generator(job.options.seed, "invariance")
    same = []
    for batch in job.batches(job.score_samples):
        (images,) = batch.inputs
        views = (images, shifted(images, rng), images[:, :, ::-1])
        plain, *others = (
            head.decide(job.teacher.predict([view])[job.task.judged]) for view in views
        )
        same.append(np.equal(others, plain))
    crop, flip = np.concatenate(same, axis=1).mean(axis=1) >= _INVARIANT
    return Augmentation(bool(crop) and epochs >= _EPOCHS_TO_OVERFIT, bool(flip))
