"""The run's curves go to an event file. tf.summary would need TensorBoard to write it."""

import time
from itertools import accumulate
from pathlib import Path

import tensorflow as tf

from kerf.core.report import Report


def write_curves(folder: Path, report: Report) -> None:
    curves: dict[str, list[tuple[int, float]]] = {}
    for stage in report["stages"]:
        scores = [trial["divergence"] for trial in stage["trials"]]
        curves[f"{stage['learner']}/divergence"] = list(enumerate(scores, 1))
        curves[f"{stage['learner']}/best divergence"] = list(enumerate(accumulate(scores, min), 1))
    losses, steps = report["recovery"].get("loss_curve", []), report["recovery"]["steps"]
    curves["fine-tuning/loss"] = [(i * steps // len(losses), x) for i, x in enumerate(losses, 1)]
    now, v1 = time.time(), tf.compat.v1
    folder.mkdir()
    with tf.io.TFRecordWriter(str(folder / f"events.out.tfevents.{int(now)}.kerf")) as writer:
        writer.write(v1.Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for tag, points in curves.items():
            for step, value in points:
                summary = v1.Summary(value=[v1.Summary.Value(tag=tag, simple_value=value)])
                event = v1.Event(wall_time=now, step=step, summary=summary)
                writer.write(event.SerializeToString())
