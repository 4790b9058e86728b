"""What `kerf.compress` returns."""

import html
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerf.core.plan import Plan


@dataclass(frozen=True, eq=False)
class Result:
    """A compressed model, how it was made, and how good it is.

    Attributes:
        model: A plain Keras model.
        plan: The level of every unit, as in plan.json.
        report: Every figure of the run, as in report.json. `export` adds those of the files.
    """

    model: Any
    plan: Plan
    report: dict[str, Any] = field(repr=False)
    _export: Callable[[Path, bool], None] = field(repr=False)
    _summary: Callable[[dict[str, Any]], str] = field(repr=False)
    _page: Callable[[dict[str, Any]], str] = field(repr=False)

    @property
    def unmet(self) -> list[str]:
        """A message for each budget that this model misses. Exporting checks the files' too."""
        return list(self.report.get("unmet", {}).values())

    def export(self, output_dir: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a run folder, load and measure each file in it, and return its path."""
        folder = Path(output_dir).expanduser()
        self._export(folder, overwrite)
        return folder

    def summary(self) -> str:
        """The plan and the before-and-after table, as the command line prints them."""
        return self._summary(self.report)

    def _repr_html_(self) -> str:
        """In a notebook, the report. A frame keeps its styles from the notebook's."""
        page = html.escape(self._page(self.report))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:900px;border:0"></iframe>'
