import gzip
import struct

import numpy as np
import pytest
from keras import layers

import kerf
from kerf.core.data import Port
from kerf.data_sources.augment import Augmentation
from kerf.data_sources.binding import bind
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.utils.console import Console
from tests.data_sources.reading import loaded, x_and_y
from tests.helpers import chain, job_for, noise

X = np.arange(300, dtype=np.float32)[:, None]


def values(samples):
    return set(samples.take(slice(None)).inputs[0].ravel())


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X},
        {"X_train": X[:200], "X_test": X[200:]},
        {"x_train": X[:200], "x_val": X[200:], "x_test": X[200:]},
        {"x_train": X, "x_valid": X[150:250], "x_test": X[200:]},
    ],
)
def test_the_splits_never_overlap_and_lose_nothing(arrays):
    parts = [values(split) for split in vars(load_data(arrays, DataOptions(), Console())).values()]
    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts)) == 300


def test_idx_files_are_read_from_a_folder(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
    for stem, part in (("train", images[:30]), ("t10k", images[30:])):
        for name, array in (("images-idx3", part), ("labels-idx1", part[:, 0, 0] % 10)):
            head = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape)
            (tmp_path / f"{stem}-{name}-ubyte.gz").write_bytes(
                gzip.compress(head + array.tobytes())
            )
    x, y = x_and_y(loaded("fashion-mnist", data_dir=tmp_path).test)
    np.testing.assert_array_equal(x[..., 0], images[30:])
    np.testing.assert_array_equal(y, images[30:, 0, 0] % 10)


def test_cifar_binary_files_are_read_from_a_folder(tmp_path):
    records = np.random.default_rng(0).integers(10, size=(6, 4, 3073), dtype=np.uint8)
    for name, part in zip(
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], records, strict=True
    ):
        part.tofile(tmp_path / f"{name}.bin")
    x, y = x_and_y(loaded("cifar10", data_dir=tmp_path).test)
    assert (y[2], x[2, 5, 7, 1]) == (records[5, 2, 0], records[5, 2, 1 + 1024 + 5 * 32 + 7])


def test_values_reach_the_model_unscaled_unless_asked():
    model, pixels = chain((1,), layers.Dense(2)), np.arange(100, dtype=np.uint8)
    plain = values(job_for(model, pixels).data.test)
    scaled = values(job_for(model, pixels, input_scale=0.5, input_offset=-1).data.test)
    assert plain <= set(range(100))
    assert scaled == {value / 2 - 1 for value in plain}


def test_labels_in_any_form_give_the_same_accuracy(convnet, digits):
    x, y = digits
    for labels in (y, y[:, None], y.astype(float), np.eye(10)[y]):
        job = job_for(
            convnet,
            {
                "x_train": x[:99, ..., 0],
                "y_train": labels[:99],
                "x_test": x[99:],
                "y_test": labels[99:],
            },
        )
        by_hand = np.mean(np.argmax(convnet(x[99:]), -1) == y[99:])
        assert job.evaluate(job.net, job.data.test, "") == pytest.approx(by_hand)


@pytest.mark.parametrize(
    ("units", "activation", "labels", "kind"),
    [
        (3, "softmax", np.arange(60) % 3, "PROBABILITIES"),
        (3, None, np.arange(60) % 3, "LOGITS"),
        (3, None, np.eye(3)[np.arange(60) % 3], "LOGITS"),
        (1, "sigmoid", np.arange(60) % 2, "BINARY_PROBABILITIES"),
        (1, None, np.arange(60) % 2, "BINARY_LOGITS"),
        (1, None, np.arange(60), "VALUES"),
    ],
)
def test_the_meaning_of_the_outputs_is_inferred(units, activation, labels, kind):
    job = job_for(chain((4,), layers.Dense(units, activation)), (noise(60, 4), labels))
    assert job.task.heads[0].kind.name == kind


def test_augmentation_only_moves_and_mirrors():
    images = np.zeros((300, 16, 16, 1))
    images[:, 8, 4] = 1
    moved = Augmentation(crop=True, flip=True)(images, np.random.default_rng(0))
    _, rows, columns, _ = np.nonzero(moved)
    assert len(rows) == 300
    assert (set(rows), set(columns)) == ({6, 7, 8, 9, 10}, {2, 3, 4, 5, 6, 9, 10, 11, 12, 13})


@pytest.mark.parametrize(
    ("shape", "spread"), [((2, 2, 3), (3,)), ((3, 2, 2), (3, 1, 1)), ((3, 3, 3), (3,))]
)
def test_each_channel_may_have_its_own_scale_and_offset(shape, spread):
    x = np.random.default_rng(0).integers(256, size=(20, *shape), dtype=np.uint8)
    options = DataOptions(input_scale=(1.0, 0.5, 2.0), input_offset=(0.0, -1.0, 8.0))
    test = bind(loaded(x), [Port("x", shape, "float32")], [], options).test
    by_hand = x[test.rows] * np.reshape([1, 0.5, 2], spread) + np.reshape([0, -1, 8], spread)
    np.testing.assert_array_equal(test.take(slice(None)).inputs[0], by_hand)
    with pytest.raises(kerf.KerfError, match="one for each channel of a float input; got 4"):
        bind(loaded(x), [Port("x", shape, "float32")], [], DataOptions(input_scale=(1, 2, 3, 4)))
