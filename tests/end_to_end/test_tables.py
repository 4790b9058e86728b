"""A table with text columns goes from its .csv files to a served model that is judged by AUC."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from sklearn.metrics import roc_auc_score

from tests.helpers import quick, zero_share

JOBS = {"Sales": 0.0, "Crafts, repair": -1.0, "Ingénieur": 2.0, "?": -2.0}


def census(count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"job": rng.choice(list(JOBS), count), "age": rng.uniform(18, 70, count)})
    score = table.job.map(JOBS) + (table.age - 50) / 10 + rng.logistic(size=count)
    return table.assign(income=np.where(score > 0, ">50K", "<=50K"))


def tensors(table):
    return {
        "job": tf.constant(table[["job"]].to_numpy(object)),
        "age": tf.constant(table[["age"]].to_numpy("float32")),
    }


def trained(table):
    x = tensors(table)
    inputs = {name: keras.Input((1,), dtype=x[name].dtype.name, name=name) for name in x}
    encoders = {"job": layers.StringLookup(output_mode="one_hot"), "age": layers.Normalization()}
    for name, layer in encoders.items():
        layer.adapt(x[name])
    features = layers.Concatenate()([encoders[name](inputs[name]) for name in x])
    model = keras.Model(
        inputs, layers.Dense(1, "sigmoid", name="rich")(layers.Dense(16, "relu")(features))
    )
    model.compile(keras.optimizers.Adam(0.05), "bce", metrics=[keras.metrics.AUC(name="auc")])
    model.fit(x, (table.income == ">50K").to_numpy("float32"), 20, verbose=0)
    return model


def test_a_csv_with_text_columns_gives_a_served_model_that_is_judged_by_auc(tmp_path):
    train, test = census(400, 0), census(200, 1)
    test.loc[0, "job"] = "Not in the vocabulary"
    (tmp_path / "census").mkdir()
    train.to_csv(tmp_path / "census/train.csv", index=False)
    test[["income", "age", "job"]].to_csv(tmp_path / "census/test.csv", index=False)
    model = trained(train)
    model.save(tmp_path / "model.keras")

    result = quick(
        tmp_path / "model.keras",
        tmp_path / "census",
        label_column="income",
        sparsity=0.5,
        finetune_steps=5,
        exports="serving",
        output_dir=tmp_path / "run",
    )

    loaded = tf.saved_model.load(str(tmp_path / "run/serving/1"))
    served = loaded.signatures["serving_default"](**tensors(test))["rich"]
    np.testing.assert_allclose(served, result.model(tensors(test)), atol=1e-5)
    assert zero_share(result.model) == pytest.approx(0.5, abs=0.01)
    before, after = (
        roc_auc_score(test.income == ">50K", y) for y in (model(tensors(test)), served)
    )
    assert after > before - 0.02 > 0.8
    report = json.loads((tmp_path / "run/report.json").read_text("utf-8"))
    # Keras's AUC sums over 200 thresholds, and scikit-learn's is exact.
    assert report["before"]["metrics"] == {"auc": pytest.approx(before, abs=2e-3)}
    assert report["files"]["serving"]["metric"] == pytest.approx(after, abs=2e-3)
