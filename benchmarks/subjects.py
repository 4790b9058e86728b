"""The benchmarks compress these models. One is trained here, so that not all is CIFAR-10.

Usage: python -m benchmarks.subjects OUT_FOLDER, which makes the word model and its data.
"""

import json
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record, cost
from kerf.cli import configure_process

STEPS = 1400
_LISTS = Path("/usr/share/dict")
_LANGUAGES = ("american-english", "dutch", "french", "italian", "ngerman", "portuguese", "spanish")
_WORDS_EACH = 12_000
_LETTERS = 16


def resnet(depth: int, bench: Bench) -> Record:
    """Return the model and dataset flags."""
    name = f"resnet{depth}_cifar10.{'h5' if depth == 8 else 'keras'}"
    return {"model": bench.given("models") / name, "dataset": bench.given("cifar10")}


def words(bench: Bench) -> Record:
    """Train a Conv1D net that tells a word's language from its letters."""
    bench.module("words", "subjects", lasting=True)
    folder = bench.results / "words"
    return {"model": folder / "model.keras", "dataset": folder / "words.npz"}


def peer_figures(
    bench: Bench, module: str, given: Sequence[object], rates: Sequence[float] = ()
) -> Record:
    """Run a peer on ResNet-8, at the learning rate that validates best on the first seed."""

    def run(*last: object) -> Record:
        name = "-".join(map(str, [module, *given, *last]))
        return bench.module(name, module, *resnet(8, bench).values(), *given, *last)

    best = [max(rates, key=lambda rate: run(rate, 0)["validation"])] if rates else []
    runs = [run(*best, seed) for seed in bench.seeds]
    settings = ", ".join(sorted({run["settings"] for run in runs}))
    figures = {"accuracy": [100 * run["test"] for run in runs], "settings": settings}
    return figures | {"bytes": [run["bytes"] for run in runs]} | cost(runs)


def _words_of(language: str) -> set[str]:
    """Return words without accents, which would give the language away."""
    text = unicodedata.normalize("NFKD", (_LISTS / language).read_text("utf-8").lower())
    found = text.encode("ascii", "ignore").decode().split()
    return {word for word in found if word.isalpha() and 4 <= len(word) <= _LETTERS}


def _data() -> dict[str, Any]:
    lists, rng = [_words_of(language) for language in _LANGUAGES], np.random.default_rng(0)
    chosen = []
    for own in lists:
        unique = sorted(own.difference(*(other for other in lists if other is not own)))
        chosen += rng.choice(unique, _WORDS_EACH, replace=False).tolist()
    letters = np.array(chosen, f"S{_LETTERS}").view(np.uint8).reshape(-1, _LETTERS) % 32
    labels = np.repeat(np.arange(len(lists)), _WORDS_EACH)
    parts = np.split(rng.permutation(len(labels)), [10_000, 12_000])
    return {
        f"{side}_{split}": values[rows]
        for split, rows in zip(("test", "val", "train"), parts, strict=True)
        for side, values in (("x", letters), ("y", labels))
    }


def main(out: Path) -> None:
    configure_process(verbose=False)
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    data = _data()
    letters = keras.Input((_LETTERS,), dtype="int32", name="letters")
    x = layers.Embedding(27, 64, name="embedding")(letters)
    for block in range(1, 4):
        y = layers.Conv1D(64, 3, padding="same", activation="relu", name=f"block{block}_a")(x)
        y = layers.Conv1D(64, 3, padding="same", name=f"block{block}_b")(y)
        x = layers.LayerNormalization()(layers.Add()([x, y]))
    x = layers.Dense(64, activation="relu", name="hidden")(layers.GlobalMaxPooling1D()(x))
    model = keras.Model(letters, layers.Dense(len(_LANGUAGES), name="language")(x), name="words")
    rate = keras.optimizers.schedules.CosineDecay(3e-3, 3 * len(data["x_train"]) // 128)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(data["x_train"], data["y_train"], 128, epochs=3, verbose=0)
    keras.Model(model.input, model.output, name="words").save(out / "model.keras")
    np.savez(out / "words.npz", **data)
    right = model.predict(data["x_test"], 512, verbose=0).argmax(-1) == data["y_test"]
    (out / "report.json").write_text(json.dumps({"test": float(right.mean())}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
