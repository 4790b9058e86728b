"""The summary gives the plan and the before-and-after table as text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from kerf.core.report import FileReport, MetricFigures, Report, StageReport, UnitReport
from kerf.evaluation.metric import AGREEMENT, DEVIATION
from kerf.reports.generation import answer_rows, engine_note
from kerf.reports.metrics import main_metric, main_title, metrics_of, values_of
from kerf.utils.text import printable, table

SWEEP_NOTE = "These points had no fine-tuning. --plan applies one, and fine-tunes it."
PORTS_NOTE = "A value beyond its port's range is clipped to it."
_MOST_NAMED = 6
_LIKENESS = {AGREEMENT: "agreement with the original", DEVIATION: "deviation from the original"}
_FILE_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes": ("bytes", "{:,}".format),
    "flash_bytes": ("flash", "{:,}".format),
    "compiled_bytes": ("compiled bytes", "{:,}".format),
    "ram_bytes": ("RAM", "{:,}".format),
    "cycles": ("cycles", "{:,}".format),
    "latency_ms": ("latency", "{:.3f} ms".format),
    "load_ms": ("load time", "{:,.0f} ms".format),
    "resident_bytes": ("resident memory", lambda size: f"{size / 1e6:,.1f} MB"),
}


def summary(report: Report) -> str:
    parts = [gain] if (gain := gain_line(report)) else []
    parts += [part for stage in report["stages"] for part in _stage(stage)]
    parts += [printable(note)] if (note := uncompressed_note(report)) else []
    if report.get("sweep"):
        parts.append(f"{table(sweep_rows(report))}\n{SWEEP_NOTE}")
    for file in written_files(report):
        parts += [note] if (note := activations_note(file)) else []
        if found := file.get("generation"):
            parts.append(f"{engine_note(found)}\n{table(answer_rows(found), left=3)}")
        parts += [f"{table(rows, left=2)}\n{PORTS_NOTE}"] if (rows := port_rows(file)) else []
    parts.append(table([["", "before", "after", "change"], *figure_rows(report)]))
    parts[-1] += f"\n{method_note(report)}"
    return "\n\n".join(parts)


def written_files(report: Report) -> list[FileReport]:
    """Return the files that were written, with the shipped one first."""
    files = sorted(report["files"].items(), key=lambda item: item[0] != _leading(report))
    return [file for _, file in files if "path" in file]


def _leading(report: Report) -> str:
    """A report of version 1 names only the budgets' target, or none."""
    return report.get("shipped") or report.get("deploy", "")


def gain_line(report: Report) -> str:
    """Say what the shipped file has gained."""
    file: dict[str, Any] = dict(report["files"].get(_leading(report), {}))
    if "path" not in file:
        return ""
    shares = [
        f"{file[key] / file[f'{key}_before']:.2f} of the {_FILE_FIGURES[key][0]}"
        for key in headline_figures(file)
        if file[f"{key}_before"]
    ]
    title = main_title(report)
    before, after = (
        values_of(report, x)[title] for x in (report["before"], cast(MetricFigures, file))
    )
    change = " to ".join(map(metrics_of(report)[title].text, (before, after)))
    return printable(
        f"{file['path']}, for {_leading(report)}: {', '.join(shares)}; {title} from {change}."
    )


def headline_figures(file: Mapping[str, Any]) -> list[str]:
    size = "flash_bytes" if "flash_bytes" in file else "bytes"
    return [key for key in (size, "ram_bytes", "cycles", "latency_ms") if key in file]


def row_title(file: FileReport, key: str) -> str:
    return f"{file['path']} {_FILE_FIGURES[key][0]}"


def _stage(stage: StageReport) -> list[str]:
    parts = []
    if rows := [unit_row(unit) for unit in stage["units"]]:
        parts.append(table([["layer", "shape", "weights", stage["level"]], *rows], left=2))
    if stage["skipped"]:
        lines = [printable(f"  {name}: {why}") for name, why in stage["skipped"].items()]
        parts.append("\n".join(["Left alone:", *lines]))
    parts += ["\n".join(lines)] if (lines := budget_lines(stage)) else []
    if stage["trials"]:
        best: dict[str, float] = {}
        for trial in stage["trials"]:
            best[trial["source"]] = min(trial["divergence"], best.get(trial["source"], 1e300))
        scores = ", ".join(f"{source} {value:.4g}" for source, value in best.items())
        parts.append(
            f"{len(stage['trials'])} plan(s) scored. Divergence from the original: {scores}."
            + "".join(f" {line}" for line in finalist_lines(stage))
        )
    return parts


def budget_lines(stage: StageReport) -> list[str]:
    lines = []
    for name, figures in stage.get("budgets", {}).items():
        note = " (an estimate from the timing table)" if figures["estimate"] else ""
        asked, found = (",", ",") if name in ("max_bytes", "max_ram") else ("g", ".4f")
        lines.append(
            f"--{name} {figures['budget']:{asked}}: reached {figures['reached']:{found}}{note}, a "
            f"gap of {figures['gap']:{found}}."
        )
    for each in stage.get("tries", []):
        size, unit = each.get("share_of_8_bits"), each.get("unit", "")
        metric = f" in {each['of']}" if "of" in each else ""
        lines.append(
            f"{'' if size is None else f'At {size:.0%} of the 8-bit size: '}"
            f"{'An estimated' if each['by_agreement'] else 'A'} drop of {each['drop']:.3g}{unit} "
            f"± {each['margin']:.2g}{unit}{metric} on the validation samples."
        )
    if stage.get("trimmed"):
        lines.append(f"{stage['trimmed']:,} more weights became zero to fit --max_bytes.")
    return lines


def uncompressed_note(report: Report) -> str:
    if not (sizes := report.get("uncompressed")):
        return ""
    named = [f"{path} ({size:,})" for path, size in sizes.items()][:_MOST_NAMED]
    more = f", and {len(sizes) - len(named)} more" if len(sizes) > len(named) else ""
    share = sum(sizes.values()) / report["after"]["parameters"]
    return f"Not compressed, with {share:.1%} of the parameters: {', '.join(named)}{more}."


def sweep_rows(report: Report) -> list[list[str]]:
    """Return the sweep's table, with its header first."""
    first, metric = report["sweep"][0], main_metric(report)
    header = ["plan", metric.name, f"{first['file']} bytes", f"{first['timed_file']} latency"]
    return [header] + [
        [p["plan"], metric.text(p["metric"]), f"{p['bytes']:,}", f"{p['latency_ms']:.3f} ms"]
        for p in report["sweep"]
    ]


def method_note(report: Report) -> str:
    note, timing = f"Metrics are on {report['samples']['test']:,} test samples.", report["timing"]
    if shipped := report.get("shipped"):
        note += f" The first rows are measured on {report['files'][shipped]['path']}."
    if any("latency_ms" in file for file in report["files"].values()):
        note += f" Latency is the median at batch {timing['batch']} on {timing['threads']} "
        note += (
            f"thread(s) of {timing['processor'].strip()}."
            if "processor" in timing
            else "thread(s)."
        )
    for file in report["files"].values():
        if "accelerator" in file:
            note += f" Flash, RAM and cycles are Vela's estimates for an {file['accelerator']}."
        elif "ram_bytes" in file:
            note += " RAM is TFLite Micro's arena."
        if "ram_bytes" in file:
            note += f" The {file['path']} before is the original, rounded to 8 bits."
        if "generation" in file:
            note += " The bytes before are an estimate: those of the float32 weights."
        if "oldest_runtime" in file:
            note += f" The oldest runtime for {file['path']} is {file['oldest_runtime']}."
        if gpu := file.get("gpu_delegate"):
            note += f" LiteRT's GPU delegate should take {gpu['taken']} of its {gpu['ops']} ops"
            note += "".join(f"; {op}: {why}" for op, why in gpu["refused"].items()) + "."
    return note


def unit_row(unit: UnitReport) -> list[str]:
    level, whole = unit["level"], unit["original_level"]
    text = f"{level:.1%}" if whole == 0 and level < 1 else f"{level:g} of {whole:g}"
    return [unit["name"], "x".join(map(str, unit["shape"])), f"{unit['parameters']:,}", text]


def figure_rows(report: Report) -> list[list[str]]:
    before, after, metrics = report["before"], report["after"], metrics_of(report)

    def scored(figures: MetricFigures, start: str = "", end: str = "") -> Iterator[list[str]]:
        for title, new in values_of(report, figures).items():
            metric, old = metrics[title], values_of(report, before)[title]
            yield [
                start + title + end,
                *map(metric.text, (old, new)),
                metric.change_text(new - old),
            ]

    count = "{:,}".format
    rows = [*scored(after), *_likeness_rows(report)]
    if "metric_with_8_bit_activations" in after:
        each = after.get("metrics_with_8_bit_activations", {})
        rounded = MetricFigures(metric=after["metric_with_8_bit_activations"], metrics=each)
        rows += scored(rounded, end=", 8-bit activations")
    rows += [
        ["sparsity", f"{before['sparsity']:.2%}", f"{after['sparsity']:.2%}", ""],
        _ratio("parameters", before["parameters"], after["parameters"], count),
        _ratio("FLOPs", before["flops"], after["flops"], count),
    ]
    for written in written_files(report):
        file: dict[str, Any] = dict(written)
        rows += scored(written, f"{file['path']} ")
        rows += [
            _ratio(f"{file['path']} {title}", file[f"{key}_before"], file[key], show)
            for key, (title, show) in _FILE_FIGURES.items()
            if key in file
        ]
    return rows


def _likeness_rows(report: Report) -> Iterator[list[str]]:
    """Yield how like the original each output is, unless one of its metrics says so already."""
    likeness = report["after"].get("likeness", {})
    for output, figures in likeness.items():
        shown = {entry["name"] for entry in report["metrics"].values() if entry["output"] == output}
        for metric in (x for x in _LIKENESS if x.name in figures.keys() - shown):
            title = f"{output} " * (len(likeness) > 1) + _LIKENESS[metric]
            yield [title, "", metric.text(figures[metric.name]), ""]


def port_rows(file: FileReport) -> list[list[str]]:
    """Return the range that each calibrated port takes, under a header, or no rows."""
    rows = [
        [port["name"], port["side"], f"{port['low']:.6g}", f"{port['high']:.6g}"]
        for port in file.get("port_ranges", ())
    ]
    return [[f"{file['path']} port", "side", "lowest", "highest"], *rows] if rows else []


def activations_note(file: FileReport) -> str:
    counts = [f"{count} {kind}" for kind, count in file.get("activations", {}).items() if count]
    lead = f"The activations of the weighted ops in {file['path']}"
    return f"{lead}: {', '.join(counts)}." if counts else ""


def _ratio(title: str, before: float, after: float, show: Callable[[float], str]) -> list[str]:
    return [title, show(before), show(after), f"x{after / before:.2f}" if before else ""]


def finalist_lines(stage: StageReport) -> list[str]:
    """Reports of earlier releases have no finalists."""
    found = sorted(
        (x, t["source"]) for t in stage["trials"] if (x := t.get("refitted")) is not None
    )
    each = ", ".join(f"{source} {value:.4g}" for value, source in found)
    return [f"{len(found)} were refitted, and the first is kept: {each}."] if found[1:] else []
