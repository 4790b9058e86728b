"""A prepared model is a Keras model like any other, and keeps to its plan in every loop."""

import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import kerf
from tests.helpers import ROOT, Subclassed, chain, noise, quick, same_weights, zero_share

FAST = {"search": "uniform", "calibration_samples": 128, "quiet": True}
SPARSE = {"learner": "weight-sparse", "sparsity": 0.95}
TWO_BITS = {"learner": "uniform-quant", "weight_bits": 2}
KINDS = {
    "sparse": SPARSE,
    "gradual": SPARSE | {"sparsity_schedule": "polynomial"},
    "grid": TWO_BITS,
    "codebook": {"learner": "non-uniform-quant", "weight_bits": 2},
    "chain": TWO_BITS | {"learner": "weight-sparse,uniform-quant", "sparsity": 0.7},
}


def loss_of(model, digits):
    return float(keras.losses.SparseCategoricalCrossentropy()(digits[1], model(digits[0])))


def keeps_to(settings, model):
    kernel = model.get_layer("inner").kernel.numpy()
    few = "weight_bits" not in settings or len(np.unique(kernel[..., 0])) <= 4
    return few and zero_share(model) >= settings.get("sparsity", 0)


@pytest.mark.parametrize("kind", ["gradual", "codebook", "chain"])
def test_plain_fit_trains_it_and_a_checkpoint_goes_on_alike(kind, convnet, digits, tmp_path):
    before = convnet.get_weights()
    prepared = kerf.prepare(convnet, digits, **FAST, **KINDS[kind])
    untrained = kerf.finalize(prepared, digits).model
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "best.keras"))
    prepared.fit(*digits, epochs=2, batch_size=64, callbacks=[checkpoint], verbose=0)
    result = kerf.finalize(prepared, digits)
    assert keeps_to(KINDS[kind], untrained) and keeps_to(KINDS[kind], result.model)
    assert loss_of(result.model, digits) < 0.9 * loss_of(untrained, digits)
    assert result.report["recovery"]["steps"] == 2 * 29
    assert all(np.array_equal(a, b) for a, b in zip(before, convnet.get_weights(), strict=True))

    loaded = keras.saving.load_model(tmp_path / "best.keras")
    assert same_weights(loaded, prepared) and same_weights(loaded.original, convnet)
    again = kerf.finalize(loaded, digits)
    assert same_weights(again.model, result.model) and again.plan == result.plan
    assert again.report["before"] == result.report["before"]
    for model in (prepared, loaded):
        model.model.get_layer(index=-2).rate = 0.0  # Keras doesn't save the state of a dropout.
        model.make_train_function(force=True)
        model.train_on_batch(digits[0][:64], digits[1][:64])
    for ours, theirs in zip(loaded.get_weights(), prepared.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("kind", ["sparse", "grid"])
def test_without_training_the_steps_give_what_compress_does(kind, convnet, digits):
    prepared = kerf.prepare(convnet, digits, **FAST, **KINDS[kind])
    wanted = quick(convnet, digits, **KINDS[kind])
    result = kerf.finalize(prepared, digits)
    assert same_weights(result.model, wanted.model) and result.plan == wanted.plan
    assert prepared.evaluate(*digits, verbose=0)[0] == pytest.approx(
        loss_of(wanted.model, digits), rel=0.05
    )


def test_a_gradient_tape_and_any_optimizer_follow_the_gradual_schedule(convnet, digits):
    given = {"finetune_steps": 200}
    prepared, adam = (
        kerf.prepare(convnet, digits, **FAST, **SPARSE, **given),
        keras.optimizers.AdamW(),
    )

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(y, prepared(x, training=True))
        adam.apply(tape.gradient(loss, prepared.trainable_weights), prepared.trainable_weights)

    shares = []
    for number in range(200):
        step(*(each[number % 40 :: 40][:40] for each in digits))
        kept = [mask.keep.numpy() for mask in prepared.constraints]
        shares.append(1 - sum(x.sum() for x in kept) / sum(x.size for x in kept))
    assert shares == sorted(shares) and shares[0] < 0.8 < shares[80] < 0.95 <= shares[145]
    prepared(digits[0])
    assert prepared.step.numpy() == 200
    assert 0.95 <= zero_share(kerf.finalize(prepared, digits).model) < 0.952


def test_training_that_stops_before_its_masks_are_final_gets_a_refit(convnet, digits):
    given = {"sparsity": 0.85, "sparsity_schedule": "polynomial"}
    stopped = kerf.finalize(kerf.prepare(convnet, digits, **FAST, **given), digits).model
    assert 0.85 <= zero_share(stopped) < 0.852
    assert loss_of(stopped, digits) < 1.5 * loss_of(quick(convnet, digits, **given).model, digits)


def test_the_file_has_the_integers_and_the_ranges_that_were_trained(convnet, digits, tmp_path):
    prepared = kerf.prepare(convnet, digits, **FAST, learner="uniform-quant", weight_bits=4)
    prepared.compile("adam", "sparse_categorical_crossentropy")
    prepared.fit(tf.data.Dataset.from_tensor_slices(digits).batch(64), verbose=0)
    assert any(each.weights[0].numpy().any() for each in prepared.ranges)
    result = kerf.finalize(prepared, digits, max_drop=5)
    folder = result.export(tmp_path)
    assert set(result.report["files"]["litert"]["kernel_types"]) <= {"int4", "int8"}
    assert not result.unmet and "bits" in (folder / "report.html").read_text("utf-8")
    plain = keras.saving.load_model(folder / "model.keras")
    agreed = np.argmax(plain(digits[0]), 1) == np.argmax(prepared(digits[0]), 1)
    assert agreed.mean() > 0.99


def test_losses_and_masks_inside_the_model_count_as_they_did():
    embedding = layers.Embedding(9, 8, mask_zero=True, embeddings_regularizer="l2")
    model = chain((5,), embedding, layers.Dense(4, activity_regularizer="l1"), dtype="int32")
    x = np.random.default_rng(0).integers(9, size=(64, 5))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss)
    prepared = kerf.prepare(model, (x, x % 4), **FAST, sparsity=0)
    ours = prepared.evaluate(x, x % 4, verbose=0)[0]
    assert ours == pytest.approx(model.evaluate(x, x % 4, verbose=0), rel=1e-5)


def test_it_comes_compiled_for_several_outputs_and_for_labels_as_the_user_has_them():
    given = keras.Input((6,), name="given")
    hidden = layers.Dense(16, "relu")(given)
    heads = {
        "kind": layers.Dense(3, name="kind")(hidden),
        "size": layers.Dense(1, name="size")(hidden),
    }
    model, x = keras.Model(given, heads), noise(200, 6)
    answers = model.predict(x, verbose=0)
    y = {"kind": np.eye(3)[answers["kind"].argmax(1)], "size": answers["size"]}
    losses = kerf.prepare(model, (x, y), **FAST).fit(x, y, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_subclassed_model_and_a_plug_in_load_with_their_classes(tmp_path):
    x, model = noise(200, 6), Subclassed()
    data = x, model(x).numpy()
    prepared = kerf.prepare(model, data, **FAST, learner=f"{__name__}:Quarters", keep_cost=0.5)
    prepared.fit(*data, verbose=0)
    prepared.save(path := tmp_path / "prepared.keras")
    with pytest.raises(Exception, match=r"custom_objects=.'Quarters': Quarters"):
        keras.saving.load_model(path, {"Subclassed": Subclassed})
    loaded = keras.saving.load_model(path, {"Subclassed": Subclassed, "Quarters": Quarters})
    kernel = kerf.finalize(loaded, data).model.blocks[0].kernel.numpy()
    assert kernel.any() and not (4 * kernel % 1).any()


class Quarters(kerf.Learner):
    levels = (64, 4)

    def cost(self, shape, level):
        return np.prod(shape) * level

    def project(self, weight, level):
        return tf.round(weight * level) / level


def test_a_saved_model_names_no_file_and_cannot_bring_settings_that_run_code(files, tmp_path):
    prepared = kerf.prepare(files / "model.keras", files / "data.npz", **FAST)
    prepared.parts.about["settings"]["custom_objects"] = [str(tmp_path / "missing.py")]
    prepared.save(path := tmp_path / "prepared.keras")
    assert str(files) not in zipfile.ZipFile(path).read("config.json").decode()
    result = kerf.finalize(keras.saving.load_model(path), files / "data.npz")
    assert zero_share(result.model) >= 0.75


def test_it_trains_under_a_strategy_as_on_one_device(files):
    command = [sys.executable, "-m", "tests.recovery.mirrored_driver", files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    for alone, mirrored, zeros in json.loads(done.stdout.splitlines()[-1]):
        np.testing.assert_allclose(mirrored, alone, rtol=0.02)
        assert alone[-1] < alone[0] and zeros >= 0.9


def test_mistakes_are_named(convnet, digits, tmp_path):
    with pytest.raises(kerf.KerfError, match="prepare writes no file"):
        kerf.prepare(convnet, digits, output_dir=tmp_path)
    with pytest.raises(kerf.KerfError, match=r"that kerf\.prepare returned; got Functional"):
        kerf.finalize(convnet, digits)
    prepared = kerf.prepare(convnet, digits, **FAST)
    with pytest.raises(kerf.KerfError, match="Give a budget to prepare"):
        kerf.finalize(prepared, digits, sparsity=0.5)
    prepared.model.weights[0].assign(np.nan * prepared.model.weights[0])
    with pytest.raises(kerf.KerfError, match="lower learning rate"):
        kerf.finalize(prepared, digits)
