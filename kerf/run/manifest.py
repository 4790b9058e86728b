"""kerf-files.json lists the files that Kerf wrote in a run folder. It removes no others."""

import json
from collections.abc import Iterable
from pathlib import Path

from kerf.core.errors import KerfError
from kerf.core.plan import read_document
from kerf.reports import json_report
from kerf.targets.registry import TARGETS

FILE = "kerf-files.json"
FORMAT = "kerf-files"
VERSION = 1


def files_in(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def to_json(files: Iterable[str]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "files": sorted(files)}, indent=1)


def written(folder: Path) -> set[str]:
    """Return the files there that Kerf wrote, but for this list. Other folders have none."""
    if (folder / FILE).is_file():
        listed = read_document(folder / FILE, "list of files", FORMAT, VERSION).get("files")
        if not isinstance(listed, list):
            raise KerfError(f"{folder / FILE} is damaged. Choose another --output_dir.")
    else:
        listed = _by_report(folder)
    # A list that came from elsewhere must not reach out of its folder, and nor must a link.
    root = folder.resolve()
    paths = (path for name in listed if (path := root / str(name)).is_file())
    inside = (path for path in paths if path.resolve() == path and path.is_relative_to(root))
    return {path.relative_to(root).as_posix() for path in inside}


def _by_report(folder: Path) -> list[str]:
    """The first release kept no list, but its report tells what it wrote."""
    try:
        report = json_report.read(folder / "report.json")
        names = ["flags.txt", "plan.json", "report.html", "report.json"]
        names += [point["plan"] for point in report["sweep"]]
        for name, file in report["files"].items():
            if "path" in file:
                first_version = (
                    f"{file['path']}/1/{x}" for x in files_in(folder / file["path"] / "1")
                )
                names += [file["path"], *first_version, *TARGETS[name].companions]
    except (KerfError, LookupError, TypeError):
        return []
    names += [path.relative_to(folder).as_posix() for path in folder.glob("tensorboard/*.kerf")]
    for path in filter(Path.is_file, (folder / "agent.json", folder / "latency.json")):
        with path.open("rb") as reader:
            names += [path.name] if f'"kerf-{path.stem}"'.encode() in reader.read(40) else []
    return names
