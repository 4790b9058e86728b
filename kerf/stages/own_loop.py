"""A prepared model leaves Kerf compiled and with a record of its run, and comes back trained."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from kerf.config.checks import UserObjects
from kerf.config.paths import NAMING_FILES
from kerf.config.settings import DEFAULTS, OPTIONS, Settings
from kerf.core.errors import KerfError
from kerf.evaluation.job import Job
from kerf.evaluation.losses import Loss, stock_title
from kerf.nets.hub.presets import is_preset
from kerf.recovery.constraint import untracked
from kerf.recovery.optimizer import Optimizer
from kerf.recovery.prepared import PreparedModel

_UNSAVED = {*NAMING_FILES, "allow_code", "output_dir", "overwrite", "resume"} - {"learner"}
"""A saved model names none of the user's files, and can't make Kerf run code or write anywhere."""


def handed_over(
    prepared: PreparedModel, optimizer: Optimizer, job: Job, settings: Settings, given: UserObjects
) -> PreparedModel:
    """Return the model for the user, compiled with the task's loss and with Kerf's optimizer."""
    untracked(prepared, original=job.given or job.net.model)
    changed = {name: x for name, x in vars(settings).items() if x != DEFAULTS[name]}
    if not job.given:  # A built-in net's name would stand for an untrained one.
        del changed["model"]
    prepared.parts.about["settings"] = {k: x for k, x in changed.items() if k not in _UNSAVED}
    prepared.parts.keywords = {**changed, **given.task, "dataset": None, "strategy": None}
    prepared.parts.keywords |= {"custom_objects": given.objects} if given.objects else {}
    prepared = prepared.copy(job.net)
    task, net = job.task, job.net.with_model(prepared.model)
    example = [port.zeros().repeat(2, axis=0) for port in net.inputs]
    outputs = net.nested_outputs(example)

    def by_output(each: Any, otherwise: Any) -> Any:
        found = (task.losses.get(index) for index in range(len(task.heads)))
        return keras.tree.pack_sequence_as(outputs, [each(x) if x else otherwise for x in found])

    shares = any(loss.share for loss in task.losses.values()) and len(task.heads) > 1
    prepared.compile(
        Optimizer.from_config(optimizer.get_config()),
        by_output(_keras_loss, None) if task.labelled else None,
        loss_weights=by_output(lambda loss: loss.share, 0.0) if shares else None,
        metrics=["accuracy"] if task.by_accuracy and len(task.heads) == 1 else None,
    )
    prepared.optimizer.build(prepared.trainable_weights)  # Keras expects that of a saved one.
    return prepared


def _keras_loss(loss: Loss) -> Any:
    """Kerf brings labels into one form, and `fit` takes them as the user has them."""
    function, head = loss.formula.function, loss.formula.head
    plain = stock_title(function).removeprefix("sparse")
    if isinstance(function, keras.Loss) or plain not in (
        "categoricalcrossentropy",
        "binarycrossentropy",
    ):
        return function
    assert head.labels is not None
    logits = isinstance(function, partial)
    if not head.picks_class:
        return keras.losses.BinaryCrossentropy(logits)
    if head.labels.given_shape == head.shape:
        return keras.losses.CategoricalCrossentropy(logits)
    return keras.losses.SparseCategoricalCrossentropy(logits, head.labels.ignored)


def taken_back(prepared: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the original, and the keywords of the model's run under these."""
    if not isinstance(prepared, PreparedModel):
        raise KerfError(
            f"finalize takes the model that kerf.prepare returned; got {type(prepared).__name__}. "
            "If that is part of a larger model, pass the part."
        )
    saved = prepared.parts.about["settings"].items()
    earlier = {name: x for name, x in saved if name in OPTIONS and name not in _UNSAVED}
    earlier |= prepared.parts.keywords | {"time_limit": None}
    # A backbone's preprocessor is only in its preset.
    alone = is_preset(earlier.get("model", "")) and not hasattr(prepared.original, "preprocessor")
    return None if alone else prepared.original, earlier | dict(keywords)
