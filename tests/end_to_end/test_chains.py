import numpy as np
import pytest

import kerf
from kerf.config import flags
from kerf.config.settings import Settings
from tests.helpers import quick, same_weights, zero_share

ALL = "channel-pruned,weight-sparse,uniform-quant"


def test_each_stage_keeps_what_the_earlier_ones_won(convnet, digits, tmp_path):
    budgets = {"keep_flops": 0.6, "sparsity": 0.6, "weight_bits": 6}
    files = {"exports": "packed", "output_dir": tmp_path}
    result = quick(convnet, digits, learner=ALL, finetune_steps=40, **budgets, **files)
    report, model = result.report, kerf.load(tmp_path)
    assert [stage.learner for stage in result.plan.stages] == ALL.split(",")
    assert report["after"]["flops"] <= 0.6 * report["before"]["flops"]
    assert 0.6 <= zero_share(model) < 0.65
    assert len(np.unique(model.get_layer("digit").kernel.numpy()[:, 0])) <= 64
    assert report["recovery"]["steps"] == 40
    assert report["files"]["packed"]["metric"] > 0.85
    again = quick(convnet, digits, plan=tmp_path, finetune_steps=40)
    assert same_weights(again.model, model)


@pytest.mark.parametrize("learner", ["uniform-quant", "non-uniform-quant"])
def test_a_sparse_models_zeros_survive_rounding_and_training(learner, convnet, digits):
    sparse = quick(convnet, digits, sparsity=0.7).model
    # So few calibration samples leave training much to win back, and it isn't undone.
    given = {"weight_bits": 2, "calibration_samples": 4, "finetune_steps": 40}
    result = quick(sparse, digits, learner=learner, **given)
    assert result.report["recovery"]["kept"]
    for name in ("inner", "outer", "digit"):
        before, after = (model.get_layer(name).kernel.numpy() for model in (sparse, result.model))
        assert not after[before == 0].any() and not np.signbit(after[before == 0]).any()
        assert len(np.unique(after[..., 0])) <= 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("uniform-quant,weight-sparse", "Give --learner weight-sparse,uniform-quant."),
        ("weight-sparse,mixed-quant,channel", "channel-pruned,weight-sparse,mixed-quant."),
        ("uniform-quant,mixed-quant", "Keep one"),
        ("weight-sparse,weight-sparse", "Keep one"),
        ("auto,uniform-quant", "Give it alone"),
    ],
)
def test_an_order_that_makes_no_sense_is_refused_with_the_right_one(given, message):
    with pytest.raises(kerf.KerfError, match=message):
        kerf.compress(learner=given)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("weight-sparse --ws_prune_ratio=0.9", {"learner": "weight-sparse", "sparsity": 0.9}),
        ("channel --cp_preserve_ratio=0.3", {"learner": "channel-pruned", "keep_flops": 0.3}),
        ("uniform --uql_weight_bits=4", {"learner": "uniform-quant", "weight_bits": 4}),
        ("uniform --uql_equivalent_bits=3", {"learner": "mixed-quant", "average_bits": 3}),
        ("non-uniform --nuql_weight_bits=2", {"learner": "non-uniform-quant", "weight_bits": 2}),
    ],
)
def test_pocketflows_names_mean_kerfs(theirs, ours):
    assert flags.parse(["--learner", *theirs.split()]) == Settings(**ours)


def test_keywords_take_aliases_and_a_list_but_not_two_values():
    given = {"learner": ["channel", " uniform"], "cp_preserve_ratio": 0.5}
    wanted = Settings(learner="channel-pruned,uniform-quant", keep_flops=0.5)
    assert Settings.from_keywords(given) == wanted
    with pytest.raises(kerf.KerfError, match="two values"):
        Settings.from_keywords({**given, "keep_flops": 0.4})
