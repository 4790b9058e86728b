import errno
import gc
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from keras import layers

import kerf
from kerf.core.checkpoint import Checkpoint
from kerf.learners.base import Planner
from kerf.recovery import trainer
from kerf.run.migration import migrate
from tests.helpers import ROOT, quick, same_weights, zero_share

RUN = {"sparsity": 0.95, "search": "ddpg", "rollouts": 8, "finetune_steps": 60, "exports": "packed"}
RUN["sparsity_schedule"] = "polynomial"


@pytest.mark.parametrize("learner", ["weight-sparse", "auto"])
def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(files, tmp_path, learner):
    """`auto` carries its plan out as a chain of the other learners."""
    flags = [f"--learner={learner}", f"--model={files}/model.keras", f"--dataset={files}/data.npz"]
    flags += ["--rollouts=8" if learner == "weight-sparse" else "--search=uniform"]
    flags += ["--sparsity_schedule=polynomial"] if learner == "weight-sparse" else []
    flags += ["--max_bytes=3300", "--deploy=packed"] if learner == "auto" else []
    flags += ["--finetune_steps=16", "--calibration_samples=64", "--exports=packed"]
    command = [sys.executable, "-m", "tests.kill_driver", tmp_path, *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert {p.name for p in whole.iterdir()} == {p.name for p in broken.iterdir()}
    assert (whole / "plan.json").read_text() == (broken / "plan.json").read_text()
    assert same_weights(kerf.load(whole), kerf.load(broken))
    curves = [json.loads((f / "report.json").read_text())["recovery"] for f in (whole, broken)]
    assert curves[0] == curves[1]


def counted(monkeypatch, owner, name, action=None, at=None):
    """Counts a function's calls, and does something before one of them."""
    calls, function = [], getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(name)
        if len(calls) == at:
            action()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.fixture
def ctrl_c():
    """A process that a shell started in the background ignores the signal, unless told not to."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_gives_the_best_so_far_and_resuming_repeats_nothing(
    convnet, digits, tmp_path, monkeypatch, ctrl_c
):
    whole = quick(convnet, digits, **RUN)
    scores = counted(monkeypatch, Planner, "divergence", ctrl_c, at=2)
    steps = counted(monkeypatch, trainer, "_move_to", ctrl_c, at=20)
    monkeypatch.setattr("kerf.recovery.progress._COOL_DOWN", 0)
    first = quick(convnet, digits, output_dir=tmp_path, **RUN)
    assert first.report["shortened"] == ["search", "fine-tune"]
    assert zero_share(kerf.load(tmp_path)) >= 0.95
    with pytest.raises(kerf.KerfError, match="--resume"):
        quick(convnet, digits, output_dir=tmp_path, **RUN)
    with pytest.raises(kerf.KerfError, match=r"has --sparsity 0\.95, and this one 0\.5"):
        quick(convnet, digits, output_dir=tmp_path, resume=True, **{**RUN, "sparsity": 0.5})
    with pytest.raises(kerf.KerfError, match="another dataset"):
        quick(convnet, (digits[0] / 2, digits[1]), output_dir=tmp_path, resume=True, **RUN)
    second = quick(convnet, digits, output_dir=tmp_path, resume=True, **RUN)
    assert (second.report["recovery"]["steps"], zero_share(second.model) >= 0.95) == (20, True)
    scores.clear()
    for _ in range(2):  # The second finds the run finished.
        assert same_weights(
            quick(convnet, digits, output_dir=tmp_path, resume=True, **RUN).model, whole.model
        )
    assert (len(scores), len(steps)) == (0, 60)
    with pytest.raises(kerf.KerfError, match="has finished, so --exports"):
        quick(convnet, digits, output_dir=tmp_path, resume=True, **{**RUN, "exports": "keras"})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_time_limit_shortens_the_search_and_the_schedule(convnet, digits, monkeypatch):
    """Time passes only in scores and steps here, a second in each."""
    scores = counted(monkeypatch, Planner, "divergence")
    steps = counted(monkeypatch, trainer, "_move_to")
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: len(scores) + len(steps) + next(ticks) / 1e4)
    monkeypatch.setattr("kerf.run.exports.Exports.expected_seconds", lambda _: 10)
    result = quick(
        convnet, digits, **{**RUN, "rollouts": 500, "finetune_steps": 5000}, time_limit=210
    )
    assert result.report["shortened"] == ["search", "fine-tune"]
    assert 180 <= len(scores) + len(steps) <= 200
    assert result.report["recovery"]["kept"]
    assert zero_share(result.model) >= 0.95


def test_the_journal_gives_back_what_it_was_given_and_survives_damage(tmp_path):
    values, warnings = [[np.arange(n), 0.1 * n, None] for n in range(3)], []
    for key, value in enumerate(values):
        Checkpoint(tmp_path / "c #1?").remember(key, lambda value=value: value)
    reader = Checkpoint(tmp_path / "c #1?", warn=warnings.append)
    np.testing.assert_equal([reader.remember(key, pytest.fail) for key in range(3)], values)
    (tmp_path / "c #1?/journal.sqlite").write_bytes(b"damaged" * 1000)
    assert reader.remember(0, lambda: "again") == "again" and len(warnings) == 1


def test_a_checkpoint_of_version_1_is_converted(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/checkpoint-v1", tmp_path / "c")
    (folder / "flags.txt").write_text("# kerf-flags, version 2")
    with (folder / "journal").open("ab") as journal:
        journal.write((folder / "journal").read_bytes()[:-3])  # A kill tore this record.
    migrate(folder)
    stored = Checkpoint(folder)
    assert stored.remember(("score", (1, 2)), pytest.fail) == 0.25
    np.testing.assert_array_equal(stored.load("fine-tune")["state"], [np.eye(2, dtype="float32")])


def test_a_full_disk_leaves_no_half_written_file(convnet, digits, tmp_path, monkeypatch):
    write_text = Path.write_text

    def until_full(path, text, *options):
        write_text(path, text[:99] if path.name == "report.html" else text, *options)
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(kerf.KerfError, match="No space left"):
        patch.setattr(Path, "write_text", until_full)
        quick(convnet, digits, output_dir=tmp_path, exports="keras")
    assert [path.name for path in tmp_path.iterdir()] == ["kerf-checkpoint"]
    quick(convnet, digits, output_dir=tmp_path, resume=True)
    assert (tmp_path / "model.keras").is_file()


def test_a_call_leaves_nothing_behind_in_the_process(convnet, digits, tmp_path):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ), sys.path[:]

    number = int(f"0{layers.Dense(1).name.partition('_')[2]}")
    before = state()
    result = quick(convnet, digits, output_dir=tmp_path, finetune_steps=5, exports="packed")
    assert state() == before
    assert layers.Dense(1).name == f"dense_{number + 1}"
    model = weakref.ref(result.model)
    del result
    gc.collect()
    gc.collect()
    assert model() is None
