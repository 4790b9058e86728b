import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import kerf
from kerf.nets.profile import profile
from kerf.targets.serving.session import session_config
from kerf.targets.serving.timing_process import TimingProcess
from kerf.utils import onednn
from tests.helpers import job_for


@pytest.fixture
def timing():
    process = TimingProcess()
    yield process
    process.stop()


def noting_the_switch(path, threads):
    return partial(path.write_text, os.environ.get("TF_ENABLE_ONEDNN_OPTS", "unset"))


def noting_a_sessions_threads(path, threads):
    def opened():
        return tf.compat.v1.Session(graph=tf.Graph(), config=session_config(threads))

    first = opened()  # It makes whatever the whole process shares.
    before = len([*Path("/proc/self/task").iterdir()])
    session = opened()
    added = len([*Path("/proc/self/task").iterdir()]) - before
    kinds = sorted({device.device_type for device in session.list_devices()})
    first.close()
    return partial(path.write_text, f"{added} {kinds}")


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="It counts Linux's threads.")
def test_a_saved_model_is_timed_on_the_cpu_with_the_threads_that_were_asked_for(timing, tmp_path):
    timing.runner(partial(noting_a_sessions_threads, tmp_path / "seen"), 5)()
    assert (tmp_path / "seen").read_text() == "5 ['CPU']"
    assert session_config(None).device_count == {"GPU": 0}


@pytest.mark.parametrize(
    ("own", "flags", "timed_with"),
    [(None, set(), "unset"), (None, {"avx512_vnni"}, "1"), ("0", set(), "0")],
)
def test_serving_is_timed_without_the_command_lines_choice(
    timing, monkeypatch, tmp_path, own, flags, timed_with
):
    environment = {name: value for name, value in os.environ.items() if "ONEDNN" not in name}
    monkeypatch.setattr(
        os, "environ", environment | ({"TF_ENABLE_ONEDNN_OPTS": own} if own else {})
    )
    monkeypatch.setattr(onednn, "cpu_flags", lambda: flags)
    onednn.turn_on()
    timing.runner(partial(noting_the_switch, tmp_path / "seen"), 1)()
    assert (tmp_path / "seen").read_text() == timed_with
    if timed_with == "unset":
        with pytest.raises(kerf.KerfError, match=r"Can't time TensorFlow: .*No such file"):
            timing.runner(partial(noting_the_switch, tmp_path / "no" / "folder"), 1)()


def test_no_lone_sample_is_convolved(convnet, digits, monkeypatch):
    job, sizes, convolve = job_for(convnet, digits), [], layers.Conv2D.convolution_op

    def counted(layer, inputs, kernel):
        sizes.append(inputs.shape[0])
        return convolve(layer, inputs, kernel)

    monkeypatch.setattr(layers.Conv2D, "convolution_op", counted)
    found = profile(job.net, [digits[0]])
    assert set(sizes) == {2}
    found.all_tensors = 10**9
    assert found.batch_size() == 2
    for count, size, wanted in ((9, 4, [4, 5]), (8, 4, [4, 4]), (1, 4, [1]), (2, 1, [1, 1])):
        samples = job.data.train.select(slice(count))
        batches = [batch.inputs[0] for batch in samples.batches(size)]
        assert [len(each) for each in batches] == wanted
        assert np.array_equal(np.concatenate(batches), samples.take(slice(None)).inputs[0])
