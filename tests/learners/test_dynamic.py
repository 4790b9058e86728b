import keras
import numpy as np
import pytest
from keras import layers

import kerf
from tests.helpers import chain_for, noise, quick


def with_outliers():
    """The last layer reads one input a thousand times the size of the others, with tiny weights."""
    given = keras.Input((None, 64))
    x = layers.MultiHeadAttention(2, 32)(given, given) + given
    x = layers.Rescaling(1.0, [1000.0 * (i == 5) for i in range(64)])(x)
    model = keras.Model(given, layers.Dense(8, name="head")(x))
    kernel = model.get_layer("head").kernel
    kernel.assign(kernel * (np.arange(64) != 5)[:, None])
    return model


@pytest.mark.parametrize(
    ("flags", "kind"),
    [({}, "int8"), ({"weight_bits": 4, "granularity": "bucket", "bucket_size": 32}, "int4 groups")],
)
def test_attention_gets_dynamic_activations_with_its_outliers_apart(tmp_path, flags, kind):
    files = {"exports": "litert", "output_dir": tmp_path}
    report = quick(
        with_outliers(), noise(100, 6, 64), learner="uniform-quant", **files, **flags
    ).report
    file = report["files"]["litert"]
    assert file["kernel_types"] == {kind: 5} and file["activation_bits"] == 8
    assert file["largest_output_error"] < 0.03 and file["activations"] == {"dynamic": 5}


def test_only_the_layer_that_needs_it_has_inputs_apart():
    chain = chain_for(with_outliers(), noise(100, 6, 64), learner="uniform-quant")
    apart = {path: x for path, x in chain.run().compressed.dynamic.items() if len(x)}
    assert apart == {"head/kernel": [5]}


@pytest.mark.parametrize(
    ("flags", "dynamic"),
    [
        ({"activation_bits": 8}, False),
        ({"activation_bits": 32}, False),
        ({"integer_io": True}, False),
        ({"activation_bits": 8, "activation_scales": "dynamic"}, True),
    ],
)
def test_the_flags_choose_the_kind_of_activations(flags, dynamic):
    chain = chain_for(with_outliers(), noise(40, 6, 64), learner="uniform-quant", **flags)
    assert chain.first.is_dynamic == dynamic


@pytest.mark.parametrize("flags", [{"integer_io": True}, {"activation_bits": 32}])
def test_flags_that_rule_dynamic_activations_out_are_refused(flags):
    with pytest.raises(kerf.KerfError, match="dynamic"):
        kerf.compress(learner="uniform-quant", activation_scales="dynamic", **flags)
