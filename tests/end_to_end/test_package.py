import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

from kerf.config.settings import OPTIONS
from tests.helpers import ROOT


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_works_beside_a_users_own_utils(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.npz", "*venv")
    )
    pip = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    python(*pip, "--target", site, source)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"kerf", "bin"}
    home.mkdir()
    (home / "utils.py").write_text("MINE = 1")
    script = (
        "import doctest, kerf, kerf.api, utils; "
        "print(kerf.__file__, utils.MINE, *doctest.testmod(kerf.api))"
    )
    options = {"cwd": home, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert python("-c", script, **options) == f"{site / 'kerf/__init__.py'} 1 0 2\n"
    assert "--learner" in python(site / "bin/kerf", "--help", **options)


def test_help_is_short_and_helpfull_lists_every_flag_without_loading_tensorflow():
    script = (
        "import sys, kerf; assert 'absl.flags' not in sys.modules; import kerf.cli; "
        "kerf.cli.main(); assert 'tensorflow' not in sys.modules"
    )
    short, full = (python("-c", script, flag, cwd=ROOT) for flag in ("--help", "--helpfull"))
    assert [name for name in OPTIONS if f"  --{name} " not in full] == []
    assert 20 < short.count("\n  --") < 50 and "--helpfull" in short


def test_tfmot_leaves_keras_and_the_environment_alone():
    script = (
        "import os; from kerf.utils.tfmot import load_tfmot; load_tfmot(); "
        "import tensorflow as tf; "
        "print(tf.keras.__version__[0], os.environ.get('TF_USE_LEGACY_KERAS'))"
    )
    assert python("-c", script, cwd=ROOT) == "3 None\n"


def test_a_checkout_has_only_the_package_under_its_name():
    found = [name for name in ("tests", "setup", "benchmarks", "nets") if find_spec(f"kerf.{name}")]
    assert found == ["nets"]
