import numpy as np
import pytest

from kerf.core.patterns import Unstructured, parse_pattern
from kerf.recovery.masks import share_pruned
from kerf.refit.admm import Pruner
from kerf.refit.statistics import Statistics
from kerf.utils.tfmot import load_tfmot
from tests.helpers import noise

SCORES = np.array([[[1, 8], [7, 2], [3, 6], [9, 4]]], dtype=float)


@pytest.mark.parametrize(
    ("pattern", "zeros", "kept"),
    [
        ("unstructured", 3, [[0, 1], [1, 0], [0, 1], [1, 1]]),
        ("2:4", 4, [[0, 1], [1, 0], [0, 1], [1, 0]]),
        ("2:4", 1, [[0, 1], [1, 1], [1, 1], [1, 1]]),
        ("2x1", 3, [[0, 0], [0, 0], [1, 1], [1, 1]]),
        ("3x2", 1, [[0, 0], [0, 0], [0, 0], [1, 1]]),
    ],
)
def test_masks_match_those_written_by_hand(pattern, zeros, kept):
    np.testing.assert_array_equal(parse_pattern(pattern).keep(SCORES, zeros)[0], kept)


def test_equal_scores_give_no_more_zeros_than_are_asked_for():
    assert np.count_nonzero(Unstructured().keep(np.ones((1, 4, 5)), 7)) == 13


def test_the_refit_is_the_least_squares_optimum_on_its_mask_and_beats_magnitude():
    x, weights = noise(500, 12) @ noise(12, 12, seed=1), noise(1, 12, 5, seed=2)
    statistics = Statistics([(x.T @ x / 500)[None]], np.zeros((1, 12)), np.ones((1, 5), "f"))
    pruned, mask = Pruner(weights, statistics, Unstructured()).prune(30, 90)
    assert (pruned == 0).sum() == 30
    for column, kept in enumerate(mask[0].T):
        best = np.linalg.lstsq(x[:, kept], x @ weights[0, :, column], rcond=None)[0]
        np.testing.assert_allclose(pruned[0, kept, column], best, atol=0.02)
    by_magnitude = weights * Unstructured().keep(np.abs(weights), 30).numpy()
    assert statistics.error(pruned, weights) < 0.6 * statistics.error(by_magnitude, weights)


def test_the_gradual_schedule_is_tfmots_quadratic_one():
    decay = load_tfmot().sparsity.keras.PolynomialDecay(0.0, 0.5, 0, 979, power=2, frequency=1)
    assert len({float(share_pruned(float(step), 1400.0)) for step in range(1, 1400, 9)}) == 13
    for step in (0, 246, 491, 981, 1400):
        share = float(share_pruned(np.float32(step), np.float32(1400)))
        assert share == pytest.approx(2 * float(decay(step)[1]), abs=3e-3)
