"""Every written file must load again and answer as the model does."""

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from kerf.core.errors import ExportError, MismatchError
from kerf.core.quantized import Quantized
from kerf.evaluation.function import Decoded
from kerf.evaluation.task import Predict
from kerf.nets.decoding import joined
from kerf.nets.net import Decoder, Net
from kerf.targets.base import Target
from kerf.targets.exporter import ExportNotes
from kerf.utils.arrays import Array, one_by_one
from kerf.utils.text import gist

_ROUNDED_TOLERANCE = 0.5
"""Without a `Tolerance`, this is all that a file with integer activations is held to."""
_FAR_BEYOND = 5.0
"""Activations are chosen to be within the tolerance. A file that errs this much more is wrong."""
_DECODED_ALIKE = 0.5
"""This share of a decoder's values must be the model's. Ties may change the others."""


def write_checked(
    target: Target,
    net: Net,
    folder: Path,
    inputs: Sequence[Array],
    quantized: Quantized | None = None,
    for_costs: bool = False,
    float_path: Path | None = None,
) -> tuple[Predict, float, ExportNotes]:
    """Write, load again and compare. Return the loaded file, its largest error, and notes.

    A file that is only `for_costs`, such as the original's size, may lose any amount by rounding.
    If the file was made from a float one, that goes to `float_path`, and not into the notes.
    """
    path, exporter = folder / target.filename, target.exporter
    try:
        notes = exporter.write(net, path, quantized or Quantized())
        predict = exporter.load(net, path)
        outputs = predict(inputs)
        exporter.check_spare(net, path, inputs)
        if net.decoder:
            notes = exporter.add_decoder(net, path, quantized or Quantized(), notes)
            predict = Decoded(predict, exporter.load(joined(net), path))
            _check_decoder(net.decoder, predict, inputs)
        if float_path and notes.float_variant:
            float_path.write_bytes(notes.float_variant)
            notes = replace(notes, float_variant=None)
    except OSError:
        raise
    except Exception as error:  # Each runtime has errors of its own.
        if os.strerror(errno.ENOSPC) in str(error):  # No fault of the format's.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise ExportError(gist(error, 400)) from error
    tolerance = quantized.tolerance if quantized and notes.rounds_activations else None
    error_share = compare(net, outputs, inputs, notes.rounds_activations, judged=bool(tolerance))
    excess = tolerance.excess(predict, net.predict) if tolerance and not for_costs else 0.0
    if not excess <= _FAR_BEYOND:
        raise MismatchError(
            f"with integer activations it errs {excess:.0f} times as much as is allowed; a larger "
            "--activation_bits rounds them less"
        )
    return predict, error_share, notes


def _check_decoder(decoder: Decoder, file: Decoded, inputs: Sequence[Array]) -> None:
    """Equal scores may come in either order, and decide which of two boxes is suppressed."""
    answers = [(file.whole(each), decoder.predict(each, file(each))) for each in one_by_one(inputs)]
    for place, port in enumerate(decoder.net.outputs):
        got, wanted = (np.hstack([np.sort(x[i][place], None) for x in answers]) for i in (0, 1))
        alike = np.isclose(got, wanted, 1e-2, 1e-3)[wanted != 0]  # The zeros are mostly padding.
        if alike.sum() < _DECODED_ALIKE * alike.size:
            raise ExportError(f"it decodes {port.name!r} otherwise than the model does")


def compare(
    net: Net,
    outputs: Sequence[Array],
    inputs: Sequence[Array],
    rounds_activations: bool,
    judged: bool = False,
) -> float:
    """Return the largest error of a file's outputs, or raise `MismatchError` if it is too large.

    `judged` says that the caller has a better measure for rounded activations.
    """
    # A GPU multiplies float32 with fewer bits than the files' runtimes do.
    coarse = bool(tf.config.list_logical_devices("GPU"))
    coarse |= any("16" in layer.compute_dtype for layer in net.layers.values())
    worst = 0.0
    for port, got, wanted in zip(net.outputs, outputs, net.predict(inputs), strict=True):
        if got.shape != wanted.shape:
            raise ExportError(f"its output {port.name!r} has shape {got.shape}, not {wanted.shape}")
        if port.is_text:  # The other outputs show whether the file works.
            continue
        got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
        error_share = float(np.abs(got - wanted).max() / (np.abs(wanted).max() + 1e-12))
        if rounds_activations:
            near = np.linalg.norm(got - wanted) <= _ROUNDED_TOLERANCE * np.linalg.norm(wanted)
            if not (near or judged):
                raise MismatchError(
                    f"with integer activations its output {port.name!r} is far from the model's; "
                    "a larger --activation_bits rounds them less"
                )
        elif not error_share <= (5e-2 if coarse else 2e-3):
            raise MismatchError(
                f"its output {port.name!r} differs from the model's by {error_share:.1%}"
            )
        worst = max(worst, error_share)
    return worst
