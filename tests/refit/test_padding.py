"""Padding counts in a kernel's statistics only if it can reach the outputs."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kerf.core.execution import Execution
from kerf.refit.calibration import Calibration
from tests.helpers import chain, chain_for, job_for, noise, quick, randomised, same_weights

LENGTH = 6
REAL = np.arange(LENGTH) < np.random.default_rng(0).integers(1, LENGTH, (80, 1))
TOKENS = np.random.default_rng(1).integers(1, 20, REAL.shape) * REAL
SERIES = (noise(*REAL.shape, 4) + 2) * REAL[..., None]


def embedded(*stack):
    table = layers.Embedding(20, 8, mask_zero=True, name="table")
    return randomised(chain((LENGTH,), table, *stack, layers.Dense(2), dtype="int32"))


def calibrated(model, data):
    job = job_for(model, data)
    return Calibration(job, Execution()), job.calibration_samples.rows


def assert_mean(found, path, rows):
    np.testing.assert_allclose(found[path].mean[0], np.mean(rows, axis=0), atol=1e-5)


def probe():
    return layers.Dense(8, "tanh", name="probe")


def test_an_embeddings_mask_holds_where_the_pooling_heeds_it():
    found, rows = calibrated(model := embedded(probe(), layers.GlobalAveragePooling1D()), TOKENS)
    assert_mean(found, "probe/kernel", model.get_weights()[0][TOKENS[rows][REAL[rows]]])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_padding_counts_where_a_later_layer_reads_it():
    found, rows = calibrated(model := embedded(probe(), layers.Flatten()), TOKENS)
    assert_mean(found, "probe/kernel", model.get_weights()[0][TOKENS[rows].ravel()])


def test_a_masking_layers_mask_holds_up_to_an_output_for_each_step():
    found, rows = calibrated(chain((LENGTH, 4), layers.Masking(), probe()), SERIES)
    assert_mean(found, "probe/kernel", SERIES[rows][REAL[rows]])


@pytest.mark.parametrize("name", ["padding_mask", "attention_mask"])
def test_a_mask_that_is_an_input_holds_inside_attention(name):
    x, mask = keras.Input((LENGTH, 4), name="x"), keras.Input((LENGTH,), dtype="int32", name=name)
    attention = layers.MultiHeadAttention(2, 2, name="attention")
    first = attention(x, x, attention_mask=ops.cast(mask[:, None], "bool"))[:, 0]
    data = {"x_train": {"x": SERIES, name: REAL.astype("int32")}}
    found, rows = calibrated(keras.Model({"x": x, name: mask}, first), data)
    assert_mean(found, "attention/value_dense/kernel", SERIES[rows][REAL[rows]])


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("backwards", [False, True])
def test_a_recurrent_layers_states_are_those_of_the_real_steps(backwards):
    gru = layers.GRU(3, go_backwards=backwards, name="gru")
    series = SERIES if backwards else SERIES[:, ::-1]  # The padding comes first either way.
    found, rows = calibrated(randomised(chain((LENGTH, 4), layers.Masking(), gru)), series)
    state, states = np.zeros((len(rows), 3), np.float32), []
    for x, real in zip(SERIES[rows].swapaxes(0, 1)[::-1], REAL[rows].T[::-1], strict=True):
        state = np.where(real[:, None], gru.cell(x, [state])[0], state)
        states.extend(state[real])
    wanted, apart = np.transpose(states) @ states, ~np.eye(3, dtype=bool)
    hessian = found["gru/cell/recurrent_kernel"].hessian[0][0]
    np.testing.assert_allclose(hessian[apart], wanted[apart] / REAL[rows].sum(), atol=1e-5)


def test_the_padding_token_has_no_share_of_an_embedding():
    model = embedded(layers.GlobalAveragePooling1D())
    (shares,) = chain_for(model, TOKENS, learner="low-rank").first._token_shares["table/embeddings"]
    assert shares[0] == pytest.approx(0.1) and shares[1:].min() > 0.2


@pytest.mark.parametrize("learner", ["weight-sparse", "channel-pruned"])
def test_the_result_is_the_same_whatever_the_padding_holds(learner):
    stack = [layers.Dense(8, "tanh", name="a"), layers.Dense(8, "tanh", name="b")]
    stack += [layers.TimeDistributed(layers.Dense(2), name="c")]
    model, results = randomised(chain((LENGTH, 4), *stack)), []
    x, mask = keras.Input((LENGTH, 4), name="x"), keras.Input((LENGTH,), name="padding_mask")
    pooled = ops.sum(model(x) * mask[..., None], axis=1)
    whole = keras.Model({"x": x, "padding_mask": mask}, pooled)
    for filler in (0, 3):
        inputs = {"x": np.where(REAL[..., None], SERIES, filler), "padding_mask": 1.0 * REAL}
        parts = {"x_train": slice(50), "x_val": slice(50, 65), "x_test": slice(65, None)}
        data = {key: {n: x[part] for n, x in inputs.items()} for key, part in parts.items()}
        results.append(quick(whole, data, learner=learner).model)
    assert same_weights(*results)
