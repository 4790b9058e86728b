"""Each form of model.tflite is run in the released runtimes, to find the oldest that it works in.

Usage: python -m benchmarks.runtimes OUT_FOLDER. It installs their wheels there, with pip.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Record
from benchmarks.tables import Row, Table, TableColumn
from kerf.cli import configure_process

_WHEELS = {
    "TensorFlow Lite 2.14": "tflite-runtime==2.14.0",
    **{
        f"LiteRT {release.rpartition('.')[0]}": f"ai-edge-litert=={release}"
        for release in ("1.0.1", "1.1.2", "1.2.0", "1.3.0", "1.4.0", "2.0.3", "2.1.0", "2.3.0")
    },
}
_FOUR, _DYNAMIC = {"weight_bits": 4}, {"activation_scales": "dynamic"}
_CALIBRATED = {"activation_scales": "calibrated"}
_GROUPS = _FOUR | {"granularity": "bucket", "bucket_size": 32}
_BLOCKS = {"learner": "weight-sparse,uniform-quant", "sparsity": 0.85, "sparsity_pattern": "16x1"}
_TOKENS = {"skip_layers": "attention", "activation_bits": 32}
_FORMS: dict[str, tuple[str, Record]] = {
    "A convolutional net, 8 bits": ("images", {}),
    "A convolutional net, 4 bits": ("images", _FOUR),
    "Calibrated throughout, 8 bits": ("images", _CALIBRATED),
    "Calibrated throughout, 4 bits": ("images", _CALIBRATED | _FOUR),
    "Dynamic convolutions": ("signals", {}),
    "16-bit activations": ("images", {"activation_bits": 16}),
    "Float activations, 8 bits": ("images", {"activation_bits": 32}),
    "Float activations, 4 bits": ("images", _FOUR | {"activation_bits": 32}),
    "Dense, a scale for each channel, 8 bits": ("dense", _CALIBRATED),
    "Dense, a scale for each channel, 4 bits": ("dense", _CALIBRATED | _FOUR),
    "Dense, blocks of zeros": ("dense", _BLOCKS),
    "Dynamic activations, 8 bits": ("dense", _DYNAMIC),
    "Dynamic activations, 4 bits": ("dense", _DYNAMIC | _FOUR),
    "Dynamic activations, 4 bits in groups": ("dense", _DYNAMIC | _GROUPS),
    "A transformer's embedding, 8 bits": ("tokens", _TOKENS),
    "A transformer's embedding, 4 bits": ("tokens", _TOKENS | _FOUR),
    "A transformer's embedding, 4 bits in groups": ("tokens", _TOKENS | _GROUPS),
}
_RUN = """
import importlib, sys
import numpy as np
runtime, folder = importlib.import_module(sys.argv[1] + ".interpreter"), sys.argv[2]
x, wanted = np.load(folder + "/x.npy"), np.load(folder + "/y.npy")
for kernels in ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    interpreter = runtime.Interpreter(
        folder + "/model.tflite", experimental_op_resolver_type=runtime.OpResolverType[kernels]
    )
    runner = interpreter.get_signature_runner()
    (got,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    right = np.linalg.norm(got - wanted) < 0.1 * np.linalg.norm(wanted - wanted.mean())
    print("right" if right else "wrong", flush=True)
"""
"""This runs in the old runtime, with its default delegate and without. An error prints nothing."""


def _figures(title: str, bench: Bench) -> Record:
    form = bench.module("runtimes", "runtimes")["forms"][title]
    sides = zip(*form["verdicts"].values(), strict=True)
    usual, plain = (_summary(list(form["verdicts"]), side) for side in sides)
    return {"named": form["claimed"], "xnnpack": usual, "plain": plain}


TABLES = [
    Table(
        "runtimes",
        "quantization",
        "File",
        {
            "named": TableColumn("The report names"),
            "xnnpack": TableColumn("With XNNPACK"),
            "plain": TableColumn("Without"),
        },
        [Row(str(i), title, partial(_figures, title)) for i, title in enumerate(_FORMS, 1)],
    )
]


def _summary(names: list[str], verdicts: tuple[str, ...]) -> str:
    first = max((place + 1 for place, each in enumerate(verdicts) if each != "right"), default=0)
    wrong = [name for name, each in zip(names, verdicts, strict=True) if each == "wrong"]
    start = f"From {[*names, 'LiteRT 2.4'][first]}" if first else "All"
    span = " to ".join(dict.fromkeys([*wrong[:1], *wrong[-1:]]))
    return start + (f"; **wrong** in {span}" if wrong else "")


def _model(kind: str) -> tuple[Any, Any]:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x: Any
    if kind in ("images", "signals"):
        stack = [layers.Conv2D(64, 3, activation="relu") for _ in range(3)]
        stack += [layers.GlobalAveragePooling2D(), layers.Dense(4, "softmax")]
        x = rng.normal(size=(200, 8, 8, 3)).astype(np.float32)
        x = x.clip(-1, 1) if kind == "images" else x
    elif kind == "dense":
        stack = [layers.Dense(128, "relu"), layers.Dense(64)]
        x = rng.normal(size=(200, 256)).astype(np.float32)
    else:
        vectors, attention = keras.Input((6, 64)), layers.MultiHeadAttention(1, 4, name="attention")
        block = keras.Model(vectors, vectors + attention(vectors, vectors))
        stack = [layers.ReversibleEmbedding(100, 64), block]
        x = rng.integers(100, size=(200, 6), dtype=np.int32)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack])
    if kind in ("images", "signals"):  # Its answers are to be far from even.
        model.layers[-1].kernel.assign(20 * model.layers[-1].kernel)
    # One scale must not do for all.
    for weight in model.weights[: {"dense": 4, "tokens": 1}.get(kind, 0)]:
        axis = 0 if kind == "tokens" else -1
        factors = np.geomspace(1, 0.05, weight.shape[axis])
        weight.assign(weight * (factors[:, None] if axis == 0 else factors))
    return model, x


def _verdict(package: str, paths: list[Path], folder: Path) -> list[str]:
    command = [sys.executable, "-S", "-c", _RUN, package, str(folder)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return [*done.stdout.split(), "refused", "refused"][:2]


def _installed(requirement: str, out: Path) -> Path:
    if not (folder := out / "wheels" / requirement.replace("<", "-")).is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, folder, requirement], check=True)
    return folder


def main(out: Path) -> None:
    configure_process(verbose=False)
    import kerf

    forms, numpy = {}, _installed("numpy<2", out)
    for index, (title, (kind, flags)) in enumerate(_FORMS.items()):
        (model, x), folder = _model(kind), out / f"form{index}"
        usual = {"learner": "uniform-quant", "finetune_steps": 0, "exports": "litert"}
        usual |= {"output_dir": folder, "overwrite": True, "quiet": True}
        searched = {"search": "uniform"} if "sparsity" in flags else {}
        result = kerf.compress(model, x, **usual | flags | searched)
        np.save(folder / "x.npy", x[:16])
        np.save(folder / "y.npy", result.model(x[:16]))
        verdicts = {}
        for name, wheel in _WHEELS.items():
            package = wheel.partition("==")[0].replace("-", "_")
            verdicts[name] = _verdict(package, [_installed(wheel, out), numpy], folder)
        file = result.report["files"]["litert"]
        forms[title] = {"claimed": file["oldest_runtime"], "verdicts": verdicts}
        print(title, file["kernel_types"], forms[title], file=sys.stderr, flush=True)
    (out / "report.json").write_text(json.dumps({"forms": forms}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
