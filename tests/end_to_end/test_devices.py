import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import kerf
from tests.device_driver import FLAGS
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def alone(files):
    return kerf.compress(files / "model.keras", files / "data.npz", **FLAGS)


def start(files, out, strategy, **environment):
    command = [sys.executable, "-m", "tests.device_driver", files, out, strategy]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **environment}, **pipes)


def check_against(alone, processes, folder):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (out, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
        report = json.loads(out.splitlines()[-1])
        assert report["devices"] == 2
        curves = (each["recovery"]["loss_curve"] for each in (report, alone.report))
        np.testing.assert_allclose(*curves, rtol=5e-3)
    assert (folder / "plan.json").read_text() == alone.plan.to_json()
    pairs = zip(kerf.load(folder).get_weights(), alone.model.get_weights(), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_two_devices_give_one_devices_result(alone, files, tmp_path):
    check_against(alone, [start(files, tmp_path, "mirrored")], tmp_path)


def test_two_workers_give_one_devices_result_and_only_the_chief_writes(alone, files, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [
        start(files, tmp_path / str(index), "multi-worker", TF_CONFIG=json.dumps(config))
        for index, config in enumerate(configs)
    ]
    check_against(alone, workers, tmp_path / "0")
    assert not (tmp_path / "1").exists()


def test_a_missing_cluster_is_reported_at_once(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(kerf.KerfError, match="TF_CONFIG"):
        kerf.compress(strategy="multi-worker")
