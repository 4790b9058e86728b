"""A run folder can be passed on: it shows no sample, and no path of this machine."""

import shutil

import numpy as np
import pytest

import kerf
from kerf.config import flags
from kerf.config.settings import Settings
from kerf.reports.privacy import _without_folders
from kerf.run.flagfile import flagfile
from tests.helpers import quick


def read(folder):
    return flags.parse([f"--flagfile={folder / 'flags.txt'}"])


def test_a_run_has_no_sample_or_absolute_path_and_moves_with_its_inputs(convnet, digits, tmp_path):
    (home := tmp_path / "a project").mkdir()
    convnet.save(home / "model.keras")
    rows = np.c_[np.arange(300), digits[0][:300].reshape(300, -1), digits[1][:300]]
    header = ",".join(["", *(f"p{i}" for i in range(64)), "digit"])
    np.savetxt(home / "rows.csv", rows, "%g", ",", header=header, comments="")
    given = {"label_column": "digit", "exports": "keras", "output_dir": home / "run"}
    quick(home / "model.keras", home / "rows.csv", **given)
    texts = [(home / "run" / x).read_text("utf-8") for x in ("report.json", "report.html")]
    assert all("first column of rows.csv" in text and "<img" not in text for text in texts)
    assert not any("a project" in text for text in texts)
    assert "--model=../model.keras\n" in (home / "run/flags.txt").read_text()

    moved = shutil.move(home, tmp_path / "moved")
    result = kerf.compress(output_dir=moved / "run", resume=True, quiet=True)
    copy = result.export(tmp_path / "elsewhere/copy")
    assert str(tmp_path) not in (copy / "flags.txt").read_text()
    assert read(copy).dataset == read(moved / "run").dataset == str(moved / "rows.csv")


def test_every_kind_of_path_is_written_from_the_run_folder_and_read_back(tmp_path):
    for name in ("mine.py", "classes.txt"):
        (tmp_path / name).touch()
    code = str(tmp_path / "mine.py")
    given = {"learner": f"low-rank,{code}:Mine", "dataset": f"{code}:load", "model": "lenet"}
    given |= {"custom_objects": (code, "a.module"), "class_names": str(tmp_path / "classes.txt")}
    settings = Settings(serving_dir=str(tmp_path / "run/live"), **given)
    (folder := tmp_path / "run").mkdir()
    (folder / "flags.txt").write_text(text := flagfile(settings, folder))
    assert str(tmp_path) not in text and read(folder) == settings


@pytest.mark.parametrize(
    "first", ["# kerf-flags, version 1.", "# kerf-flags, version 2.", "# Mine"]
)
def test_other_flagfiles_keep_their_paths_as_they_are(first, tmp_path):
    (tmp_path / "flags.txt").write_text(f"{first}\n--model=../m.keras\n--dataset=/data/d.npz\n")
    assert (read(tmp_path).model, read(tmp_path).dataset) == ("../m.keras", "/data/d.npz")


def test_a_later_flagfile_is_refused(tmp_path):
    (tmp_path / "flags.txt").write_text("# kerf-flags, version 4.\n--seed=1\n")
    with pytest.raises(kerf.KerfError, match="Upgrade Kerf"):
        read(tmp_path)


def test_only_folders_are_taken_out_of_a_message(tmp_path):
    text = f"'{tmp_path}/a.csv' and {tmp_path}/b have the class /m/07 in block/dense, 1 / 2."
    assert _without_folders(text) == "'a.csv' and b have the class /m/07 in block/dense, 1 / 2."
