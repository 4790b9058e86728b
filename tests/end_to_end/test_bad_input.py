import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import kerf
from kerf.config import flags
from kerf.config.settings import Settings
from kerf.run.flagfile import flagfile
from tests.helpers import ROOT, chain, noise


@pytest.fixture(autouse=True)
def nothing_is_trained(monkeypatch):
    for name in ("stages.builtin_training.train", "stages.searcher.search", "stages.chain.recover"):
        monkeypatch.setattr(f"kerf.{name}", lambda *_: pytest.fail("the error came too late"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": "weight_spars"}, "Did you mean weight-sparse"),
        ({"sparsity": 75}, "from 0 to below 1; got 75. Did you mean 0.75"),
        ({"sparsity": "0,5"}, "Did you mean 0.5"),
        ({"sparsity": float("nan")}, "got nan"),
        ({"sparsity": 0.75, "sparsity_pattern": "2:4"}, "most that is possible is 0.497"),
        ({"sparsity": 0.9, "skip_layers": "hidden"}, "most that is possible is 0.378"),
        ({"sparsity": 0.5, "learner": "full-prec"}, "budget for weight-sparse"),
        ({"sparsity_pattern": "4:2"}, "N below M"),
        ({"sparsty": 0.5}, "Did you mean sparsity"),
        ({"finetune_steps": 1.5}, "whole number"),
        ({"ddpg_tau": 1.5}, "from 0 to 1"),
        ({"ddpg_hidden": "64,x"}, "hidden sizes"),
        ({"skip_layers": "hiden"}, "Did you mean hidden"),
        ({"model": "absent.keras"}, "no file 'absent.keras'"),
        ({"model": "resnet-20"}, "Did you mean resnet20"),
        ({"dataset": "digit"}, "Did you mean digits"),
        ({"dataset": "mnist", "data_dir": "absent"}, "doesn't hold mnist"),
        ({"metric": "acuracy"}, "Did you mean accuracy"),
        ({"loss": "nonsense"}, "Keras loss name"),
        ({"plan": "absent.json"}, "Can't read the plan"),
        ({"learner": "uniform-quant", "weight_bits": 1}, "from 2 to 8"),
        ({"learner": "uniform-quant", "activation_bits": 4}, "8, 16, or 32 for float"),
        (
            {"learner": "uniform-quant", "max_bytes": "9KB"},
            "budget for auto or channel-pruned or mixed-quant",
        ),
        ({"learner": "uniform-quant", "activation_bits": "float", "integer_io": True}, "needs"),
        ({"learner": "uniform-quant", "granularity": "bucket", "activation_bits": 8}, "one scale"),
        ({"learner": "mixed-quant", "max_bytes": "4,5KB"}, "such as 45000 or 45KB"),
        ({"learner": "mixed-quant", "max_bytes": "1KB"}, "out of reach"),
        ({"learner": "mixed-quant", "max_bytes": "99KB", "exports": "keras"}, "leaves out"),
        ({"learner": "mixed-quant", "average_bits": 3, "deploy": "litert"}, "4 or 8 bits"),
        ({"learner": "non-uniform-quant", "weight_bits": 3, "average_bits": 3}, "Give one kind"),
        ({"learner": "non-uniform-quant", "max_bytes": "99KB"}, "give --deploy packed"),
        ({"learner": "channel-pruned", "keep_latency": 0.5, "deploy": "packed"}, "no runtime"),
    ],
)
def test_a_bad_setting_names_the_cause_and_the_fix(settings, message):
    with pytest.raises(kerf.KerfError, match=message):
        kerf.compress(**settings)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:, :6], y), r"takes samples of shape \(8, 8, 1\)"),
        (lambda x, y: (x, y[:-1]), "one row for each sample"),
        (lambda x, y: (x, y + 1), "from 0 to 9; these run from 1 to 10"),
        (lambda x, y: (x, np.eye(12)[y]), "doesn't fit the model's output"),
        (
            lambda x, y: (np.where(np.arange(len(x))[:, None, None, None] == 7, np.nan, x), y),
            "row 7",
        ),
        (lambda x, y: (x[:3], y[:3]), "at least 8"),
        (lambda x, y: {"images": x}, "no x_train; it holds images"),
        (lambda x, y: {"x_train": x, "y_train": y, "x_test": x[:9] + 1}, "mirror"),
        (lambda x, y: {"x_train": x, "x_test": x}, "x_test repeats x_train"),
    ],
)
def test_data_that_does_not_fit_is_refused(convnet, digits, spoil, message):
    with pytest.raises(kerf.KerfError, match=message):
        kerf.compress(convnet, spoil(*digits))


@pytest.mark.parametrize("text", ["45000", "45KB", "45 kb", "45k", "45,000", "0.045MB", "45000 B"])
def test_a_size_may_be_spelled_in_any_usual_way(text):
    assert flags.parse([f"--max_bytes={text}"]).max_bytes == 45_000


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "data.npz"])
def test_a_cut_off_file_is_refused(files, convnet, tmp_path, name):
    convnet.save(tmp_path / "model.h5")
    whole = (tmp_path if name == "model.h5" else files).joinpath(name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    given = {"model": files / "model.keras", "data": files / "data.npz"}
    with pytest.raises(kerf.KerfError, match="cut off"):
        kerf.compress(**{**given, name.split(".")[0]: tmp_path / name})


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_in_a_model_file_is_not_loaded(tmp_path, suffix):
    inner = chain((4,), layers.Lambda(lambda x: x * 2))
    keras.Sequential([keras.Input((4,)), inner, layers.Dense(2)]).save(tmp_path / f"m{suffix}")
    with pytest.raises(kerf.KerfError, match="Lambda"):
        kerf.compress(tmp_path / f"m{suffix}", noise(50, 4))


@pytest.mark.parametrize(
    ("version", "levels", "message"),
    [
        (2, {}, "Upgrade Kerf"),
        ("1", {}, "whole number"),
        (1, {"conv1": float("nan")}, "must be a number; got nan"),
        (1, {"conv9": 0.5}, "another model"),
        (1, {"conv1": 50}, "from 0 to below 1"),
        (1, {"conv1": "half"}, "must be a number"),
    ],
)
def test_a_bad_plan_is_refused(tmp_path, version, levels, message):
    stages = [{"learner": "weight-sparse", "levels": levels}]
    (tmp_path / "plan.json").write_text(
        json.dumps({"format": "kerf-plan", "version": version, "stages": stages})
    )
    with pytest.raises(kerf.KerfError, match=message):
        kerf.compress(plan=tmp_path / "plan.json")


def test_the_command_fails_with_one_line():
    done = subprocess.run(
        [sys.executable, "main.py", "--sparsty=0.5"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: There is no flag --sparsty. Did you mean --sparsity?\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = '# mine\r\n\r\n--sparsity 0.5 \r\n  --model="my model.keras"\r\n--noaugment'
    (tmp_path / "flags.txt").write_bytes(text.encode(encoding))
    settings = flags.parse([f"--flagfile={tmp_path / 'flags.txt'}", "--seed", "4"])
    assert (settings.sparsity, settings.model, settings.augment, settings.seed) == (
        0.5,
        "my model.keras",
        False,
        4,
    )


@pytest.mark.parametrize(
    "names",
    [
        ("tench, Tinca tinca", "thé"),
        ('"a"', '"b"'),
        ("'tis", "a\\", "dogs'"),
        ("two\nlines", "e\x85f", " a"),
        ('["a"', '"b"]'),
        ("[0,5)", "[5,9]"),
    ],
)
def test_any_class_names_come_back_from_flags_txt(tmp_path, names):
    (tmp_path / "flags.txt").write_text(flagfile(Settings(class_names=names)), "utf-8")
    assert flags.parse([f"--flagfile={tmp_path / 'flags.txt'}"]).class_names == names


@pytest.mark.parametrize("text", ['"a",b', "[1],[2]", "[1,2]", "a\\,b", "5' 2\",6'"])
def test_a_list_that_is_not_json_is_split_at_every_comma(text):
    assert flags.parse([f"--class_names={text}"]).class_names == tuple(text.split(","))


def test_numbers_for_each_channel_come_back_from_flags_txt(tmp_path):
    given = flags.parse(["--input_scale=0.5", "--input_offset=-1,0.25,2"])
    (tmp_path / "flags.txt").write_text(flagfile(given), "utf-8")
    again = flags.parse([f"--flagfile={tmp_path / 'flags.txt'}"])
    assert (again.input_scale, again.input_offset) == (0.5, (-1, 0.25, 2))


class Forgetful(layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor


def test_a_model_that_copies_wrongly_is_refused():
    model = chain((4,), Forgetful(), layers.Dense(2))
    model.layers[0].factor = 3.0
    with pytest.raises(kerf.KerfError, match="A copy of the model"):
        kerf.compress(model, noise(50, 4))
