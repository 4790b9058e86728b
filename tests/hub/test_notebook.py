import pytest

from tests.helpers import run_notebook
from tests.hub import models


def test_the_notebook_goes_from_a_preset_to_a_served_model(tmp_path, monkeypatch, capsys):
    models.embedder().save_to_preset(str(tmp_path / "preset"))
    monkeypatch.chdir(tmp_path)
    run_notebook("pretrained", PRESET="preset", SENTENCES=40)
    printed = capsys.readouterr().out
    assert "docker run" in printed and "Similarities: [1." in printed


def test_the_notebook_goes_from_fine_tuning_to_a_chat(tmp_path, monkeypatch, capsys):
    pytest.importorskip("litert_lm")
    models.llama("<|>_?W").save_to_preset(str(tmp_path / "preset"))
    monkeypatch.chdir(tmp_path)
    run_notebook("chat", PRESET="preset", EPOCHS=1)
    printed = capsys.readouterr().out
    assert "In its engine" in printed and "Answer:" in printed
