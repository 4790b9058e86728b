"""The docs' tables and the README's figures are written from the records."""

from pathlib import Path

from benchmarks.harness import ROOT
from benchmarks.readme import BLOCKS
from benchmarks.suites import TABLES
from kerf.utils.files import atomic


def current() -> dict[Path, str]:
    """Return each page with what lies between its marks replaced by the current figures."""
    blocks = [(f"docs/{x.page}.md", x.name, x.text(x.records())) for x in TABLES.values()]
    blocks += [("README.md", name, text()) for name, text in BLOCKS.items()]
    pages: dict[Path, str] = {}
    for page, name, text in blocks:
        path = ROOT / page
        start, end = f"<!-- {name} -->\n", "<!-- end -->"
        before, rest = (pages.get(path) or path.read_text("utf-8")).split(start)
        pages[path] = f"{before}{start}{text}\n{rest[rest.index(end) :]}"
    return pages


def write() -> None:
    for path, text in current().items():
        with atomic(path) as draft:
            draft.write_text(text, "utf-8")
