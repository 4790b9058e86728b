import itertools

import numpy as np
import pytest

from kerf.core.ranges import Histogram, affine
from kerf.learners.quantization.codebooks import fit_codebook, weighted_k_means
from kerf.learners.quantization.grids import fit_grid
from kerf.recovery.levels import Codebook
from kerf.refit.gptq import gptq
from kerf.refit.statistics import Statistics
from tests.helpers import noise


def problem(inputs=80, outputs=12, groups=2):
    x = noise(groups, 600, inputs) @ (np.eye(inputs) + 0.4 * noise(inputs, inputs, seed=1))
    hessian = (x.transpose(0, 2, 1) @ x / 600 + 0.01 * np.eye(inputs)).astype(np.float32)
    ones = np.ones((groups, outputs), np.float32)
    return noise(groups, inputs, outputs, seed=2), Statistics([hessian], 0 * hessian[:, 0], ones)


def test_error_feedback_is_the_brain_surgeon_update_one_input_at_a_time():
    matrix, statistics = problem(groups=1)
    weights, wanted = matrix[0].astype(float), np.zeros(matrix.shape[1:])
    left = list(np.argsort(-statistics.diagonal[0]))
    while left:
        inverse = np.linalg.inv(statistics.hessian[0][0][np.ix_(left, left)].astype(float))
        row = left[0]
        wanted[row] = np.clip(np.rint(weights[row] / 0.5), -8, 7)
        weights[left] -= np.outer(inverse[0] / inverse[0, 0], weights[row] - 0.5 * wanted[row])
        left.pop(0)
    got = gptq(matrix, statistics, np.full((1, 1, 1), 0.5), np.arange(-8, 8))
    assert np.mean(got.integers[0] == wanted) > 0.99


def test_each_refinement_lowers_the_output_error():
    matrix, statistics = problem()
    allowed = np.arange(-4, 4)
    scales = np.abs(matrix).max(axis=1, keepdims=True) / 3
    candidates = [
        np.rint(matrix / scales) * scales,
        gptq(matrix, statistics, scales, allowed).matrix(),
        gptq(matrix, statistics, scales, allowed, sweeps=3).matrix(),
        fit_grid(matrix, statistics, 3, 80, work=1e10).matrix(),
    ]
    errors = [statistics.error(candidate, matrix) for candidate in candidates]
    assert all(later < earlier for earlier, later in itertools.pairwise(errors))
    assert errors[-1] < 0.5 * errors[0]


def test_a_channel_of_zeros_gets_zeros_and_a_usable_scale():
    matrix, statistics = problem()
    matrix[:, :, 3] = 0
    found = fit_grid(matrix, statistics, 4, 80, work=1e10)
    assert not found.integers[:, :, 3].any()
    assert np.isfinite(found.scales).all() and found.scales.min() > 1e-9


def test_k_means_finds_the_known_optimum_for_a_gaussian():
    # Max (1960): four levels at 0.4528 and 1.510.
    centres = weighted_k_means(noise(200_000), np.ones(200_000), 4)
    np.testing.assert_allclose(centres, [-1.510, -0.4528, 0.4528, 1.510], atol=0.02)


def test_a_codebook_stores_the_values_that_it_trained_with():
    rng = np.random.default_rng(0)
    book = Codebook(8, 0.25, has_zero=False).holding(rng.uniform(-150, 150, 8))
    weight = np.arange(-200, 200, 0.5, dtype=np.float32).reshape(-1, 8) / 4  # Ties among them.
    np.testing.assert_allclose(book.project(weight), book.forward(weight), atol=1e-5)
    assert len(np.unique(book.project(weight))) > 4


def test_a_codebook_beats_one_grid_on_heavy_tails():
    matrix, statistics = problem()
    matrix = matrix**3
    book = fit_codebook(matrix, statistics, 3, work=1e10).matrix()
    grid = fit_grid(matrix, statistics, 3, 0, work=1e10).matrix()
    assert len(np.unique(book)) <= 8
    assert statistics.error(book, matrix) < 0.8 * statistics.error(grid, matrix)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e5])
def test_the_range_of_an_activation_is_near_the_best_by_brute_force(scale):
    values = scale * np.maximum(noise(100_000), 0) ** 2

    def error(high):
        scale = affine(0, high)[0]
        return np.square(np.clip(np.rint(values / scale), 0, 255) * scale - values).sum()

    histogram = Histogram()
    for part in np.split(values, 4):
        histogram.add(part)
    low, high = histogram.best_range()
    assert low == 0
    assert error(high) < 1.1 * min(map(error, np.linspace(0.2, 1, 40) * values.max()))


@pytest.mark.parametrize("run", [80, 16])
def test_a_wide_matrix_rounds_in_parts_as_it_would_whole(run, monkeypatch):
    matrix, statistics = problem(outputs=13)
    whole = fit_grid(matrix, statistics, 4, run, 0, keep=matrix > -1)
    monkeypatch.setattr("kerf.learners.quantization.grids._AT_ONCE", 600)
    parts = fit_grid(matrix, statistics, 4, run, 0, keep=matrix > -1)
    np.testing.assert_allclose(parts.matrix(), whole.matrix(), atol=1e-6)
