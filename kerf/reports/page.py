"""report.html is one page that needs no other file and runs no script."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from kerf.core.report import RecoveryReport, Report, StageReport, UnitReport
from kerf.reports.charts import chart, curve, heat_map
from kerf.reports.damage import NOTE as DAMAGE_NOTE
from kerf.reports.damage import best_rule, damage_rows
from kerf.reports.generation import answer_rows, engine_note
from kerf.reports.markup import Markup, tag
from kerf.reports.metrics import main_metric, main_title
from kerf.reports.privacy import shareable
from kerf.reports.summary import (
    PORTS_NOTE,
    SWEEP_NOTE,
    activations_note,
    budget_lines,
    figure_rows,
    finalist_lines,
    headline_figures,
    method_note,
    port_rows,
    row_title,
    sweep_rows,
    uncompressed_note,
    unit_row,
    written_files,
)
from kerf.utils.arrays import Array

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Maps(NamedTuple):
    layer: str
    before: Array
    """Both arrays are (channels, height, width)."""
    after: Array


def page(report: Report, maps: Sequence[Maps] = ()) -> str:
    report = shareable(report)
    learners = ", ".join(stage["learner"] for stage in report["stages"])
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"Kerf: {report['model']}"),
        tag("style", Markup(Path(__file__).with_suffix(".css").read_text("utf-8"))),
    )
    warnings = [tag("p", text) for text in report["warnings"]]
    body = tag(
        "body",
        tag("h1", report["model"]),
        _note(f"Compressed by Kerf {report['software']['kerf']} with {learners}"),
        _tiles(report),
        tag("div", warnings, class_="warnings") if warnings else None,
        _sweep(report),
        [_search(stage) for stage in report["stages"]],
        _feature_maps(maps),
        tag("h2", "Before and after"),
        _table(["", "Before", "After", "Change"], figure_rows(report)),
        _note(method_note(report)),
        _generation(report),
        _recall(report),
        _damage(report),
        _activations(report),
        [_plan(stage) for stage in report["stages"]],
        _recovery(report["recovery"]),
        _skipped(report),
        tag("h2", "Time"),
        _note(", ".join(f"{name} {s:.0f} s" for name, s in report["seconds"].items() if s >= 0.5)),
    )
    return f"<!doctype html>{tag('html', head, body, lang='en')}\n"


def _note(text: str) -> Markup:
    return tag("p", text, class_="soft")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> Markup:
    top = tag("tr", (tag("th", title) for title in header))
    lines = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", top, lines, class_=kind), class_="scroll")


def _tiles(report: Report) -> Markup:
    """Show the figures of one file, so that they belong together: the shipped one's."""
    rows = {title: cells for title, *cells in figure_rows(report)}
    name, written = main_title(report), written_files(report)
    titles = [name, "sparsity", "parameters", "FLOPs"]
    if written:
        gains = (row_title(written[0], key) for key in headline_figures(written[0]))
        titles = [*gains, f"{written[0]['path']} {name}", "FLOPs"][:4]

    def tile(title: str) -> Markup:
        before, after, change = rows[title]
        was = f"from {before} ({change})" if change else f"from {before}"
        return tag("div", title, tag("b", after), tag("span", was, class_="soft"))

    return tag("div", map(tile, filter(rows.__contains__, titles)), class_="tiles")


def _recall(report: Report) -> list[Markup]:
    def row(name: str, old: float, new: float) -> list[str]:
        return [name, f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f}"]

    tables = [
        _table(
            [f"Class of {output}", "Before", "After", "Change"],
            (row(name, old, report["after"]["recall"][output][name]) for name, old in each.items()),
        )
        for output, each in report["before"].get("recall", {}).items()
    ]
    return [tag("h2", "Recall by class"), *tables] if tables else []


def _generation(report: Report) -> list[Markup]:
    content = []
    for found in (file["generation"] for file in written_files(report) if "generation" in file):
        header, *rows = answer_rows(found)
        content += [tag("h2", "Answers"), _note(engine_note(found)), _table(header, rows, "words")]
    return content


def _damage(report: Report) -> list[Markup]:
    content = []
    for file in (file for file in written_files(report) if "damage" in file):
        header, *rows = damage_rows(file["damage"])
        content += [tag("h2", f"Damage by layer: {file['path']}"), _table(header, rows)]
        content += [_note(DAMAGE_NOTE), tag("p", best_rule(file["damage"]))]
    return content


def _activations(report: Report) -> list[Markup]:
    content = []
    for file in written_files(report):
        content += [_note(note)] if (note := activations_note(file)) else []
        if rows := port_rows(file):
            content += [_table(rows[0], rows[1:]), _note(PORTS_NOTE)]
    return [tag("h2", "Activations"), *content] if content else []


def _plan(stage: StageReport) -> list[Markup]:
    def row(unit: UnitReport) -> list[object]:
        level, whole = unit["level"], unit["original_level"]
        bar = tag("div", style=f"width:{min(level / whole if whole else 1 - level, 1):.1%}")
        return [*unit_row(unit), tag("div", bar, class_="bar")]

    if not stage["units"]:
        return [*map(_note, budget_lines(stage))]
    header = ["Layer", "Shape", "Weights", stage["level"].capitalize(), "What remains"]
    table = _table(header, map(row, stage["units"]))
    return [tag("h2", f"The plan: {stage['level']}"), table, *map(_note, budget_lines(stage))]


def _search(stage: StageReport) -> list[Markup]:
    trials = stage["trials"]
    if len(trials) < 2:
        return []
    scores = [trial["divergence"] for trial in trials]
    own = (stage["search"], "swap")
    baselines = {t["source"]: t["divergence"] for t in trials if t["source"] not in own}
    best = list(enumerate(accumulate(scores, min), 1))
    stairs = [best[0], *(p for (_, old), (x, y) in pairwise(best) for p in ((x, old), (x, y)))]
    return [
        tag("h2", "The search"),
        _note(
            "Each dot is a plan, and lower is closer to the original. The line is the best so "
            f"far, which ends at {min(scores):.3g}. Plans that were dropped early are estimates."
        ),
        chart(("plans scored", "divergence"), stairs, list(enumerate(scores, 1)), baselines),
        *map(_note, finalist_lines(stage)),
    ]


def _sweep(report: Report) -> list[Markup]:
    if not (points := report.get("sweep")):
        return []
    header, *rows = sweep_rows(report)
    name = report["metric"]["name"]
    title, scale = (f"{name}, %", 100) if main_metric(report).is_percentage else (name, 1)
    original = {"original": scale * report["before"]["metric"]}
    scores = [scale * p["metric"] for p in points]
    sizes, times = [float(p["bytes"]) for p in points], [p["latency_ms"] for p in points]
    charts = [
        curve((axis, title), sorted(zip(xs, scores, strict=True)), original)
        for axis, xs in ((header[2], sizes), (f"{header[3]}, ms", times))
    ]
    return [tag("h2", "The trade-off"), _note(SWEEP_NOTE), *charts, _table(header, rows)]


def _recovery(recovery: RecoveryReport) -> list[Markup]:
    if "loss_curve" not in recovery:  # There was no training, or it was the user's own.
        return []
    losses = recovery["loss_curve"]
    points = [(i * recovery["steps"] / len(losses), loss) for i, loss in enumerate(losses, 1)]
    verdict = "It was kept." if recovery["kept"] else "It did no better, so it was undone."
    return [
        tag("h2", "Fine-tuning"),
        _note(
            f"The divergence on validation samples went from {recovery['divergence_before']:.3g} "
            f"to {recovery['divergence_after']:.3g}. {verdict}"
        ),
        chart(("steps", "training loss"), points),
    ]


def _skipped(report: Report) -> list[Markup]:
    rows = [pair for stage in report["stages"] for pair in stage["skipped"].items()]
    for name, file in report["files"].items():
        rows += [(f"The {name} export", file["skipped"])] if "skipped" in file else []
        rows += [(f"The {name} export", file["mismatch"])] if "mismatch" in file else []
        for op in file.get("float_ops", ()):
            rows.append((f"{op['count']} {op['op']} in {file['path']}", f"float: {op['reason']}"))
    content = [_table(["What", "Why"], rows, "words")] if rows else []
    content += [_note(note)] if (note := uncompressed_note(report)) else []
    return [tag("h2", "Skipped"), *(content or [_note("Nothing was skipped.")])]


def _feature_maps(maps: Sequence[Maps]) -> list[Markup]:
    def figure(each: Maps) -> Markup:
        ranges = [(float(channel.min()), float(channel.max())) for channel in each.before]
        rows = [
            tag("div", (heat_map(x, *ends, title) for x, ends in zip(side, ranges, strict=True)))
            for title, side in (("before", each.before), ("after", each.after))
        ]
        return tag("figure", tag("figcaption", each.layer), rows)

    if not maps:
        return []
    return [
        tag("h2", "Feature maps"),
        _note("On one validation sample: the original above, and the compressed model below."),
        tag("div", map(figure, maps), class_="maps"),
    ]
