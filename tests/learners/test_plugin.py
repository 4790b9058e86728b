import re

import numpy as np
import pytest

import kerf
from kerf.learners import registry
from tests.helpers import ROOT, quick


class Misshapen(kerf.Learner):
    levels = (2, 1)

    def cost(self, shape, level):
        return level

    def project(self, weight, level):
        return weight[:1]


class Upside(Misshapen):
    levels = (1, 2)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    assert len(code.splitlines()) < 60
    path = tmp_path_factory.mktemp("plugin") / "shifts.py"
    path.write_text(code)
    return f"{path}:PowersOfTwo"


def test_the_documented_plugin_is_searched_trained_and_exported(example, convnet, digits, tmp_path):
    flags = {"learner": f"weight-sparse,{example}", "exports": "packed", "output_dir": tmp_path}
    flags |= {"sparsity": 0.5, "keep_cost": 0.7, "search": "ddpg", "rollouts": 7}
    result = quick(convnet, digits, finetune_steps=24, **flags)
    stage = result.report["stages"][1]
    assert stage["search"] == "ddpg" and len(stage["trials"]) > 1
    sizes, bits = ([unit[key] for unit in stage["units"]] for key in ("parameters", "level"))
    assert np.average(bits, weights=sizes) <= 0.7 * 5
    model = kerf.load(tmp_path)
    for unit in stage["units"]:
        sizes = np.unique(np.abs(model.get_layer(unit["name"]).kernel.numpy()))
        assert np.count_nonzero(sizes) < 2 ** (unit["level"] - 1)
        assert (np.log2(sizes[sizes > 0]) % 1 == 0).all()
    assert result.report["after"]["sparsity"] >= 0.5
    assert result.report["files"]["packed"]["metric"] > 0.85
    with pytest.raises(kerf.KerfError, match="runs its code"):
        quick(convnet, digits, plan=tmp_path)


def test_a_package_can_name_its_learner(example, tmp_path, monkeypatch, convnet, digits):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kerf.learners]\nshifts = shifts:PowersOfTwo\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(example.rpartition("/")[0])
    assert registry.find_learner("shifts") is registry.PLUGIN
    result = quick(convnet, digits, learner="shifts", keep_cost=0.4)
    assert set(result.plan.stages[0].levels.values()) == {2}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Misshapen", "its input's shape"),
        ("Upside", "dearest to the cheapest"),
        ("ROOT", "subclass of kerf.Learner"),
        ("Upsied", "Did you mean"),
    ],
)
def test_a_faulty_plugin_is_refused_before_any_work(name, message, convnet, digits):
    with pytest.raises(kerf.KerfError, match=message):
        quick(convnet, digits, learner=f"tests.learners.test_plugin:{name}")
