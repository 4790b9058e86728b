import nbformat
from nbclient import NotebookClient

from kerf.learners.registry import LEARNERS
from tests.helpers import ROOT


def test_the_quickstart_runs_every_method_and_shows_the_report(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks/quickstart.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs).split()
    assert set(LEARNERS) - set(printed) == {"auto", "full-prec"}
    page = outputs[-1]["data"]["text/html"]
    assert "The plan" in page and "Feature maps" not in page
    assert (tmp_path / "runs/quickstart/model.tflite").is_file()
