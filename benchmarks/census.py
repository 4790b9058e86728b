"""A model of the Adult table is served from `tf.Example`s, and its old client calls the new one.

Usage: python -m benchmarks.census SEED DATA_FOLDER OUT_FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

import kerf
from benchmarks.harness import Record
from kerf.utils.files import size_on_disk

_LABEL = "income"


def _trained(table: Any) -> Any:
    inputs, parts = {}, []
    for name, column in table.drop(columns=_LABEL).items():
        is_number = pd.api.types.is_numeric_dtype(column)
        inputs[name] = keras.Input((1,), dtype="float32" if is_number else "string", name=name)
        if is_number:
            layer = layers.Normalization(mean=column.mean(), variance=column.var())
        else:
            layer = layers.StringLookup(vocabulary=sorted(set(column)), output_mode="one_hot")
        parts.append(layer(inputs[name]))
    x = layers.Concatenate()(parts)
    for width in (256, 128):
        x = layers.Dropout(0.3)(layers.Dense(width, activation="relu")(x))
    model = keras.Model(
        inputs, layers.Dense(1, activation="sigmoid", name=_LABEL)(x), name="census"
    )
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    columns = {name: tf.constant(table[[name]].to_numpy().tolist()) for name in inputs}
    model.fit(columns, (table[_LABEL] == ">50K").to_numpy(), 128, 5, verbose=2)
    return model


def _serve(model: Any, folder: Path) -> None:
    kinds = {name: tf.io.FixedLenFeature((1,), x.dtype) for name, x in model.input.items()}

    def classify(examples: Any) -> Record:
        chances = model(tf.io.parse_example(examples, kinds))[:, 0]
        return {"chances": chances, "classes": tf.where(chances > 0.5, ">50K", "<=50K")}

    (archive := keras.export.ExportArchive()).track(model)
    archive.add_endpoint(
        "serving_default", classify, [tf.TensorSpec((None,), "string", "examples")]
    )
    archive.write_out(str(folder), verbose=False)


def _records(table: Any, path: Path) -> list[bytes]:
    found = []
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in table.to_dict("records"):
            features = (example := tf.train.Example()).features.feature
            for name, value in row.items():
                if isinstance(value, str):
                    features[name].bytes_list.value.append(value.encode())
                else:
                    features[name].float_list.value.append(value)
            found.append(example.SerializeToString())
            writer.write(found[-1])
    return found


def main(seed: int, data: Path, out: Path) -> Record:
    keras.utils.set_random_seed(0)
    train, test = (pd.read_csv(data / f"adult/adult_{x}.csv") for x in ("train", "test"))
    _serve(model := _trained(train), old := out / "old")
    _records(train, out / "train.tfrecord")
    request = tf.constant(_records(test, out / "test.tfrecord"))
    flags = {"learner": "auto", "max_bytes": size_on_disk(old) // 3, "deploy": "serving"}
    flags |= {"signatures": old, "allow_code": True, "label_column": _LABEL, "seed": seed}
    report = kerf.compress(model, out, **flags, output_dir=out / "run", overwrite=True).report
    folders = (old, out / "run/serving/1")
    loaded = [tf.saved_model.load(str(folder)) for folder in folders]
    answers = [x.signatures["serving_default"](examples=request)["classes"].numpy() for x in loaded]
    before, after = (np.mean(x.astype(str) == test[_LABEL]) for x in answers)
    return {
        "before": 100 * before,
        "after": 100 * after,
        "agreement": 100 * np.mean(answers[0] == answers[1]),
        "bytes": size_on_disk(folders[1]) / size_on_disk(old),
        "seconds": sum(report["seconds"].values()),
    }


if __name__ == "__main__":
    results = Path(sys.argv[3])
    figures = main(int(sys.argv[1]), Path(sys.argv[2]), results)
    (results / "report.json").write_text(json.dumps(figures))
