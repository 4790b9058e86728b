"""The Python front door."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from kerf.config.aliases import named_in
from kerf.config.checks import UserObjects, resolve
from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.run.result import Result, require_matching
from kerf.utils.console import Console


def compress(model: Any = None, data: Any = None, **settings: Any) -> Result:
    """Compress a model. The one that you pass is not changed.

    Args:
        model: A Keras model, or anything that `--model` takes.
        data: `(x, y)`, `(x, y, sample_weight)`, `x` alone, a pandas DataFrame, a
            `tf.data.Dataset`, a `keras.utils.PyDataset`, a dict of these under `train`, `val` and
            `test`, a dict with a .npz file's keys, or anything that `--dataset` takes. For several
            inputs or outputs, `x` and `y` are dicts by name or lists in the model's order.
        **settings: Any flag of the command line; `kerf --helpfull` lists them. `loss`, `metric` and
            `class_weight` also take what Keras's `compile` and `fit` do, `custom_objects` a dict,
            and `strategy` a `tf.distribute.Strategy`. No file is written unless `output_dir` is
            given or `Result.export` is called.

    Raises:
        KerfError: The input is bad. The message names the cause and the fix.
        MismatchError: A file doesn't answer as the model does, so it is not written. The rest of
            the run folder is, and the error's `result` is the run's.

    Example:
        >>> result = compress("mlp", "digits", sparsity=0.9, quiet=True)
        >>> round(result.report["after"]["sparsity"], 2)
        0.9
    """
    if data is not None and settings.get("dataset") is not None:
        raise KerfError("The data is given twice, as data and as dataset. Give one.")
    if isinstance(model, str | os.PathLike):
        model, settings["model"] = None, model
    if isinstance(data, str | os.PathLike):
        data, settings["dataset"] = None, data
    objects = {}
    if isinstance(settings.get("custom_objects"), Mapping):
        objects = settings.pop("custom_objects")
    strategy = None if isinstance(settings.get("strategy"), str) else settings.pop("strategy", None)
    names = ("loss", "metric", "class_weight")
    task = {n: settings.pop(n) for n in names if not isinstance(settings.get(n), str | None)}
    asked = Settings.from_keywords(settings)
    if asked.serving_dir and not asked.output_dir:
        raise KerfError(
            "serving_dir gets a copy of the run folder's model, so give output_dir too."
        )
    for name in ("measure_latency", "inspect"):
        if getattr(asked, name):
            raise KerfError(f"--{name} compresses nothing; run it from the command line.")
    console = Console(asked.quiet)
    strategy = strategy or _strategy_in_scope(asked)
    given = UserObjects(model, data, objects, strategy, task, named=named_in(settings))
    checked, plan = resolve(asked, console, given)

    from kerf.pipeline import run  # TensorFlow takes seconds to load, so the checks come first.

    result = run(given, checked, plan, console)
    require_matching(result)
    return result


def _strategy_in_scope(settings: Settings) -> Any:
    tf = sys.modules.get("tensorflow")
    in_scope = tf is not None and not settings.strategy and tf.distribute.has_strategy()
    return tf.distribute.get_strategy() if tf and in_scope else None
