"""A built-in net is trained before it is compressed, and its weights are cached."""

import hashlib
import json
import zipfile
from pathlib import Path

import keras
import numpy as np

from kerf.config.settings import Settings
from kerf.core.execution import Execution
from kerf.data_sources.augment import Augmentation
from kerf.data_sources.splits import fingerprints, weight_fingerprints
from kerf.evaluation.job import Job
from kerf.evaluation.losses import stock_title
from kerf.nets import builtin
from kerf.recovery.compressed import Compressed
from kerf.recovery.fine_tuning import RecoveryOptions
from kerf.recovery.prepared import PreparedModel
from kerf.recovery.rates import optimizer_for
from kerf.recovery.step import Recipe
from kerf.recovery.trainer import train
from kerf.utils.console import Console
from kerf.utils.files import atomic, cache_dir

_CACHE_VERSION = 1
_RATE = 2e-3
_TRAINING_SHARE = 0.4
"""Training gets this share of a time limit, since the rest must do for compressing."""


def train_if_builtin(settings: Settings, job: Job, execution: Execution) -> None:
    """Train the net in place, or give it the weights cached from the same training."""
    if settings.model not in builtin.NAMES:
        return
    model, console, devices = job.net.model, execution.console, execution.devices
    steps = settings.train_steps or settings.pick(RecoveryOptions).steps_for(job, epochs=30)
    with console.timed("train"):
        path = _cache_path(settings, job, steps)
        if devices.share(not devices.worker and _load_cached(job, path, console)):
            model.set_weights(devices.share(model.get_weights()))
            return
        augmentation = Augmentation(crop=bool(settings.augment), flip=bool(settings.augment))
        recipe = Recipe("train", steps, settings.batch_size, 0.0, augmentation)
        prepared = PreparedModel.of(Compressed(job.net))
        prepared.compile(optimizer_for(job, prepared, settings.batch_size, _RATE))
        deadline = execution.clock.deadline(_TRAINING_SHARE)
        losses = train(job, prepared, recipe, execution, deadline)
    if path and len(losses) == steps and not devices.worker:
        try:
            with atomic(path) as draft:
                np.savez(draft, *model.get_weights())
        except OSError as error:
            console.warn(f"Can't cache the trained net in {path.parent}: {error.strerror}.")


def _load_cached(job: Job, path: Path | None, console: Console) -> bool:
    if not path or not path.is_file():
        return False
    try:
        with np.load(path) as cached:
            job.net.model.set_weights(list(cached.values()))
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        console.warn(f"The cached net {path} is damaged, so it is trained again.")
        return False
    console.say(f"Using the {job.net.model.name} that was trained earlier ({path}).")
    return True


def _cache_path(settings: Settings, job: Job, steps: int) -> Path | None:
    """A net that the user's own loss trains has none, as no key tells when that code changes."""
    recipe: list[object] = [steps, settings.batch_size, settings.seed]
    recipe += [
        bool(settings.augment),
        settings.input_scale or 1.0,
        settings.input_offset,
        job.precision,
    ]
    for loss in job.task.losses.values():
        function, labels = loss.formula.function, loss.formula.head.labels
        assert labels is not None
        if not stock_title(function):
            return None
        config = function.get_config() if isinstance(function, keras.Loss) else None
        weights = None if labels.class_weights is None else labels.class_weights.tolist()
        recipe += [loss.formula.name, config, weights, labels.ignored]
    digest = hashlib.sha256(json.dumps(recipe, default=repr).encode())
    digest.update(fingerprints(job.data.train, with_labels=True).tobytes())
    if job.data.train.weights:
        digest.update(weight_fingerprints(job.data.train).tobytes())
    name = f"{job.net.model.name}-{digest.hexdigest()[:16]}.npz"
    return cache_dir() / f"nets-v{_CACHE_VERSION}" / name
