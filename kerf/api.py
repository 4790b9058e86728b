"""The Python front door."""

import os
from typing import Any

from kerf.core.errors import KerfError
from kerf.core.result import Result
from kerf.core.settings import Settings
from kerf.request import resolve
from kerf.utils.console import Console


def compress(model: Any = None, data: Any = None, **settings: Any) -> Result:
    """Compress a model. The one that you pass is not changed.

    Args:
        model: A Keras 3 model, the path of a .keras or .h5 file, or a built-in net's name.
        data: `(x, y)`, `x` alone, a dict with a .npz file's keys (`x_train`, `y_train`, `x_val`
            and so on), the path of a .npz file, or a built-in set's name. For several inputs or
            outputs, `x` and `y` are dicts by name or lists in the model's order.
        **settings: Any flag of the command line; `kerf --help` lists them. No file is written
            unless `output_dir` is given or `Result.export` is called.

    Raises:
        KerfError: The input is bad. The message names the cause and the fix.

    Example:
        >>> result = compress("mlp", "digits", sparsity=0.9, search="global", quiet=True)
        >>> round(result.report["after"]["sparsity"], 2)
        0.9
    """
    if data is not None and settings.get("dataset") is not None:
        raise KerfError("The data is given twice, as data and as dataset. Give one.")
    if isinstance(model, str | os.PathLike):
        model, settings["model"] = None, model
    if isinstance(data, str | os.PathLike):
        data, settings["dataset"] = None, data
    given = Settings.from_keywords(settings)
    if given.measure_latency:
        raise KerfError("--measure_latency compresses nothing; run it from the command line.")
    console = Console(given.quiet)
    checked, plan = resolve(given, console)

    from kerf.pipeline import run  # TensorFlow takes seconds to load, so the checks come first.

    return run(model, data, checked, plan, console)
