import keras
import numpy as np
import pytest
import tensorflow as tf

import kerf
from kerf.core.data import Port
from kerf.data_sources.binding import bind
from kerf.data_sources.options import DataOptions
from tests.data_sources.reading import loaded, rows

X = np.arange(40.0)[:, None]
Y = np.arange(40) % 2
W = X[:, 0] / 4
INPUTS = [Port("x", (1,), "float32")]
OUTPUTS = [Port("kind", (2,), "float32"), Port("tags", (3, 5), "float32")]
LABELS = {"kind": Y, "tags": np.zeros((40, 3))}


class Triples(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index::4], Y[index::4], W[index::4]


def first_batch(source):
    return bind(loaded(source), INPUTS, OUTPUTS, DataOptions()).train.take(slice(None))


def test_each_weight_stays_with_its_sample_from_any_source(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, w_train=W)
    stream = tf.data.Dataset.from_tensor_slices((X, Y, W)).shuffle(40).batch(7)
    for source in ((X, Y, W), tmp_path / "d.npz", stream, Triples()):
        assert rows(source) == np.column_stack([X, Y, W]).tolist()


def test_only_the_splits_that_were_given_weights_have_them():
    data = loaded({"train": (X[:30], Y[:30], W[:30]), "test": (X[30:], Y[30:])})
    assert [len(split.take(slice(2)).weights) for split in vars(data).values()] == [1, 1, 0]


def test_one_array_weights_every_output():
    batch = first_batch((X, LABELS, W[:, None]))
    np.testing.assert_array_equal(batch.weights, [batch.inputs[0][:, 0] / 4] * 2)


@pytest.mark.parametrize("form", [lambda w: {"tags": w}, lambda w: [None, w]])
def test_weights_may_go_by_position_and_leave_an_output_out(form):
    batch = first_batch((X, LABELS, form(X * [1, 2, 3])))
    np.testing.assert_array_equal(batch.weights[0], np.ones(len(batch.inputs[0])))
    np.testing.assert_array_equal(batch.weights[1], batch.inputs[0] * [1, 2, 3])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (W[:-1], "w_train must have one row for each sample"),
        (W - 1, "a negative weight in row 0"),
        (W * 0, "a weight of zero"),
        ({"tags": np.ones((40, 4))}, r"shape \(4,\), which doesn't fit the model's output 'tags'"),
        ({"tag": W}, "Name the arrays w_train_kind, w_train_tags"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(kerf.KerfError, match=message):
        first_batch((X, LABELS, weights))
