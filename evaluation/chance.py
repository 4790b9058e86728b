"""Warns when the original model does no better than guessing, before any time is spent on it."""

import numpy as np

from kerf.evaluation.subject import Subject
from kerf.evaluation.task import Kind
from kerf.utils.console import Console

_LEAST_SKILL = 0.1


def warn_near_chance(subject: Subject, console: Console) -> None:
    if subject.task.labelled and skill(subject) < _LEAST_SKILL:
        fault = "scores near chance on this data"
    elif not subject.task.labelled and _never_varies(subject):
        fault = "gives one answer for every sample, which any model can agree with"
    else:
        return
    inputs = subject.score_samples.take(slice(32)).inputs[0]
    console.warn(
        f"The original model {fault}, so the preprocessing is probably "
        f"off. Its input runs from {inputs.min():g} to {inputs.max():g}. Check --input_scale, "
        "--input_offset and --class_names against how it was trained."
    )


def _never_varies(subject: Subject) -> bool:
    if subject.task.head.kind is Kind.VALUES:
        return False
    batches = subject.score_samples.batches(subject.profile.batch_size())
    outputs = (subject.net.predict(batch.inputs)[subject.task.judged] for batch in batches)
    return len({answer for x in outputs for answer in np.unique(subject.task.head.decide(x))}) == 1


def skill(subject: Subject) -> float:
    """1 is perfect and 0 a guess: Cohen's kappa for classes, and R^2 for values."""
    head = subject.task.head
    batches = subject.score_samples.batches(subject.profile.batch_size())
    outputs, labels = [], []
    for batch in batches:
        output = subject.net.predict(batch.inputs)[subject.task.judged].astype(np.float32)
        outputs.append(output if head.kind is Kind.VALUES else head.decide(output))
        labels.append(batch.labels[0])
        if sum(part.size for part in labels) > 1_000_000:
            break
    ours, truth = np.concatenate(outputs), np.concatenate(labels)
    if head.kind is Kind.VALUES:
        missed, guessed = np.square(ours - truth).mean(), truth.var(axis=0).mean()
    else:
        truth = np.rint(truth)
        shares = [(ours == c).mean() * (truth == c).mean() for c in np.unique(truth)]
        missed, guessed = (ours != truth).mean(), 1 - sum(shares)
    return float(1 - missed / guessed) if guessed > 0 else 1.0
