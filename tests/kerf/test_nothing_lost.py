import json
import shutil
import subprocess
import sys

import pytest
from keras import layers

import kerf
from kerf.run import folder as run_folder
from kerf.run.manifest import files_in
from kerf.stages import chain as chain_module
from tests.helpers import ROOT, chain, noise, quick


def export(folder, **settings):
    given = {"learner": "full-prec", "exports": "keras", "output_dir": folder, **settings}
    return quick(chain((3,), layers.Dense(2)), noise(40, 3), **given)


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return names


def are_mine(folder, names):
    return all((folder / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "names",
    [
        ("flags.txt", "model.keras", "serving/7/saved_model.pb"),
        ("report.json",),
        ("plan.json",),
        ("kerf-checkpoint/notes",),
    ],
)
def test_a_folder_that_is_not_a_run_folder_is_refused(names, tmp_path):
    add(tmp_path, *names)
    with pytest.raises(kerf.KerfError, match="is not a run folder"):
        export(tmp_path, overwrite=True)
    assert files_in(tmp_path) == sorted(names) and are_mine(tmp_path, names)


def test_a_runs_flags_beside_the_users_own_model_make_no_run_folder(tmp_path):
    shutil.copy(ROOT / "tests/stored/release-1/finished/flags.txt", tmp_path)
    names = add(tmp_path, "model.keras")
    with pytest.raises(kerf.KerfError, match="is not a run folder"):
        export(tmp_path, overwrite=True)
    assert are_mine(tmp_path, names)


@pytest.mark.parametrize("released", [False, True])
def test_what_the_user_added_to_a_run_folder_stays(released, tmp_path):
    folder = tmp_path / "run"
    names = add(folder, ".kerf-cache/a", ".kerf-12345678/a", "tensorboard/events", "sweep/notes")
    if released:
        shutil.copytree(ROOT / "tests/stored/release-1/finished", folder, dirs_exist_ok=True)
    else:
        export(folder, exports="serving,packed")
        names += add(folder, "serving/1/assets.extra/notes")
    names += add(folder, "serving/2/saved_model.pb", "notes.txt")
    export(folder, overwrite=True)
    own = ["flags.txt", "kerf-files.json", "model.keras", "plan.json", "report.html", "report.json"]
    assert files_in(folder) == sorted([*own, *names]) and are_mine(folder, names)


def test_a_users_file_with_the_name_of_an_export_is_refused_before_any_work(tmp_path, monkeypatch):
    export(tmp_path, exports="packed")
    names = add(tmp_path, "model.keras")
    export(tmp_path, exports="packed", overwrite=True)
    monkeypatch.setattr(chain_module.Chain, "run", lambda _: pytest.fail("the error came too late"))
    with pytest.raises(kerf.KerfError, match=r"model\.keras which Kerf didn't write"):
        export(tmp_path, overwrite=True)
    assert are_mine(tmp_path, names)


def test_the_list_of_files_reaches_nothing_outside_its_folder(tmp_path):
    export(folder := tmp_path / "run")
    names = add(tmp_path, "outside", "linked/file")
    (folder / "link").symlink_to(tmp_path / "linked")
    listing = json.loads((folder / "kerf-files.json").read_text())
    listing["files"] += ["../outside", str(tmp_path / "outside"), "link/file"]
    (folder / "kerf-files.json").write_text(json.dumps(listing))
    export(folder, overwrite=True)
    assert are_mine(tmp_path, names)


@pytest.mark.parametrize("flag", ["--overwrite", "--resume", "--quiet"])
def test_a_second_run_into_one_folder_is_refused(flag, tmp_path, monkeypatch):
    others, run = [], chain_module.Chain.run

    def beside_another(chain):
        command = [
            sys.executable,
            "main.py",
            "--learner=full-prec",
            f"--output_dir={tmp_path}",
            flag,
        ]
        others.append(subprocess.run(command, cwd=ROOT, capture_output=True, text=True))
        return run(chain)

    monkeypatch.setattr(chain_module.Chain, "run", beside_another)
    export(tmp_path)
    assert others[0].returncode == 2 and "Another run is writing" in others[0].stderr
    assert (tmp_path / "model.keras").is_file()


def test_runs_started_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_folder.time, "strftime", lambda _: "now")
    with run_folder.fresh("auto") as first, run_folder.fresh("auto") as second:
        assert first != second
    assert not list(tmp_path.iterdir())


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(kerf.KerfError, match="matches no layer"):
        export(tmp_path / "a/b", skip_layers="absent")
    assert not list(tmp_path.iterdir())
