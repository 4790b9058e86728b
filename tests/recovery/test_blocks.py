"""Block fitting brings a net nearer its original, and keeps its zeros, integers and widths."""

import numpy as np
import pytest
from keras import layers

from kerf.core.errors import KerfError
from kerf.nets.blocks import block_ends, bottlenecks, cut_at
from kerf.nets.net import Net
from tests.helpers import chain, chain_for, noise, zero_share
from tests.phone_nets import ACTIVATIONS, phone_net, photos

X = photos(600)[0] / 127.5 - 1


def test_blocks_end_at_the_shortcuts_and_add_up_to_the_net():
    net = Net.around(phone_net(*ACTIVATIONS))
    ends = block_ends(net, {step.path for step in bottlenecks(net.graph)})
    assert ends == ["stem", *(x.name for x in net.model.layers if isinstance(x, layers.Add))]
    outputs = [X[:4].astype(np.float32)]
    for block in cut_at(net, ends):
        outputs = block(outputs[:1])
    np.testing.assert_allclose(outputs[1], net.model(X[:4]), atol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        {"learner": "weight-sparse", "sparsity": 0.7},
        {"learner": "channel-pruned", "keep_flops": 0.55},
        {"learner": "uniform-quant", "weight_bits": 2},
    ],
    ids=lambda flags: flags["learner"],
)
def test_fitting_lowers_the_error_within_the_constraints(flags, monkeypatch):
    monkeypatch.setattr("kerf.stages.chain.is_near", lambda *_: False)  # Random nets lose little.
    model = phone_net("efficientnet", *["mobilenet-v3"] * ("keep_flops" not in flags))
    model.weights[-2].assign(12 * model.weights[-2])
    run = chain_for(model, {"x_train": X}, block_steps=60, skip_layers="stem", **flags)
    levels = run.plan(run.first)[0]
    plain, fitted = (run.prepare(levels, (), 0, quick=quick) for quick in (True, False))
    errors = [np.var(x.compressed.net.model(X) - model(X), axis=1).mean() for x in (plain, fitted)]
    # Scales and biases alone gain little, which may not show on other samples.
    assert errors[1] < (1.05 if "weight_bits" in flags else 0.95) * errors[0]
    assert any(x["after"] < x["before"] for x in fitted.stages[0]["blocks"])
    assert all(x["after"] <= x["before"] for x in fitted.stages[0]["blocks"])
    assert "stem" not in [block["end"] for block in fitted.stages[0]["blocks"]]
    old, new = (x.compressed.quantized(run.job).weights for x in (plain, fitted))
    assert all(np.array_equal(old[path].values, new[path].values) for path in old)
    net = fitted.compressed.net
    assert all(np.array_equal(x.floats().ravel(), np.ravel(net.weights[p])) for p, x in new.items())
    assert zero_share(net.model) == zero_share(plain.compressed.net.model)
    assert np.array_equal(net.weights["stem/kernel"], model.get_layer("stem").kernel)
    if flags["learner"] == "channel-pruned":
        widths = [x.filters for name, x in net.layers.items() if name.endswith("excite")]
        assert max(widths) < 24 and not any(width % 4 for width in widths)


@pytest.mark.parametrize(
    "flags",
    [
        {"learner": "non-uniform-quant", "weight_bits": 3},
        {"learner": "mixed-quant", "average_bits": 6},
        {"learner": "low-rank", "keep_params": 0.8},
        {"learner": "auto", "max_bytes": 4500, "deploy": "packed"},
    ],
    ids=lambda flags: flags["learner"],
)
def test_every_other_learner_takes_the_nets_of_phones(flags):
    model = phone_net("mobilenet-v2", "mobilenet-v3")
    steps = 4 * (flags["learner"] in ("non-uniform-quant", "low-rank"))
    result = chain_for(model, {"x_train": X}, block_steps=steps, **flags).run().compressed.net.model
    assert 0 < np.square(result(X) - model(X)).mean() < 0.2 * np.var(model(X))


def test_only_a_net_of_images_has_blocks():
    with pytest.raises(KerfError, match="--block_steps is for"):
        chain_for(chain((4,), layers.Dense(3)), noise(50, 4), block_steps=10)
