import nbformat
import pytest

from tests.helpers import ROOT
from tests.hub import models


def test_the_notebook_goes_from_a_preset_to_a_served_model(tmp_path, monkeypatch, capsys):
    models.embedder().save_to_preset(str(tmp_path / "preset"))
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(ROOT / "notebooks/pretrained.ipynb", 4).cells
    _, *code = (cell.source for cell in cells if cell.cell_type == "code")
    exec("\n".join(code), {"PRESET": "preset", "SENTENCES": 40})
    printed = capsys.readouterr().out
    assert "docker run" in printed and "Similarities: [1." in printed


def test_the_notebook_goes_from_fine_tuning_to_a_chat(tmp_path, monkeypatch, capsys):
    pytest.importorskip("litert_lm")
    models.llama("<|>_?W").save_to_preset(str(tmp_path / "preset"))
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(ROOT / "notebooks/chat.ipynb", 4).cells
    _, *code = (cell.source for cell in cells if cell.cell_type == "code")
    exec("\n".join(code), {"PRESET": "preset", "EPOCHS": 1})
    printed = capsys.readouterr().out
    assert "In its engine" in printed and "Answer:" in printed
