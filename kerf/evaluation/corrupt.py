"""An extreme label, or the answer to an extreme sample, stays in the data but sets no scale."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kerf.core.column import rows_per_chunk
from kerf.core.data import Data, Samples
from kerf.core.errors import KerfError
from kerf.evaluation.head import Form, Head, Kind
from kerf.utils.arrays import Array

_WILD = 10.0
"""A row this many times as far out as the usual far ones has the squared error of a hundred."""
_MOST_NAMED = 5


def wild_rows(values: Array, usual_share: float) -> Array:
    """Tell which rows lie far beyond the nearest `usual_share` of them."""
    rows = values.reshape(len(values), -1).astype(float)
    return _far_out(np.abs(rows - np.median(rows, axis=0)).max(axis=1), usual_share)


def _far_out(distances: Array, usual_share: float) -> Array:
    usual = np.quantile(distances, usual_share, method="lower")
    return (distances > _WILD * usual) & (usual > 0)


def usual_outputs(output: Array) -> Array:
    """Return the rows that aren't the model's answer to a corrupt sample."""
    finite = np.isfinite(output).reshape(len(output), -1).all(axis=1)
    if finite.mean() < 0.75:
        raise KerfError(
            "The model's outputs on this data hold NaN or infinity. Check its weights, "
            "--input_scale and --input_offset."
        )
    output = np.asarray(output if finite.all() else output[finite], np.float32)
    if output.min() >= 0 and output.max() <= 1:  # Probabilities can't be far out.
        return output
    rows = output.reshape(len(output), -1)
    if output.size > 1_000_000:  # Sorting all of it would be slow, so each row's ends stand for it.
        rows = np.stack([rows.min(axis=1), rows.max(axis=1)], axis=1)
    wild = wild_rows(rows, 0.9)
    return output[~wild] if wild.any() else output


def wild_label_notes(heads: Sequence[Head], data: Data) -> list[str]:
    """Return warnings that name the rows whose labels may be codes for missing ones."""
    splits, notes = {"training": data.train, "validation": data.validation}, []
    for head in filter(_has_values, heads):
        marks = _wild_labels(head, list(splits.values()))
        for (name, split), wild in zip(splits.items(), marks, strict=True):
            if 0 < len(rows := np.sort(split.rows[wild])) < len(split):
                more = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
                notes.append(
                    f"Row {', '.join(map(str, rows[:_MOST_NAMED]))}{more} of the "
                    f"{'training' if split.from_training else name} data (counting samples from "
                    "0) has a label far beyond the others. It is used as it is, so check that it "
                    "is no code for a missing one."
                )
    return notes


def without_wild_labels(heads: Sequence[Head], data: Data) -> Data:
    """Return the rows that a run folder's digest of the data is defined on."""
    if data.train.lengths is not None and all(len(head.shape) > 1 for head in heads):
        return data  # Labels for each token have as many lengths as the texts, and no one centre.
    for head in filter(_has_values, heads):
        splits = [data.train, data.validation]
        train, validation = (
            split if wild.all() else split.select(~wild)
            for split, wild in zip(splits, _wild_labels(head, splits), strict=True)
        )
        data = replace(data, train=train, validation=validation)
    return data


def _has_values(head: Head) -> bool:
    return head.kind is Kind.VALUES and head.form is Form.DENSE


def _wild_labels(head: Head, splits: Sequence[Samples]) -> list[Array]:
    """Tell, for each sample of these splits, whether its label lies far beyond the others."""
    centre, distances = None, []
    for split in splits:
        column = split.labels[head.name]
        size = max(rows_per_chunk(column.shape), 16)
        for start in range(0, len(split), size):
            values = column.read(split.rows[start : start + size]).astype(float)
            values = values.reshape(len(values), -1)
            centre = np.median(values, axis=0) if centre is None else centre
            counted = values != (head.labels and head.labels.ignored)
            distances.append((np.abs(values - centre) * counted).max(axis=1))
    wild = _far_out(np.concatenate(distances), 0.98)
    return np.split(wild, np.cumsum([len(split) for split in splits])[:-1])
