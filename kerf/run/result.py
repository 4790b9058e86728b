"""`kerf.compress` returns a `Result`."""

import html
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kerf.core.errors import MismatchError
from kerf.core.plan import Plan
from kerf.core.report import Report
from kerf.targets.registry import TARGETS


@dataclass(frozen=True, eq=False)
class Result:
    """This is a compressed model, how it was made, and how good it is.

    Attributes:
        plan: The level of every unit, as in plan.json.
        report: Every figure of the run, as in report.json. `export` adds those of the files, and
            makes `after` the shipped file's.
    """

    _model: Callable[[], Any] = field(repr=False)
    plan: Plan
    report: Report = field(repr=False)
    _export: Callable[[Path, bool], None] = field(repr=False)
    _summary: Callable[[Report], str] = field(repr=False)
    _page: Callable[[Report], str] = field(repr=False)

    @cached_property
    def model(self) -> Any:
        """Return a plain Keras model. A resumed run that exported none builds it again now."""
        return self._model()

    @property
    def unmet(self) -> list[str]:
        """List a message for each budget that is missed, and each file that doesn't match."""
        return list(self.report.get("unmet", {}).values())

    def export(self, output_dir: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a run folder, load and measure each file in it, and return its path.

        Raises:
            MismatchError: A file doesn't answer as the model does. The others are written.
        """
        folder = Path(output_dir).expanduser()
        self._export(folder, overwrite)
        require_matching(self)
        return folder

    def summary(self) -> str:
        """Return the plan and the before-and-after table, as the command line prints them."""
        return self._summary(self.report)

    def _repr_html_(self) -> str:
        """Show the report in a notebook. A frame keeps its styles from the notebook's."""
        page = html.escape(self._page(self.report))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:900px;border:0"></iframe>'


def require_matching(result: Result) -> None:
    """Raise `MismatchError` if the run left out a file for answering wrongly."""
    files, unmet = result.report["files"], result.report.get("unmet", {})
    if faults := [unmet[TARGETS[name].filename] for name in files if "mismatch" in files[name]]:
        error = MismatchError(" ".join(faults))
        error.result = result
        raise error
