"""This tests the promise of --max_drop on ten small tasks, with two seeds of each.

Usage: python -m benchmarks.max_drop OUT_FOLDER
"""

import json
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, losses
from sklearn import datasets

import kerf
from benchmarks.harness import Record
from kerf.core.report import Report
from kerf.reports import json_report
from kerf.reports.metrics import metrics_of, values_of

_STEPS = (100, 0)
"""These are the fine-tuning steps of each seed, so that both kinds of run are tested."""


class Case(NamedTuple):
    model: Any
    x: Any
    y: Any
    loss: Any
    epochs: int
    flags: Record
    has_validation: bool = True
    """Without it, Kerf cuts its validation samples from those that the model has learned."""


def _mlp(features: int, *ends: Any) -> Any:
    start = keras.Input((features,))
    hidden = layers.Dense(32, "relu")(layers.Dense(64, "relu")(start))
    outputs = [end(hidden) for end in ends]
    return keras.Model(start, outputs if len(outputs) > 1 else outputs[0])


def _table(seed: int, count: int, **options: Any) -> tuple[Any, Any]:
    return datasets.make_classification(count, n_informative=10, random_state=seed, **options)


def digit_images(seed: int) -> Case:
    x, y = datasets.load_digits(return_X_y=True)
    stack = [layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(16, 3, 2, activation="relu")]
    stack += [layers.Flatten(), layers.Dense(10, "softmax")]
    model, images = keras.Sequential([keras.Input((8, 8, 1)), *stack]), x.reshape(-1, 8, 8, 1) / 16
    return Case(model, images, y, "sparse_categorical_crossentropy", 15, {"max_drop": 4}, False)


def smoothed_digits(seed: int) -> Case:
    x, y = datasets.load_digits(return_X_y=True)
    loss = losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
    return Case(_mlp(64, layers.Dense(10)), x / 16, np.eye(10)[y], loss, 15, {"max_drop": 2})


def overfitted_table(seed: int) -> Case:
    x, y = _table(seed, 3000, n_classes=4, flip_y=0.1)
    model, loss = _mlp(20, layers.Dense(4, "softmax")), "sparse_categorical_crossentropy"
    return Case(model, x, y, loss, 40, {"max_drop": 3}, False)


def breast_cancer(seed: int) -> Case:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    model, flags = _mlp(30, layers.Dense(1, "sigmoid")), {"max_drop": 1, "metric": "auc"}
    return Case(model, (x - x.mean(0)) / x.std(0), y, "bce", 15, flags | {"deploy": "litert"})


def rare_class(seed: int) -> Case:
    x, y = _table(seed, 12_000, weights=[0.97])
    flags = {"max_drop": 5, "metric": "f1_score"}
    return Case(_mlp(20, layers.Dense(1, "sigmoid")), x, y, "bce", 10, flags)


def small_targets(seed: int) -> Case:
    x, y = datasets.make_friedman1(6000, noise=2, random_state=seed)
    flags = {"max_drop": 1, "relative_drop": True}
    return Case(_mlp(10, layers.Dense(1)), x - 0.5, 0.25 + y / 100, "mse", 15, flags)


def two_outputs(seed: int) -> Case:
    x, y = datasets.make_friedman1(5000, noise=1, random_state=seed)
    model = _mlp(10, layers.Dense(1, "sigmoid", name="kind"), layers.Dense(1, name="size"))
    labels, flags = [x[:, 5] > x[:, 6] * x[:, 7], y / 5], {"max_drop": 5, "relative_drop": True}
    return Case(model, x - 0.5, labels, ["bce", "mse"], 15, flags, False)


def segmentation(seed: int) -> Case:
    """Each pixel of a noisy digit is background, faint or dark. The top row has no labels."""
    images = datasets.load_digits().images
    masks = np.digitize(images, [1, 10])
    masks[:, 0] = 255
    x = np.random.default_rng(seed).normal(images / 16, 0.15)[..., None]
    stack = [layers.Conv2D(16, size, padding="same", activation="relu") for size in (3, 1)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.Conv2D(3, 1)])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    return Case(model, x, masks, loss, 10, {"max_drop": 2, "metric": "mean_iou"})


def language_model(seed: int) -> Case:
    """The text is a random Markov chain, padded with token 0."""
    rng, tokens = np.random.default_rng(seed), np.ones((2000, 13), int)
    ends = rng.dirichlet(np.full(39, 0.1), 40).cumsum(axis=1)[:, :-1]
    for place in range(1, 13):
        tokens[:, place] = 1 + (ends[tokens[:, place - 1]] < rng.random((2000, 1))).sum(axis=1)
    tokens *= np.arange(13) < rng.integers(6, 14, (2000, 1))
    stack = [layers.Embedding(40, 24), layers.Dense(48, "relu"), layers.Dense(40)]
    model = keras.Sequential([keras.Input((12,), dtype="int32"), *stack])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    flags = {"max_drop": 3, "relative_drop": True, "metric": "perplexity"}
    return Case(model, tokens[:, :-1], tokens[:, 1:], loss, 10, flags)


def unlabelled_vectors(seed: int) -> Case:
    x = datasets.load_digits().data / 16
    flags = {"max_drop": 1, "metric": "cosine"}
    return Case(_mlp(64, layers.Dense(64)), x - x.mean(0), None, "mse", 15, flags, False)


CASES: tuple[Callable[[int], Case], ...] = (
    digit_images,
    smoothed_digits,
    overfitted_table,
    breast_cancer,
    rare_class,
    small_targets,
    two_outputs,
    segmentation,
    language_model,
    unlabelled_vectors,
)


def _compress(case: Case, seed: int, folder: Path) -> None:
    order, size = np.random.default_rng(seed).permutation(len(case.x)), len(case.x) // 5
    rows = {"test": order[:size], "val": order[size : 2 * size], "train": order[2 * size :]}
    if not case.has_validation:
        rows = {"test": order[:size], "train": order[size:]}
    arrays = (case.x, case.x if case.y is None else case.y)
    data = {name: keras.tree.map_structure(lambda v, r=r: v[r], arrays) for name, r in rows.items()}
    case.model.compile(keras.optimizers.Adam(5e-3), case.loss, steps_per_execution=8)
    case.model.fit(*data["train"], batch_size=64, epochs=case.epochs, verbose=0)
    if case.y is None:
        data = {name: pair[0] for name, pair in data.items()}
    flags = {"deploy": "packed", "search": "global", "finetune_steps": _STEPS[seed], **case.flags}
    flags |= {"exports": flags["deploy"], "output_dir": folder, "overwrite": True, "quiet": True}
    kerf.compress(case.model, data, learner="auto", seed=seed, **flags)


def _spent(flags: Record, report: Report) -> Record:
    """Return the shares of the budget and of the bytes. Of several outputs, the worst counts."""
    (file,), relative = report["files"].values(), flags.get("relative_drop", False)
    drop = max(
        metrics_of(report)[title].drop(report["before"]["metrics"][title], after, relative)
        for title, after in values_of(report, file).items()
        if report["metrics"][title]["held"]
    )
    return {"budget": drop / flags["max_drop"], "bytes": file["bytes"] / file["bytes_before"]}


def main(out: Path) -> None:
    runs = {}
    for seed, build in product(range(len(_STEPS)), CASES):
        keras.utils.set_random_seed(seed)
        case, name = build(seed), f"{build.__name__}-seed{seed}"
        _compress(case, seed, out / name)
        runs[name] = _spent(case.flags, json_report.read(out / name / "report.json"))
        print(name, runs[name], flush=True)
    (out / "report.json").write_text(json.dumps({"runs": runs}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
