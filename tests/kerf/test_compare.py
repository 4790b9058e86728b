"""`kerf compare` and the report lay a file's error to the layer that was really damaged."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerf.commands.compare import _lost_by_class, comparison
from kerf.config.settings import Settings
from kerf.core import rules
from kerf.core.errors import KerfError
from kerf.run.exports import Exports
from kerf.targets.litert import LiteRT
from kerf.targets.litert.damage import layers as damage
from kerf.utils.console import Console
from tests.helpers import chain, job_for, noise, quick


def compared(files, file):
    settings = Settings(model=str(files / "model.keras"), dataset=str(files / "data.npz"))
    return comparison(settings, str(file), Console(quiet=True))


def last_rule(text):
    rules.parse(found := text[text.rindex("[{") :])
    return json.loads(found)[0]


def test_the_report_and_the_command_blame_the_layer_with_two_bits(
    convnet, digits, files, tmp_path, monkeypatch, no_damage_table
):
    monkeypatch.setattr(Exports, "_damage", no_damage_table)
    given = {"learner": "uniform-quant", "rules": [{"layers": "inner", "bits": 2}]}
    file = quick(convnet, digits, **given, output_dir=tmp_path).report["files"]["litert"]
    rows = {row["name"]: row for row in file["damage"]}
    assert [*rows] == ["stem", "inner", "outer", "digit"]
    assert (
        rows["inner"]["of_weights"] > 0.7 and rows["stem"]["snr_db"] > rows["inner"]["snr_db"] + 15
    )
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert rows["outer"]["bytes"] == pytest.approx(3 * 3 * 16 * 16, rel=0.1)
    assert rows["inner"]["bytes"] == pytest.approx(3 * 3 * 16 * 16 / 2, rel=0.2)
    assert all(row["milliseconds"] > 0 for row in rows.values())
    assert "Damage by layer" in (tmp_path / "report.html").read_text()
    text = compared(files, tmp_path)
    assert last_rule(text) == {"layers": ["inner"], "min_bits": 8}
    assert f"{100 * file['metric']:.2f}% for the file" in text


def test_the_class_that_a_file_never_gives_has_lost_most(convnet, digits):
    job = job_for(convnet, digits)
    (x,), (y,), _ = vars(job.data.test.take(slice(None))).values()
    lost = _lost_by_class(job, lambda inputs: [job.net.predict(inputs)[0] * (np.arange(10) != 3)])
    assert lost == [["3", str(np.sum((y == 3) & (np.argmax(convnet(x), -1) == 3))), "0"]]


def test_removed_channels_are_laid_to_the_layer_that_lost_them(convnet, digits, tmp_path):
    plan = {"stem": 16, "inner": 4}
    quick(convnet, digits, learner="channel-pruned", plan=plan, output_dir=tmp_path)
    rows = LiteRT().exporter.damage(job_for(convnet, digits), tmp_path / "model.tflite", 32)
    assert {row["name"]: row["share"] for row in rows}["inner"] > 0.8


def test_a_stock_int8_file_loses_most_where_one_channel_dwarfs_the_others(tmp_path):
    dense = [layers.Dense(16, activation="relu", name=name) for name in ("a", "b", "c")]
    model, x = chain((8,), *dense, layers.Dense(4, name="d")), noise(256, 8)
    dense[1].kernel.assign(dense[1].kernel * ([200.0] + [1.0] * 15))
    dense[1].bias.assign([100.0] + [0.0] * 15)
    dense[2].kernel.assign(dense[2].kernel * ([[0.0]] + [[1.0]] * 15))
    model.export(str(tmp_path / "saved"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in x)
    converter.inference_input_type = converter.inference_output_type = tf.int8
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    (path := tmp_path / "stock.tflite").write_bytes(converter.convert())
    rows = {row["name"]: row for row in LiteRT().exporter.damage(job_for(model, x), path, 24)}
    assert rows["b"]["share"] > 0.9 and rows["b"]["of_weights"] < 0.05
    other = keras.Sequential([keras.Input((8,)), layers.Dense(5)])
    with pytest.raises(KerfError, match=r"outputs have the shapes \[\(4,\)\]"):
        LiteRT().exporter.damage(job_for(other, x), path, 8)


def test_a_dynamic_layers_rounding_of_its_inputs_is_not_laid_to_its_weights(tmp_path):
    model, x = chain((64,), layers.Dense(64, name="wide")), noise(64, 64)
    x[:, 0] *= 300
    model.layers[0].kernel.assign(model.layers[0].kernel * ([[0.0]] + [[1.0]] * 63))
    model.export(str(tmp_path / "saved"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (path := tmp_path / "stock.tflite").write_bytes(converter.convert())
    (row,) = LiteRT().exporter.damage(job_for(model, x), path, 24)
    assert row["share"] == pytest.approx(1) and row["of_weights"] < 0.05


def test_what_is_no_tflite_file_is_refused(files, tmp_path):
    with pytest.raises(KerfError, match="there is no"):
        compared(files, tmp_path)
    with pytest.raises(KerfError, match=r"is no \.tflite"):
        compared(files, files / "data.npz")
    (tmp_path / "cut.tflite").write_bytes(b"\x20\0\0\0TFL3" + b"\xff" * 40)
    with pytest.raises(KerfError, match="LiteRT can't run"):
        compared(files, tmp_path / "cut.tflite")


def test_a_large_net_is_never_walked_one_sample_at_a_time(convnet, digits, tmp_path, monkeypatch):
    """Without AVX-512, oneDNN takes minutes over a lone sample."""
    quick(convnet, digits, learner="uniform-quant", output_dir=tmp_path)
    sizes, shares = [], damage.error_shares
    monkeypatch.setattr(damage, "_VALUES", 1)
    monkeypatch.setattr(damage, "error_shares", lambda *x: sizes.append(len(x[2][0])) or shares(*x))
    LiteRT().exporter.damage(job_for(convnet, digits), tmp_path / "model.tflite", 7)
    assert sizes == [2, 2, 3]
