"""`kerf compare ORIGINAL FILE` tells what a file has lost, and in which layers."""

from collections import Counter
from pathlib import Path

import numpy as np

from kerf.config import targets
from kerf.config.checks import UserObjects
from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.evaluation.function import Decoded
from kerf.evaluation.head import Form
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.decoding import joined
from kerf.reports.damage import NOTE, best_rule, damage_rows
from kerf.run.report import describe_job
from kerf.stages.builtin_training import train_if_builtin
from kerf.stages.inputs import load_inputs, without_padding
from kerf.targets.registry import DEFAULT
from kerf.utils.console import Console
from kerf.utils.text import gist, printable, table

_MOST_CLASSES = 5


def comparison(settings: Settings, file: str, console: Console) -> str:
    target, path = targets.configured(settings, DEFAULT), Path(file).expanduser()
    path = path / target.filename if path.is_dir() else path
    if not path.is_file():
        raise KerfError(f"compare takes a .tflite file or its run folder, and there is no {path}.")
    settings, job, execution = load_inputs(UserObjects(), settings, console)
    job = without_padding(job)
    train_if_builtin(settings, job, execution)
    try:
        predict = target.exporter.load_any(joined(job.net), path)
        layers = target.exporter.damage(job, path, job.affordable(2, 16, 256))
    except (RuntimeError, ValueError) as error:
        raise KerfError(f"LiteRT can't run {path} on this data: {gist(error)}.") from error
    parts = [printable(describe_job(job)), table(damage_rows(layers), left=1), NOTE]
    if job.task.own_metrics or not job.net.decoder:
        both = (job.net.predict, Decoded(predict, predict))
        before, after = (job.evaluate(each, job.data.test, console, "test") for each in both)
        parts.append(
            f"On {len(job.data.test):,} test samples the {printable(job.task.metrics[0].title)} "
            f"is {job.task.metric.text(before)} for the original, and "
            f"{job.task.metric.text(after)} for the file."
        )
    if not job.net.decoder and (lost := _lost_by_class(job, predict)):
        parts.append(
            table([["The classes that lost most", "right before", "after"], *lost], left=1)
        )
    return "\n\n".join([*parts, printable(best_rule(layers))])


def _lost_by_class(job: Job, predict: Predict) -> list[list[str]]:
    """Without labels, the original's answers are the right ones."""
    index, head, right = job.task.judged, job.task.head, (Counter[int](), Counter[int]())
    if not head.picks_class and not (head.labels and head.labels.are_classes):
        return []
    for batch in job.batches(job.data.test):
        answers = [head.decide(each(batch.inputs)[index]) for each in (job.net.predict, predict)]
        labels = job.task.by_output(batch.labels).get(index)
        known = labels is not None and head.form is not Form.FREE
        truth = np.reshape(head.classes(labels), answers[0].shape) if known else answers[0]
        for counts, answer in zip(right, answers, strict=True):
            counts.update(truth[answer == truth].astype(int).tolist())
    names = job.net.outputs[index].classes if head.picks_class else ()
    return [
        [names[number] if names else str(number), *(f"{counts[number]:,}" for counts in right)]
        for number, _ in (right[0] - right[1]).most_common(_MOST_CLASSES)
    ]
