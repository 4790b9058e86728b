import numpy as np
import pytest
from keras import layers

from kerf.core.execution import Execution
from kerf.core.patterns import Unstructured
from kerf.refit import calibration, statistics
from kerf.refit.admm import Pruner
from kerf.refit.calibration import Calibration
from kerf.refit.elimination import Reader, eliminate, lasso_order, without_rows
from kerf.refit.gptq import gptq
from kerf.refit.statistics import Moments, Statistics
from tests.helpers import chain, job_for, noise


def summed(rows, targets=None, **options):
    moments = Moments(rows.shape[-1], **options)
    for part in np.array_split(np.arange(rows.shape[1]), 5):
        moments.add(rows[:, part], None if targets is None else targets[:, part])
    return moments


@pytest.mark.parametrize("centred", [False, True])
def test_moments_summed_in_batches_are_those_of_all_rows(centred):
    rows, targets = noise(2, 500, 6) @ noise(6, 6, seed=1) + 3, noise(2, 500, 4, seed=2) + 1
    moments = summed(rows, targets, centred=centred)
    found, (target_mean, cross) = moments.statistics(np.ones((2, 4))), moments.targets()
    x, y = (each - centred * each.mean(axis=1, keepdims=True) for each in (rows, targets))
    wanted, apart = np.einsum("gni,gnj->gij", x, x) / 500, ~np.eye(6, dtype=bool)
    np.testing.assert_allclose(found.hessian[0][:, apart], wanted[:, apart], atol=1e-4)
    damping = found.diagonal / np.einsum("gii->gi", wanted) - 1
    assert damping.min() > 0.003 and damping.max() < 0.02
    np.testing.assert_allclose(found.mean, centred * rows.mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(target_mean, centred * targets.mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(cross, np.einsum("gni,gno->gio", x, y) / 500, atol=1e-4)
    diagonal = summed(rows, centred=centred, only_diagonal=True).statistics(np.ones((2, 4)))
    np.testing.assert_allclose(diagonal.diagonal, found.diagonal, rtol=1e-4)


def test_a_scaled_row_has_the_weight_of_its_scale_squared():
    rows, targets = noise(1, 4, 3) + 2, noise(1, 4, 2, seed=1)
    repeated, scaled = Moments(3, centred=True), Moments(3, centred=True)
    repeated.add(rows[:, [0, 0, 0, 0, 1, 2]], targets[:, [0, 0, 0, 0, 1, 2]])
    rows[:, 3] = np.inf
    scaled.add(rows, targets, np.array([2, 1, 1, 0], np.float32))
    ours, wanted = (each.statistics(np.ones((1, 2))) for each in (scaled, repeated))
    np.testing.assert_allclose(ours.hessian[0], wanted.hessian[0], atol=1e-5)
    np.testing.assert_allclose(ours.mean, wanted.mean, atol=1e-5)
    np.testing.assert_allclose(scaled.targets()[1], repeated.targets()[1], atol=1e-5)


def test_a_wide_hessian_is_summed_and_solved_in_quarters():
    rows, right = noise(1, 2000, 801) + noise(1, 2000, 1, seed=1), noise(1, 801, 3, seed=2)
    found = summed(rows, centred=False).statistics(np.ones((1, 3)))
    (hessian,), apart = found.hessian[0].astype(float), ~np.eye(801, dtype=bool)
    np.testing.assert_allclose(hessian[apart], (rows[0].T @ rows[0] / 2000)[apart], atol=1e-4)
    np.testing.assert_allclose(found.solve(right)[0], np.linalg.solve(hessian, right[0]), atol=1e-3)
    np.testing.assert_allclose(found.inverse[0][0], np.linalg.inv(hessian), atol=1e-3)


def test_calibration_gives_the_covariance_even_far_from_zero():
    x = noise(400, 3) @ noise(3, 3, seed=1) + 1000
    job = job_for(chain((3,), layers.Dense(2, name="only")), x, calibration_samples=400)
    found = Calibration(job, Execution())["only/kernel"]
    seen = job.data.train.take(slice(None)).inputs[0]
    np.testing.assert_allclose(found.mean[0], seen.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(found.hessian[0][0], np.cov(seen.T), rtol=0.03, atol=0.01)


def test_an_output_that_later_layers_ignore_has_the_least_importance():
    model = chain((4,), layers.Dense(3, name="first"), layers.Dense(1, name="second"))
    model.layers[1].kernel.assign([[2.0], [1.0], [0.0]])
    found = Calibration(job_for(model, noise(300, 4)), Execution())["first/kernel"]
    # The gradients are in the ratio 2 : 1 : 0, the mean is 1, and the floor is 0.05.
    np.testing.assert_allclose(found.importance[0], np.array([2.4, 0.6, 0]) + 0.05, rtol=1e-4)


def test_calibration_by_blocks_gives_what_one_pass_does(monkeypatch):
    model = chain((100, 6), *(layers.Dense(6, "tanh") for _ in range(3)))
    job = job_for(model, noise(200, 100, 6))  # That is more rows than are taken.
    whole = Calibration(job, Execution())
    monkeypatch.setattr(calibration, "BLOCK_BYTES", 2 * 4 * 6 * 6)
    blocks = Calibration(job, Execution())
    for path in (kernel.path for kernel in reversed(job.kernels)):
        np.testing.assert_array_equal(blocks[path].hessian[0], whole[path].hessian[0])
        np.testing.assert_array_equal(blocks[path].importance, whole[path].importance)
        np.testing.assert_allclose(blocks.diagonals[path].diagonal, whole[path].diagonal, rtol=1e-4)


def test_every_solver_treats_a_wide_hessians_blocks_as_one_block_diagonal_matrix(monkeypatch):
    monkeypatch.setattr(statistics, "WIDEST", 5)
    rows, matrix = noise(1, 300, 12) @ noise(12, 12, seed=1), noise(1, 12, 5, seed=2)
    split = summed(rows, centred=False).statistics(np.ones((1, 5), np.float32))
    assert [block.shape[-1] for block in split.hessian] == [4, 4, 4]
    dense = np.zeros((1, 12, 12), np.float32)
    for block, span in zip(split.hessian, split.spans, strict=True):
        dense[:, span, span] = block
    whole, kept = Statistics([dense], split.mean, split.importance), np.array([0, 2, 9, 10])
    for solve in (
        lambda s: s.energy(matrix),
        lambda s: s.of_inputs(kept).energy(matrix[:, kept]),
        lambda s: Pruner(matrix, s, Unstructured()).prune(30, 20)[0],
        lambda s: gptq(matrix, s, np.full((1, 1, 1), 0.5), np.arange(-4, 4), 2).integers,
        lambda s: without_rows(matrix, s, kept),
        lambda s: eliminate([Reader(matrix, s, np.arange(12).reshape(2, 6).T)], 6)[1],
        lambda s: eliminate([Reader(matrix, s, np.arange(12).reshape(12, 1))], 12)[1],
        lambda s: lasso_order([Reader(matrix, s, np.arange(12).reshape(2, 6).T)], 6),
    ):
        np.testing.assert_allclose(solve(split), solve(whole), rtol=1e-3, atol=1e-4)
