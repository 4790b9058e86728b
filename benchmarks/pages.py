"""The docs' tables and the README's figures are written from the records."""

import re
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
        marks = rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)"
        before, after = re.split(marks, pages.get(path) or path.read_text("utf-8"), flags=re.DOTALL)
        pages[path] = f"{before}{text}\n{after}"
    return pages


def write() -> None:
    for path, text in current().items():
        with atomic(path) as draft:
            draft.write_text(text, "utf-8")
