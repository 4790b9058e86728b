import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kerf
from kerf.stages.inputs import digests
from tests.helpers import chain, job_for, noise

X, Y = noise(60, 2), np.arange(60) % 2
TABLE = pd.DataFrame({"b": X[:, 1], "kind": Y, "a": X[:, 0]})
FEATURES = TABLE[["b", "a"]]


def by_columns():
    inputs = [keras.Input((1,), name=name) for name in "ab"]
    return keras.Model(inputs, layers.Dense(2, "softmax")(layers.Concatenate()(inputs)))


FORMS = {
    "one frame": lambda rows: TABLE[rows],
    "two frames": lambda rows: (FEATURES[rows], TABLE.kind[rows]),
    "matrix": lambda rows: (FEATURES[rows].to_numpy(), Y[rows]),
    "whole matrix": lambda rows: TABLE[rows].to_numpy(),
    "list": lambda rows: ([X[rows, 0], X[rows, 1]], Y[rows]),
    "dict": lambda rows: ({"b": X[rows, 1], "a": X[rows, 0]}, Y[rows]),
}


@pytest.mark.parametrize(
    ("inputs", "train", "test"),
    [
        (1, "one frame", "matrix"),
        (1, "one frame", "whole matrix"),
        (1, "matrix", "two frames"),
        (2, "one frame", "matrix"),
        (2, "two frames", "list"),
        (2, "list", "one frame"),
        (2, "list", "dict"),
    ],
)
def test_splits_in_different_forms_feed_the_same_inputs(inputs, train, test):
    model = by_columns() if inputs == 2 else chain((2,), layers.Dense(2, "softmax"))
    data = {"train": FORMS[train](slice(40)), "test": FORMS[test](slice(40, 60))}
    batch = job_for(model, data, label_column=("kind",)).data.test.take(slice(None))
    np.testing.assert_array_equal(np.hstack(batch.inputs), X[40:] if inputs == 2 else X[40:, ::-1])
    np.testing.assert_array_equal(batch.labels[0], Y[40:])


def test_a_matrix_that_fits_no_table_is_refused():
    data = {"train": (FEATURES, Y), "test": (noise(9, 3), Y[:9])}
    with pytest.raises(kerf.KerfError, match=r"x_test has 1 array.*x_train 2 array\(s\) \(a, b\)"):
        job_for(by_columns(), data)


def test_a_tables_text_gets_the_spaces_that_the_vocabulary_has(tmp_path):
    (table := tmp_path / "t.csv").write_text("age, job\n" + "1, Sales\n2, Crafts\n3, New\n" * 9)
    jobs = []
    for words in ([" Sales", "Crafts"], ["Sales"]):
        job = keras.Input((1,), dtype="string", name="job")
        code = layers.StringLookup(vocabulary=words, output_mode="one_hot")(job)
        jobs.append(job_for(keras.Model(job, layers.Dense(2)(code)), table))
    (read,) = jobs[0].data.train.take(slice(None)).inputs
    assert set(read.flat) == {b" Sales", b"Crafts", b"New"}
    assert digests(jobs[0])["dataset"] == digests(jobs[1])["dataset"]
