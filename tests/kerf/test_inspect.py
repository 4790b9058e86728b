import pytest
from keras import layers

from kerf.commands.inspect import inspection
from kerf.config import flags
from kerf.config.checks import UserObjects, resolve
from kerf.utils.console import Console
from tests.helpers import Mystery, chain, noise, quick


def inspected(*given):
    console = Console(quiet=True)
    settings = resolve(flags.parse(["--inspect", *given]), console, UserObjects())[0]
    return inspection(settings, console)


def test_a_file_with_no_runtime_is_timed_in_the_default_one(files):
    text = inspected(
        f"--model={files}/model.keras", f"--dataset={files}/data.npz", "--deploy=packed"
    )
    assert "timed alone for --deploy litert" in text
    assert "--deploy=packed --max_bytes" in text and "--keep_latency" not in text


def test_a_matrix_of_an_unknown_kind_counts_towards_the_sparsity():
    model = chain((16,), layers.Dense(16), Mystery(name="mystery"), layers.Dense(16))
    result = quick(model, noise(200, 16), sparsity=0.5)
    matrices = [weight for weight in result.model.get_weights() if weight.ndim > 1]
    zeros = sum((weight == 0).sum() for weight in matrices) / (3 * 16 * 16)
    assert zeros == pytest.approx(0.5, abs=0.01)
    assert "mystery" in result.report["stages"][0]["skipped"]
