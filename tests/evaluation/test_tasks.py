import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import Subclassed, chain, noise, quick, zero_share

BRIEF = {"finetune_steps": 20, "batch_size": 16}


def answers(model, x):
    return keras.tree.map_structure(np.asarray, model(x))


def judged_on(x, y):
    """The last 40 samples are the test split, so the metric can be worked out by hand."""
    ends = (("train", slice(-40)), ("test", slice(-40, None)))
    return {name: keras.tree.map_structure(lambda v, s=s: v[s], (x, y)) for name, s in ends}


def test_a_regression_is_judged_by_a_metric_where_lower_is_better():
    model, x = chain((6,), layers.Dense(16, "tanh"), layers.Dense(1)), noise(200, 6)
    y = answers(model, x)[:, 0]
    result = quick(model, judged_on(x, y), learner="channel-pruned", metric="mae", **BRIEF)
    assert result.report["metric"] == {"name": "mae", "higher_is_better": False}
    by_hand = np.abs(answers(result.model, x[-40:])[:, 0] - y[-40:]).mean()
    assert result.report["after"]["metric"] == pytest.approx(by_hand, rel=1e-4)


def test_text_with_several_labels_to_a_sample():
    stack = [layers.Embedding(30, 8), layers.GlobalAveragePooling1D(), layers.Dense(4, "sigmoid")]
    model, x = (
        chain((5,), *stack, dtype="int32"),
        np.random.default_rng(0).integers(30, size=(200, 5)),
    )
    y = answers(model, x) > 0.5
    result = quick(model, judged_on(x, y), learner="uniform-quant", weight_bits=2, **BRIEF)
    by_hand = np.mean((answers(result.model, x[-40:]) > 0.5) == y[-40:])
    assert result.report["after"]["metric"] == pytest.approx(by_hand)
    assert by_hand < result.report["before"]["metric"] == 1


def test_segmentation_is_judged_pixel_by_pixel():
    model = chain((6, 6, 2), layers.Conv2D(8, 3, padding="same"), layers.Conv2D(3, 1))
    x = noise(120, 6, 6, 2)
    y = answers(model, x).argmax(-1)
    result = quick(model, judged_on(x, y[..., None]), metric="mean_iou", **BRIEF)
    ours, truth = answers(result.model, x[-40:]).argmax(-1), y[-40:]
    overlaps = [
        ((ours == c) & (truth == c)).sum() / ((ours == c) | (truth == c)).sum() for c in range(3)
    ]
    assert result.report["after"]["metric"] == pytest.approx(np.mean(overlaps), rel=1e-4)


def test_without_labels_the_agreement_is_reported(convnet, digits):
    x = digits[0][:400]
    result = quick(convnet, {"x_train": x[:-100], "x_test": x[-100:]}, sparsity=0.99, **BRIEF)
    ours, theirs = (answers(model, x[-100:]).argmax(-1) for model in (result.model, convnet))
    assert result.report["metric"]["name"] == "agreement"
    assert result.report["after"]["metric"] == np.mean(ours == theirs) < 1


def test_named_inputs_and_outputs_may_come_in_any_order_and_lack_labels():
    inputs = {"size": keras.Input((2,)), "age": keras.Input((3,))}
    hidden = layers.Dense(12, "relu")(layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs, {"price": layers.Dense(1)(hidden), "a": layers.Dense(2)(hidden)})
    x = {"age": noise(150, 3), "size": noise(150, 2, seed=1)}
    y = {"price": answers(model, x)["price"]}
    result = quick(model, judged_on(x, y), learner="non-uniform-quant", weight_bits=2, **BRIEF)
    by_hand = np.square(answers(result.model, x)["price"] - y["price"])[-40:].mean()
    assert result.report["after"]["metric"] == pytest.approx(by_hand, rel=1e-3)


def test_frozen_layers_are_compressed_but_not_trained(convnet, digits):
    model = keras.models.clone_model(convnet)
    model.set_weights(convnet.get_weights())
    for name in ("stem", "norm"):
        model.get_layer(name).trainable = False
    flags = {"sparsity": 0.9, "sparsity_schedule": "one-shot"}
    before, after = (quick(model, digits, finetune_steps=n, **flags).model for n in (0, 60))
    for name, frozen in (("stem", True), ("norm", True), ("inner", False)):
        pairs = zip(*(m.get_layer(name).get_weights() for m in (before, after)), strict=True)
        assert all(np.array_equal(*pair) for pair in pairs) == frozen
        assert after.get_layer(name).trainable != frozen


def test_a_mixed_precision_model_keeps_its_policy_and_reaches_every_format(tmp_path):
    half = {"dtype": "mixed_float16"}
    stack = [layers.Conv2D(8, 3, **half), layers.BatchNormalization(**half), layers.ReLU(**half)]
    model = chain((5, 5, 2), *stack, layers.Flatten(**half), layers.Dense(3, **half))
    result = quick(model, noise(100, 5, 5, 2), sparsity=0.5, output_dir=tmp_path, **BRIEF)
    assert {layer.dtype_policy.name for layer in result.model.layers} == {"mixed_float16"}
    assert all("bytes" in file for file in result.report["files"].values())


def test_training_in_float16_follows_float32(convnet, digits):
    flags = {"learner": "channel-pruned", **BRIEF}
    runs = [quick(convnet, digits, precision=name, **flags) for name in ("float16", "float32")]
    half, full = (run.report["recovery"]["loss_curve"] for run in runs)
    assert half != full
    np.testing.assert_allclose(half, full, rtol=0.1)


def test_a_subclassed_model_learns_its_inputs_from_the_data():
    model = Subclassed()
    model(noise(1, 7))
    assert zero_share(quick(model, noise(80, 7), sparsity=0.5, **BRIEF).model) >= 0.5
