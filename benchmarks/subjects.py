"""The benchmarks compress these models. Two are trained here, so that not all is CIFAR-10.

Usage: python -m benchmarks.subjects OUT_FOLDER, which makes the word model and its data.
"""

import json
import sys
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench
from kerf.cli import configure_process

RESNET8 = "resnet8_cifar10.h5"
RESNET8_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "sparse": ("ResNet-8, 90% sparse", {"learner": "weight-sparse", "sparsity": 0.9}),
    "channels": ("ResNet-8, half the FLOPs", {"learner": "channel-pruned", "keep_flops": 0.5}),
    "bits": (
        "ResNet-8, 2.5 bits",
        {"learner": "mixed-quant", "average_bits": 2.5, "activation_bits": 32},
    ),
}
_LISTS = Path("/usr/share/dict")
_LANGUAGES = ("american-english", "dutch", "french", "italian", "ngerman", "portuguese", "spanish")
_WORDS_EACH = 12_000
_LETTERS = 16


def resnet8(bench: Bench) -> dict[str, Any]:
    """Return the model and dataset flags."""
    return {"model": bench.models / RESNET8, "dataset": bench.cifar10}


def resnet20(bench: Bench) -> dict[str, Any]:
    return {"model": bench.models / "resnet20_cifar10.keras", "dataset": bench.cifar10}


def mobilenet(bench: Bench) -> dict[str, Any] | None:
    """One trained net serves all seeds."""
    trained = bench.measure(
        "hard-mobilenet-float",
        lambda out: [
            *("main.py", "--learner=full-prec", "--model=mobilenet-v1", "--dataset=fashion-mnist"),
            *("--train_steps=1000", "--exports=keras", f"--output_dir={out}", "--overwrite"),
        ],
    )
    model = bench.results / "hard-mobilenet-float" / "model.keras"
    return {"model": model, "dataset": "fashion-mnist"} if trained else None


def words(bench: Bench) -> dict[str, Any] | None:
    """Train a Conv1D net that tells a word's language from its letters."""
    trained = bench.measure("words-float", lambda out: ["-m", "benchmarks.subjects", out])
    folder = bench.results / "words-float"
    return {"model": folder / "model.keras", "dataset": folder / "words.npz"} if trained else None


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
