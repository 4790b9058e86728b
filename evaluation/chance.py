"""An original that does no better than guessing gets a warning, before time is spent on it."""

import numpy as np

from kerf.evaluation.subject import Subject
from kerf.evaluation.task import Kind
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_LEAST_SKILL = 0.1
"""This is far below any useful model, so that a merely weak one raises no alarm."""


def warn_near_chance(subject: Subject, console: Console) -> None:
    answers, labels = _answers(subject)
    decides = subject.task.head.kind is not Kind.VALUES
    if labels is not None and _skill(answers, labels, decides) < _LEAST_SKILL:
        fault = "scores near chance on this data"
    elif labels is None and decides and len(np.unique(answers)) == 1:
        fault = "gives one answer for every sample, which any model can agree with"
    else:
        return
    inputs = subject.score_samples.take(slice(32)).inputs[0]
    console.warn(
        f"The original model {fault}, so the preprocessing is probably "
        f"off. Its input runs from {inputs.min():g} to {inputs.max():g}. Check --input_scale, "
        "--input_offset and --class_names against how it was trained."
    )


def _answers(subject: Subject) -> tuple[Array, Array | None]:
    """Return the original's classes or values, and their labels, for up to a million answers."""
    head, answers, labels = subject.task.head, [], []
    for batch in subject.batches(subject.score_samples):
        output = subject.net.predict(batch.inputs)[subject.task.judged].astype(np.float32)
        answers.append(output if head.kind is Kind.VALUES else head.decide(output))
        labels += batch.labels[:1]
        if sum(part.size for part in answers) > 1_000_000:
            break
    return np.concatenate(answers), np.concatenate(labels) if labels else None


def _skill(ours: Array, truth: Array, decides: bool) -> float:
    """Return Cohen's kappa for classes, or R^2 for values. 1 is perfect, and 0 is a guess."""
    if decides:
        truth = np.rint(truth)
        shares = [(ours == c).mean() * (truth == c).mean() for c in np.unique(truth)]
        missed, guessed = (ours != truth).mean(), 1 - sum(shares)
    else:
        missed, guessed = np.square(ours - truth).mean(), truth.var(axis=0).mean()
    return float(1 - missed / guessed) if guessed > 0 else 1.0
