"""The published figures are those of the records in benchmarks/results."""

import json
import re
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import pages, tables
from benchmarks.harness import Bench, Failed
from benchmarks.suites import TABLES
from tests.helpers import ROOT


def test_every_page_shows_the_records():
    for path, text in pages.current().items():
        assert path.read_text("utf-8") == text, "Run: python -m benchmarks --write"


def test_the_readme_has_no_figure_of_its_own():
    left_out = r"(?s)<!-- .*?<!-- end -->|```.*?```|`kerf .*?`"
    text = re.sub(left_out, "", (ROOT / "README.md").read_text("utf-8"))
    versions = r"(Python|TensorFlow|Keras|LiteRT|Apache)[ -]\d\.\d+( to \d\.\d+)?"
    assert re.findall(r".{20}\d\.\d+", re.sub(versions, "", text)) == []


@pytest.mark.parametrize("name", sorted(path.stem for path in tables.RESULTS.iterdir()))
def test_each_record_was_written_by_its_command(name):
    table = TABLES[name]
    for row, record in table.records().items():
        assert row in {each.name for each in table.rows}
        assert [*record] == ["command", "commit", "processor", "figures", "runs"]
        assert record["runs"] and all(run.startswith("python ") for run in record["runs"])
        assert record["command"].split()[:4] == ["python", "-m", "benchmarks", f"{name}/{row}"]
        assert re.fullmatch(r"[0-9a-f]{7,}", record["commit"]) and record["processor"]
        assert set(record["figures"]) & set(table.columns)


def test_a_row_is_measured_stored_and_shown(tmp_path, monkeypatch):
    script = (
        "import sys; open(sys.argv[3] + '/report.json', 'w').write('{\"x\": %s}' % sys.argv[2])"
    )

    def run(bench, seed):
        given = ["-c", script, bench.given("models"), 10 + seed]
        return bench.measure(f"seed{seed}", lambda out: [*given, out])["x"]

    row = tables.Row("row", "A row", lambda bench: {"x": [run(bench, s) for s in bench.seeds]})
    table = tables.Table("made-up", "", "Run", {"x": tables.TableColumn("X", ".1f")}, [row])
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    bench = Bench({"models": tmp_path / "models"}, tmp_path / "runs", range(3))
    table.store("row", table.measured(row, bench))
    assert "| A row | 11.0 ± 1.0 |" in table.text(table.records())
    assert table.records()["row"]["command"] == "python -m benchmarks made-up/row --models MODELS"
    assert str(tmp_path) not in json.dumps(table.records())
    with pytest.raises(Failed, match="needs --models"):
        table.measured(row, Bench({"models": None}, tmp_path, [0]))


def test_a_misspelt_row_is_refused_with_the_right_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "micro/cycle"])
    with pytest.raises(SystemExit):
        command.main()
    assert "micro/cycles" in capsys.readouterr().err
