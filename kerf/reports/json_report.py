"""This module writes and reads report.json."""

import json
import math
from pathlib import Path
from typing import Any

from kerf.core.plan import read_document
from kerf.core.report import Report
from kerf.reports.privacy import shareable

FORMAT = "kerf-report"
VERSION = 2
_NUMBERS: tuple[str, ...]
_NUMBERS = ("metric", "divergence", "drop", "reached", "gap", "agreement", "relative_deviation")
_NUMBERS += ("perplexity", "snr_db", "milliseconds")
"""Where a key starts with one of these, null stands for NaN."""


def to_json(report: Report) -> str:
    return (
        json.dumps(_finite(shareable(report)), indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    )


def read(path: Path) -> Report:
    report = read_document(path, "report", FORMAT, VERSION)
    return json.loads(json.dumps(report), object_hook=_with_nan)


def _with_nan(entry: dict[str, Any]) -> dict[str, Any]:
    for key, value in entry.items():
        if key == "loss_curve":
            entry[key] = [math.nan if loss is None else loss for loss in value]
        elif key.startswith("metrics") and isinstance(value, dict):
            entry[key] = {title: math.nan if x is None else x for title, x in value.items()}
        elif value is None and key.startswith(_NUMBERS):
            entry[key] = math.nan
    return entry


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
