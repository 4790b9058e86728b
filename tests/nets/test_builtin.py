import numpy as np
import pytest

import kerf
from kerf.core.column import Column
from kerf.core.data import Samples
from kerf.nets import builtin
from kerf.stages import builtin_training
from tests.helpers import noise, same_weights


@pytest.mark.parametrize("name", builtin.NAMES)
def test_each_net_fits_the_data(name):
    samples = Samples(
        {"": Column.of(noise(8, 28, 28))}, {"": Column.of(np.arange(8) % 4)}, np.arange(8)
    )
    model = builtin.build(name, samples, seed=0)
    assert (model.input_shape[1:3], model.output_shape) == ((28, 28), (None, 4))
    if name.startswith("resnet"):
        depth = sum(hasattr(x, "kernel") and "shortcut" not in x.name for x in model.layers)
        assert depth == int(name[6:])


def test_a_net_is_trained_once_for_its_data_and_settings(monkeypatch, digits, capsys):
    calls, train = [], builtin_training.train
    monkeypatch.setattr(builtin_training, "train", lambda *given: calls.append(1) or train(*given))

    def run(data=digits, **settings):
        return kerf.compress(
            "mlp", data, learner="full-prec", train_steps=100, quiet=True, **settings
        )

    first = run()
    assert first.report["after"]["metric"] > 0.9
    assert same_weights(first.model, run(rollouts=5).model)
    assert "--rollouts has no effect" in capsys.readouterr().err
    assert len(calls) == 1
    run(seed=1)
    run((digits[0], 9 - digits[1]))
    assert len(calls) == 3
