"""Dense layers whose zeros come in blocks get LiteRT's sparse kernel."""

import numpy as np
import pytest
from keras import layers

from kerf.core.workload import Workload
from kerf.targets.checking import write_checked
from kerf.targets.deployment import Deployment
from kerf.targets.litert import LiteRT
from kerf.targets.litert.integer.blocks import is_worth_skipping
from kerf.targets.litert.workloads import in_litert
from tests.helpers import chain, chain_for, noise, randomised
from tests.targets.exporting import net_of, rounded


def test_blocks_of_zeros_are_left_out_of_the_file_and_its_answers_stay_right(tmp_path):
    stack = [layers.Dense(200, "relu", name="whole"), layers.Dense(160, name="ragged")]
    net, x = net_of(randomised(chain((3, 256), *stack, layers.Dense(4))), noise(40, 3, 256))
    for name in ("whole", "ragged"):
        inputs, outputs = (kernel := net.weights[f"{name}/kernel"]).shape
        kept = np.random.default_rng(0).random((-(-inputs // 16), outputs)) < 0.15
        kernel.assign(kernel * np.repeat(kept, 16, axis=0)[:inputs])
    predict, error, written = write_checked(LiteRT(), net, tmp_path, x, rounded(net, 8, x))
    assert written.figures["kernel_types"] == {"int8 blocks": 2, "int8": 1} and error < 0.03
    assert (tmp_path / "model.tflite").stat().st_size < 0.3 * net.model.count_params()
    np.testing.assert_allclose(predict([x[0][:1]])[0], predict(x)[0][:1], atol=1e-6)


def test_only_a_kernel_that_the_sparse_op_can_hold_and_speed_up_gets_it():
    values = np.zeros((10, 4096), np.int8)
    assert not is_worth_skipping(values)
    values[0, : 255 * 16] = 1
    assert is_worth_skipping(values)
    assert not is_worth_skipping(np.tile(values[:1], (10, 1)))
    assert not is_worth_skipping(np.pad(values, [(0, 0), (0, 16)]))
    values[0] = 1
    assert not is_worth_skipping(values)


def test_the_sparse_op_can_be_timed_by_itself():
    invoke = in_litert(Workload(False, 2, 1, 200, 8, bits=8, block_density=0.5), 1, 1)
    invoke()
    sums = invoke.__self__.get_tensor(invoke.__self__.get_output_details()[0]["index"])
    assert sums.shape == (2, 8) and 0 < sums.mean() < 200


@pytest.mark.parametrize("pays", [True, False])
def test_auto_prunes_in_blocks_only_where_the_timings_say_so(monkeypatch, pays):
    def milliseconds(_, loads):
        factors = (load.block_density if pays and load.inputs == 256 else 1 for load in loads)
        return [x.inputs * x.outputs * each for x, each in zip(loads, factors, strict=True)]

    monkeypatch.setattr(Deployment, "milliseconds", milliseconds)
    monkeypatch.setattr(Deployment, "original_milliseconds", lambda _: 0.0)
    monkeypatch.setattr(Deployment, "measured_share", lambda *_: None)
    model = chain((256,), layers.Dense(128, "relu", name="wide"), layers.Dense(8, name="last"))
    run = chain_for(model, noise(200, 256), learner="auto", keep_latency=0.1)
    result = run.run()
    stages = {stage.learner: stage for stage in result.plan.stages}
    assert ("weight-sparse" in stages) == pays
    if pays:
        assert stages["weight-sparse"].options["sparsity_pattern"] == "16x1"
        assert list(stages["weight-sparse"].levels) == ["wide"]
        weights = result.compressed.quantized(run.job).weights
        assert is_worth_skipping(weights["wide/kernel"].values.T)
