import pytest

from kerf.core.errors import ExportError
from kerf.targets.children import Child
from kerf.targets.litert import converter


def test_no_file_in_the_working_folder_shadows_a_childs_module(tmp_path, monkeypatch):
    (tmp_path / "platform.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    child = Child("platform", "system", None)
    assert child.cause_of_end() == "its process ended (exit status 0)"
    child.stop()


@pytest.mark.parametrize(
    ("body", "cause"),
    [("import absent_module", "exit status 1.*absent_module"), ("import os; os.abort()", "Abort")],
)
def test_a_converter_that_dies_shows_its_cause(tmp_path, monkeypatch, body, cause):
    (tmp_path / "broken.py").write_text(f"def main():\n    {body}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(converter, "Child", lambda _, *rest: Child("broken", *rest))
    with pytest.raises(ExportError, match=f"the converter failed, as its process ended .*{cause}"):
        converter.Converter().convert("source", tmp_path / "target", sparse=False)


@pytest.mark.parametrize("environment", [None, {"CUDA_VISIBLE_DEVICES": "1"}])
def test_no_child_sees_a_gpu(tmp_path, monkeypatch, environment):
    body = "import os\ndef main():\n    print([os.environ['CUDA_VISIBLE_DEVICES']])"
    (tmp_path / "telling.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    child = Child("telling", "main", environment)
    assert child.answers.read().strip() == b"['']"
    child.stop()
