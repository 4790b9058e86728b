"""Each step of these series is a distinct number, so two windows overlap if they share one."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view

from kerf.data_sources.windows import find_series
from kerf.stages.inputs import digests
from kerf.utils.console import Console
from tests.data_sources.reading import loaded
from tests.helpers import chain, job_for, noise

RANDOM = np.random.default_rng(0)


def windows(steps, length=12, stride=1, start=0):
    return sliding_window_view(np.arange(start, start + steps, dtype="float32"), length)[::stride]


def steps_of(data):
    return [np.unique(split.take(slice(None)).inputs[0]) for split in vars(data).values()]


def stream(shuffle, stride=1):
    series = np.arange(900, dtype="float32")[:, None]
    return keras.utils.timeseries_dataset_from_array(
        series, series[12:, 0], 12, stride, shuffle=shuffle, batch_size=256
    )


SOURCES = {
    "in order": lambda: windows(900),
    "shuffled": lambda: RANDOM.permutation(windows(900))[..., None],
    "half overlap": lambda: RANDOM.permutation(windows(9000, 16, 8)),
    "some missing": lambda: RANDOM.permutation(windows(900, 24))[:700],
    "channels first": lambda: np.stack([windows(900), windows(900) + 0.5], axis=1),
    "beside a table": lambda: {"x_train": {"a": windows(900), "b": noise(889, 20)}},
    "stream": lambda: stream(False, 3),
    "shuffled stream": lambda: stream(True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_end_of_a_series_is_held_out_and_no_step_is_in_two_splits(source):
    data = loaded(SOURCES[source]())
    train, validation, test = steps_of(data)
    assert train.max() < validation.min() < validation.max() < test.min()
    assert len(data.train) > 2 * len(data.test) > 100


def test_each_long_series_gives_its_end_and_short_ones_are_held_out_whole():
    long = [windows(400, start=1000 * number) for number in range(3)]
    short = [windows(20, start=1000 * number) for number in range(3, 63)]
    train, validation, test = steps_of(loaded(RANDOM.permutation(np.concatenate(long + short))))
    assert len(np.unique([*train, *validation, *test])) == len(train) + len(validation) + len(test)
    assert {399, 1399, 2399} <= set(test) and {0, 1000, 2000} <= set(train)
    whole = np.bincount(test.astype(int) // 1000)[3:] == 20
    assert whole.sum() in (11, 12)


def test_windows_of_a_few_values_are_known_by_their_order():
    x = sliding_window_view(RANDOM.integers(8, size=3000), 4)
    assert loaded(x).test.rows.tolist() == list(range(2398, 2997))


def test_a_shuffled_stream_is_cut_the_same_each_time():
    first, second = (loaded(stream(True)).validation.take(slice(None)).inputs for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_a_series_too_short_for_a_gap_is_cut_in_time_with_a_warning():
    console = Console(quiet=True)
    data = loaded(windows(100, 60), console=console)
    assert data.train.rows.max() < data.validation.rows.min() < data.test.rows.min()
    assert "too short" in console.warnings[0]


@pytest.mark.parametrize(
    "x",
    [
        noise(500, 12, 3),
        *(RANDOM.integers(2, size=(1000, width)) for width in (4, 8, 11, 14, 20)),
        np.eye(30)[RANDOM.integers(30, size=500)],
        np.pad(noise(300, 4, 8), [(0, 0), (6, 6), (0, 0)]),
        np.sort(RANDOM.integers(9, size=(500, 6)), axis=0),
        windows(6000, 12, 12),
    ],
)
def test_other_data_is_not_taken_for_windows(x):
    assert (
        find_series(loaded({"x_train": x, "x_val": x[:1] + 99, "x_test": x[:1] - 99}).train) is None
    )


def test_windows_keep_the_digest_that_earlier_releases_stored():
    x = windows(300)
    job = job_for(chain((12,), layers.Dense(1)), (x, x[:, -1] + 1), input_scale=1)
    assert digests(job)["dataset"] == "6bdb9cbcb059aa80f023299f"
