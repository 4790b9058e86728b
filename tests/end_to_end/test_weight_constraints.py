import numpy as np
import pytest
from keras import constraints, layers

from tests.helpers import chain, noise, quick, randomised


@pytest.mark.parametrize("steps", [0, 12])
@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "weight-sparse", "sparsity": 0.7, "sparsity_schedule": "polynomial"},
        {"learner": "channel-pruned"},
        {"learner": "uniform-quant", "weight_bits": 3},
        {"learner": "non-uniform-quant", "weight_bits": 3},
        {"learner": "low-rank", "keep_params": 0.8},
    ],
    ids=lambda settings: settings["learner"],
)
def test_a_layers_own_constraints_hold_under_every_learner(settings, steps):
    positive = {"kernel_constraint": constraints.NonNeg(), "bias_constraint": constraints.NonNeg()}
    model = chain(
        (16,),
        layers.Dense(32, "tanh"),
        layers.Dense(16, name="positive", **positive),
        layers.BatchNormalization(),
        layers.Dense(3, kernel_constraint=constraints.MaxNorm(0.5), name="short"),
    )
    for weight in randomised(model).weights:
        weight.assign(weight.constraint(weight) if weight.constraint else weight)
    result = quick(model, noise(400, 6) @ noise(6, 16, seed=1), finetune_steps=steps, **settings)
    assert min(x.min() for x in result.model.get_layer("positive").get_weights()) >= 0
    # A grid has no point at exactly this norm.
    most = 0.56 if "weight_bits" in settings else 0.5001
    assert np.linalg.norm(result.model.get_layer("short").kernel, axis=0).max() <= most
    assert result.report["after"]["metric"] < 0.5
