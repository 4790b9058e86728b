import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from keras import layers

import kerf
from kerf.nets.profile import profile
from kerf.targets.serving.stock_kernels import on_stock_kernels
from kerf.utils import onednn
from tests.helpers import subject_for


def noting_the_switch(path):
    return partial(path.write_text, os.environ.get("TF_ENABLE_ONEDNN_OPTS", "unset"))


@pytest.mark.parametrize(
    ("own", "flags", "timed_with"),
    [(None, set(), "unset"), (None, {"avx512_vnni"}, "1"), ("0", set(), "0")],
)
def test_serving_is_timed_without_the_command_lines_choice(
    monkeypatch, tmp_path, own, flags, timed_with
):
    environment = {name: value for name, value in os.environ.items() if "ONEDNN" not in name}
    monkeypatch.setattr(
        os, "environ", environment | ({"TF_ENABLE_ONEDNN_OPTS": own} if own else {})
    )
    monkeypatch.setattr(onednn, "cpu_flags", lambda: flags)
    onednn.turn_on()
    on_stock_kernels(noting_the_switch, tmp_path / "seen")()
    assert (tmp_path / "seen").read_text() == timed_with
    if timed_with == "unset":
        with pytest.raises(kerf.KerfError, match=r"Can't time TensorFlow: .*No such file"):
            on_stock_kernels(noting_the_switch, Path(tmp_path, "no", "folder"))()


def test_no_lone_sample_is_convolved(convnet, digits, monkeypatch):
    subject, sizes, convolve = subject_for(convnet, digits), [], layers.Conv2D.convolution_op

    def counted(layer, inputs, kernel):
        sizes.append(inputs.shape[0])
        return convolve(layer, inputs, kernel)

    monkeypatch.setattr(layers.Conv2D, "convolution_op", counted)
    found = profile(subject.net, [digits[0]])
    assert set(sizes) == {2}
    found.all_tensors = 10**9
    assert found.batch_size() == 2
    for count, size, wanted in ((9, 4, [4, 5]), (8, 4, [4, 4]), (1, 4, [1]), (2, 1, [1, 1])):
        samples = subject.data.train.select(slice(count))
        batches = [batch.inputs[0] for batch in samples.batches(size)]
        assert [len(each) for each in batches] == wanted
        assert np.array_equal(np.concatenate(batches), samples.take(slice(None)).inputs[0])
