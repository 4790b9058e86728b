"""`full-prec`: no compression. It trains built-in nets, and exports and measures any model."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kerf.core.space import Space, additive_cost
from kerf.core.workload import Cost
from kerf.data_sources.augment import Augmentation
from kerf.data_sources.splits import fingerprints
from kerf.evaluation.subject import Job
from kerf.learners.base import Compressed, Learner
from kerf.recovery.step import Recipe
from kerf.recovery.trainer import train
from kerf.utils.files import atomic, cache_dir

_CACHE_VERSION = 1
_TRAINING_SHARE = 0.4
"""Of a time limit. The rest is for compressing."""


class FullPrecision(Learner):
    def __init__(self, job: Job, cost: Cost) -> None:
        super().__init__(job, cost)
        self.space = Space([], additive_cost([], 1, 1), 1.0)

    def apply(self, levels: Mapping[str, float]) -> Compressed:
        return Compressed(self.job.net.copy())


def train_builtin(job: Job) -> None:
    """Train the job's net in place, or give it the weights cached from the same training."""
    settings, model = job.settings, job.net.model
    steps = settings.train_steps or job.steps_for(epochs=30)
    path = _cache_path(job, steps)
    if job.devices.share(_load_cached(job, path)):
        model.set_weights(job.devices.share(model.get_weights()))
        return
    augmentation = Augmentation(crop=bool(settings.augment), flip=bool(settings.augment))
    recipe = Recipe("train", steps, 2e-3, 0.0, augmentation)
    losses = train(job, Compressed(job.net), recipe, job.clock.deadline(_TRAINING_SHARE))
    if len(losses) < steps or job.devices.worker:
        return
    try:
        with atomic(path) as draft:
            np.savez(draft, *model.get_weights())
    except OSError as error:
        job.console.warn(f"Can't cache the trained net in {path.parent}: {error.strerror}.")


def _load_cached(job: Job, path: Path) -> bool:
    if job.devices.worker or not path.is_file():
        return False
    try:
        with np.load(path) as cached:
            job.net.model.set_weights(list(cached.values()))
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        job.console.warn(f"The cached net {path} is damaged, so it is trained again.")
        return False
    job.console.say(f"Using the {job.net.model.name} that was trained earlier ({path}).")
    return True


def _cache_path(job: Job, steps: int) -> Path:
    settings, samples = job.settings, job.data.train
    recipe: list[object] = [
        steps,
        settings.batch_size,
        settings.seed,
        settings.loss,
        bool(settings.augment),
    ]
    recipe += [settings.input_scale, settings.input_offset, job.precision]
    digest = hashlib.sha256(json.dumps(recipe).encode())
    digest.update(fingerprints(samples, with_labels=True).tobytes())
    name = f"{job.net.model.name}-{digest.hexdigest()[:16]}.npz"
    return cache_dir() / f"nets-v{_CACHE_VERSION}" / name
