"""A report is passed on to others, so it doesn't say where anything lies on this machine."""

import re
from copy import deepcopy
from pathlib import Path

from kerf.core.report import Report

_ROOT = re.compile(r"""(?<![^\s'"(=,])(?:/|[A-Za-z]:[\\/])""")
_SEPARATOR = re.compile(r"[\\/]")


def shareable(report: Report) -> Report:
    """Return a copy in whose messages a file has only its name."""
    report = deepcopy(report)
    report["warnings"] = list(map(_without_folders, report["warnings"]))
    for name, message in report.get("unmet", {}).items():
        report["unmet"][name] = _without_folders(message)
    for file in report["files"].values():
        for key in ("skipped", "mismatch"):
            if key in file:
                file[key] = _without_folders(file[key])
    for stage in report["stages"]:
        stage["learner"] = _without_folders(stage["learner"])
    return report


def _without_folders(text: str) -> str:
    """The disk tells where a folder's path ends, since a path may have spaces in it."""
    for root in reversed(list(_ROOT.finditer(text))):
        ends = (each.end() for each in _SEPARATOR.finditer(text, root.end()))
        folders = [end for end in ends if _is_folder(text[root.start() : end])]
        text = text[: root.start()] + text[max(folders, default=root.start()) :]
    return text


def _is_folder(text: str) -> bool:
    try:
        return Path(text).is_dir()
    except OSError:  # The rest of a sentence may be too long for a name.
        return False
