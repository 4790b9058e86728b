import keras
import numpy as np
import pytest
from keras import layers

from kerf.evaluation import job
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from tests.helpers import Subclassed, chain, job_for, noise, quick


def transformer():
    x = layers.Dense(8, name="embed")(given := keras.Input((5, 4)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, name="attention")(x, x))
    x = x + layers.Dense(8, name="down")(layers.Dense(16, "relu", name="up")(x))
    logits = layers.Dense(3, name="head")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(given, layers.Softmax()(logits))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_dense_and_attention_layers_are_lowered_but_for_the_last(precision):
    net, x = Net.around(transformer()), noise(8, 5, 4)
    with sped_up(net, precision):
        lowered = {path for path, layer in net.layers.items() if layer.compute_dtype == precision}
        (output,) = net([x])
    assert lowered >= {"embed", "attention", "attention/query_dense", "up", "down"}
    assert "head" not in lowered and 0 < np.abs(output - net([x])[0]).max() < 0.03


def test_a_subclassed_model_is_lowered_too():
    (model := Subclassed())(x := noise(40, 12))
    with sped_up(net := job_for(model, x).net, "float16"):
        assert [layer.compute_dtype for layer in net.model.blocks] == ["float16", "float32"]
        assert net([x])[0].dtype == "float32"


def test_a_transformer_trains_in_float16_as_in_float32():
    model, x = transformer(), noise(200, 5, 4)
    runs = (quick(model, x, precision=name, finetune_steps=6) for name in ("float16", "float32"))
    half, full = (run.report["recovery"]["loss_curve"] for run in runs)
    assert half != full
    np.testing.assert_allclose(half, full, rtol=0.1)


def test_auto_lowers_only_where_convolutions_do_most_of_the_work(monkeypatch):
    monkeypatch.setattr(job, "cpu_has_bfloat16", lambda: True)
    x, wide = noise(20, 16, 16, 32), (layers.Conv2D(128, 3), layers.Dense(1024))
    found = [job_for(chain(x.shape[1:], layer), x, precision="auto").precision for layer in wide]
    assert found == ["bfloat16", "float32"]
