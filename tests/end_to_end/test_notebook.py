import nbformat
from nbclient import NotebookClient

from kerf.learners.registry import LEARNERS
from tests.helpers import ROOT, run_notebook


def outputs_of(name, tmp_path, monkeypatch, shortened=()):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    for old, new in shortened:
        assert any(old in cell.source for cell in notebook.cells)
        for cell in notebook.cells:
            cell.source = cell.source.replace(old, new)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_the_own_loop_notebook_trains_both_ways(tmp_path, monkeypatch):
    words = outputs_of("own-loop", tmp_path, monkeypatch)[-1]["text"].split()
    assert words[1] == "90%," and float(words[3].rstrip("%")) > 85
    assert (tmp_path / "runs/three-bits/model.tflite").is_file()


def test_the_quickstart_runs_every_method_and_shows_the_report(tmp_path, monkeypatch):
    outputs = outputs_of(
        "quickstart",
        tmp_path,
        monkeypatch,
        [('"rollouts": 20', '"search": "uniform"'), ('steps": 40', 'steps": 0')],
    )
    printed = "".join(output.get("text", "") for output in outputs).split()
    assert set(LEARNERS) - set(printed) == {"auto", "full-prec"}
    page = outputs[-1]["data"]["text/html"]
    assert "The plan" in page and "Feature maps" not in page
    assert (tmp_path / "runs/quickstart/model.tflite").is_file()


def test_the_detector_notebook_judges_by_its_own_function(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("benchmarks.scenes._COUNTS", {"train": 64, "val": 8, "test": 8})
    run_notebook("detector", EPOCHS=1, SETTINGS={"learner": "full-prec"})
    printed = capsys.readouterr().out
    assert "model.tflite mean_average_precision" in printed and "Found:" in printed
