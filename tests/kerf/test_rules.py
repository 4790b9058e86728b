"""Every learner and search keeps to the user's rules, and a plan may be a dict of patterns."""

import json

import numpy as np
import pytest
from keras import layers

from kerf.config.checks import UserObjects, resolve
from kerf.config.settings import Settings
from kerf.core import rules
from kerf.core.errors import KerfError
from kerf.stages.inputs import load_inputs
from kerf.targets.litert.integer.flatbuffer import File, Type
from kerf.utils.console import Console
from tests.helpers import chain_for, quick, same_weights


def planned(model, data, given, **flags):
    """Return the first stage's levels, with no refit."""
    run = chain_for(model, data, rules=json.dumps(given), **flags)
    return run.first.within_rules(run.plan(run.first)[0]), run


def test_two_rules_give_the_ends_8_bits_and_the_run_folder_keeps_them(convnet, digits, tmp_path):
    given = [{"layers": ["stem", "digit"], "bits": 8}, {"layers": "*", "bits": 4}]
    given.append({"layers": "inner", "float_activations": True})
    result = quick(convnet, digits, learner="uniform-quant", rules=given, output_dir=tmp_path)
    assert result.plan.stages[0].levels == {"stem": 8, "inner": 4, "outer": 4, "digit": 8}
    assert json.loads(rules.as_text(str(tmp_path / "rules.json"))) == given
    assert json.dumps(given) in (tmp_path / "flags.txt").read_text()
    file = File((tmp_path / "model.tflite").read_bytes())
    graph = file.model.subgraphs[0]
    convolutions = [op for op in graph.operators if file.name(op) == "CONV_2D"]
    inner = [graph.tensors[tensor].type for tensor in convolutions[1].inputs]
    assert inner == [Type.FLOAT32] * 3
    assert "--rules" in str(result.report["files"]["litert"]["float_ops"])

    again = quick(convnet, digits, plan=result.plan)
    patterns = quick(convnet, digits, learner="uniform-quant", plan={"*er": 4, "*": 8})
    assert same_weights(again.model, result.model) and same_weights(patterns.model, result.model)


@pytest.mark.parametrize("search", ["ddpg", "global", "sensitivity", "random"])
def test_a_search_meets_the_budget_within_floors_and_ceilings(convnet, digits, search):
    given = [
        {"layers": "stem", "sparsity": 0.1},
        {"layers": "inner", "min_sparsity": 0.9},
        {"type": "Dense", "max_sparsity": 0.6},
    ]
    levels, _ = planned(convnet, digits, given, sparsity=0.75, search=search, rollouts=8)
    assert levels["stem"] == 0.1 and levels["inner"] >= 0.9 and levels["digit"] <= 0.6
    sizes = {name: np.prod(convnet.get_layer(name).kernel.shape) for name in levels}
    assert np.average([*levels.values()], weights=[*sizes.values()]) >= 0.75


def test_channels_and_the_joint_search_keep_to_rules(convnet, digits):
    given = [{"layers": "outer", "min_channels": 16}, {"layers": "inner", "max_channels": 6}]
    levels, _ = planned(convnet, digits, given, learner="channel-pruned", keep_flops=0.6)
    assert levels["inner"] <= 6 and sorted(levels.values())[-1] == 16
    given = [{"layers": "digit", "min_bits": 8}, {"layers": "stem", "skip": True}]
    flags = {"learner": "auto", "max_bytes": 6000, "deploy": "packed"}
    done = chain_for(convnet, digits, rules=json.dumps(given), **flags).run()
    bits = done.plan.stages[-1].levels
    assert bits["digit"] == 8 and "stem" not in bits


@pytest.mark.parametrize(
    ("given", "flags", "message"),
    [
        ([{"layers": "stme", "skip": True}], {}, "'stme' matches no layer.*stem"),
        ([{"type": "LSTM", "skip": True}], {}, "no layer of the type 'LSTM'"),
        ([{"layers": "stem", "type": layers.Dense, "skip": True}], {}, "both such a name"),
        ([{"layers": "stem", "bit": 8}], {}, "'bit'.*bits"),
        ([{"layers": "stem", "bits": 32}], {}, "from 2 to 8.*skip"),
        ([{"layers": "stem", "min_bits": 6, "max_bits": 4}], {}, "leaves no bits"),
        ([{"layers": "stem"}], {}, "needs either"),
        ([{"bits": 8}], {}, 'needs "layers" or "type"'),
        ([{"layers": "*", "max_sparsity": 0.5}], {}, r"the most --sparsity is 0\.4[6-9]"),
        (
            [{"layers": "*", "min_bits": 6}],
            {"learner": "mixed-quant", "average_bits": 3},
            "the least --average_bits is about 6",
        ),
        (None, {"learner": "uniform-quant", "plan": {"block*": 4}}, "names 'block\\*'"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_cause(convnet, digits, given, flags, message):
    with pytest.raises(KerfError, match=message):
        quick(convnet, digits, rules=given, **flags)


def test_low_rank_keeps_to_a_fixed_rank(convnet, digits):
    given = [{"layers": "digit", "rank": 3}]
    assert planned(convnet, digits, given, learner="low-rank", keep_params=0.9)[0]["digit"] == 3


def test_a_file_of_rules_is_read_for_inspect_too(convnet, digits, tmp_path):
    (path := tmp_path / "rules.json").write_text('[{"layers": "stem", "skip": true}]')
    given, console = UserObjects(convnet, digits), Console(quiet=True)
    settings, _ = resolve(Settings(inspect=True, rules=path), console, given)
    assert [*load_inputs(given, settings, console)[1].left_alone] == ["stem"]


def test_dynamic_activations_keep_to_a_rule_for_floats(convnet, digits):
    given = json.dumps([{"layers": "digit", "float_activations": True}])
    flags = {"learner": "uniform-quant", "activation_scales": "dynamic"}
    run = chain_for(convnet, digits, rules=given, **flags)
    quantized = run.run().compressed.quantized(run.job)
    assert quantized.unrounded == {"digit/kernel"} and not quantized.dynamic
