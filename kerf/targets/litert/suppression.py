"""LiteRT has a builtin op that suppresses the boxes of one class, and none for all classes."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_image_ops

from kerf.core.errors import ExportError


class _Detections(NamedTuple):
    nmsed_boxes: Any
    nmsed_scores: Any
    nmsed_classes: Any
    valid_detections: Any


def builtin_suppression() -> AbstractContextManager[Any]:
    """While tracing, `tf.image.combined_non_max_suppression` takes its classes one at a time."""
    return mock.patch.object(gen_image_ops, "combined_non_max_suppression", _combined)


def _combined(
    boxes: Any,
    scores: Any,
    most_of_a_class: Any,
    most: Any,
    overlap: Any,
    threshold: Any,
    pad_per_class: bool,
    clip_boxes: bool,
) -> _Detections:
    classes, each, total = scores.shape[-1], *map(tf.get_static_value, (most_of_a_class, most))
    if classes is None or each is None or total is None:
        raise ExportError("its non-maximum suppression needs fixed numbers of classes and boxes")
    each, found = int(each), []
    total = min(int(total), each * classes) if pad_per_class else int(total)
    for number, own_scores in enumerate(tf.unstack(scores[0], axis=-1)):
        own_boxes = boxes[0, :, number % boxes.shape[2]]
        kept, count = tf.raw_ops.NonMaxSuppressionV4(
            boxes=own_boxes,
            scores=own_scores,
            max_output_size=each,
            iou_threshold=overlap,
            score_threshold=threshold,
            pad_to_max_output_size=True,
        )
        kept_scores = tf.where(tf.range(each) < count, tf.gather(own_scores, kept), tf.float32.min)
        found.append((tf.gather(own_boxes, kept), kept_scores, count))
    all_boxes, all_scores, counts = zip(*found, strict=True)
    best, order = tf.math.top_k(tf.concat(all_scores, 0), size := min(total, each * classes))
    chosen, count = tf.gather(tf.concat(all_boxes, 0), order), tf.minimum(sum(counts), size)
    chosen, valid = tf.clip_by_value(chosen, 0, 1) if clip_boxes else chosen, tf.range(size) < count

    def padded(values: Any) -> Any:
        rest = len(values.shape) - 1
        values = tf.where(tf.reshape(valid, [size, *[1] * rest]), values, 0.0)
        return tf.pad(values, [(0, total - size), *[(0, 0)] * rest])[None]

    numbers = tf.cast(order // each, tf.float32)
    return _Detections(padded(chosen), padded(best), padded(numbers), tf.reshape(count, [1]))
