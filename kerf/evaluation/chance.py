"""An original that does no better than guessing gets a warning, before time is spent on it."""

import numpy as np

from kerf.evaluation.corrupt import wild_rows
from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.job import Job
from kerf.utils.arrays import Array
from kerf.utils.console import Console

_LEAST_SKILL = 0.1
"""This is far below any useful model, so that a merely weak one raises no alarm."""
_MOST_ANSWERS = 1_000_000


def warn_near_chance(job: Job, console: Console) -> None:
    head = job.task.head
    if head.form is Form.FREE or (head.labels is None and head.kind is Kind.VALUES):
        return
    answers, truth = _answers(job)
    if head.labels is None and len(np.unique(_decided(head, answers))) == 1:
        fault = "gives one answer for every sample, which any model can agree with"
    elif head.labels is not None and len(truth) and _skill(head, answers, truth) < _LEAST_SKILL:
        fault = "scores near chance on this data"
    else:
        return
    if job.net.origin and job.net.origin.preprocessor:
        console.warn(
            f"The original model {fault}. KerasHub's from_preset leaves many heads random: give "
            "the preset's name as --model, and Kerf loads its head too. Check --class_names also."
        )
        return
    has_numbers = not all(port.is_text for port in job.net.inputs)
    advice = (
        f"Check {'--input_scale, --input_offset' if has_numbers else 'the text'} and --class_names"
    )
    console.warn(
        f"The original model {fault}, so the preprocessing is probably off. {advice} against how "
        "it was trained."
    )


def _answers(job: Job) -> tuple[Array, Array]:
    """Return the answers that count and their labels. Of many classes, only the chosen is kept."""
    head, ours, truths = job.task.head, [], []
    output_metrics = job.task.output_metrics[:1]
    for (batch,) in job.answers(job.net.predict, job.score_samples, output_metrics):
        answers = head.decide(batch.output) if head.picks_class else batch.output
        counted = batch.each(answers) > 0
        ours.append(answers[counted])
        if head.labels is not None:
            truth = head.classes(batch.labels) if head.labels.are_classes else batch.labels
            truths.append(np.asarray(truth)[counted])
        if sum(map(len, ours)) > _MOST_ANSWERS:
            break
    return np.concatenate(ours), np.concatenate(truths or [np.zeros(0)])


def _decided(head: Head, answers: Array) -> Array:
    return answers if head.picks_class else head.decide(answers).astype(int)


def _skill(head: Head, answers: Array, truth: Array) -> float:
    """Return Cohen's kappa for classes, or R^2 for values. 1 is perfect, and 0 is a guess."""
    assert head.labels is not None
    if not head.labels.are_classes:
        errors = np.asarray(head.probabilities(answers), float) - truth
        usual = np.isfinite(errors) & ~wild_rows(np.nan_to_num(errors), 0.98)
        return _gain(np.square(errors[usual]).mean(), truth.var())
    ours, size = _decided(head, answers), max(head.width, 2)
    by_luck = np.bincount(ours, None, size) @ np.bincount(truth, None, size) / len(truth) ** 2
    kappa = _gain((ours != truth).mean(), 1 - float(by_luck))
    # A useful model of a rare class may never cross the threshold, but it ranks that class higher.
    if head.labels.rare and not head.picks_class and 0 < truth.mean() < 1:
        ranks = np.searchsorted(np.sort(answers[truth == 0]), answers[truth == 1])
        return max(kappa, 2 * float(ranks.mean()) / np.count_nonzero(truth == 0) - 1)
    return kappa


def _gain(missed: float, guessed: float) -> float:
    return float(1 - missed / guessed) if guessed > 0 else 1.0
