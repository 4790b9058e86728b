"""A SavedModel reaches a server as the next version of a model directory, or by a command."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kerf.core.data import Port
from kerf.core.errors import KerfError
from kerf.utils.files import flush_to_disk
from kerf.utils.text import printable

REQUEST = "request.json"


def check_model_directory(directory: Path) -> None:
    existing = next(p for p in (directory, *directory.absolute().parents) if os.path.lexists(p))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise KerfError(f"--serving_dir must be a folder that you can write to; {existing} isn't.")
    if (directory / "saved_model.pb").exists():
        raise KerfError(
            f"{directory} is one version of a model. --serving_dir is the folder above, which "
            "holds the numbered versions."
        )


def publish(version: Path, directory: Path) -> Path:
    """Copy a SavedModel in as the next version. A server that polls sees all of it or none."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".kerf-") as scratch:
            draft = Path(shutil.copytree(version, Path(scratch) / "draft"))
            flush_to_disk(draft)
            while True:
                names = [path.name for path in directory.iterdir()]
                numbers = [int(name) for name in names if re.fullmatch("[0-9]+", name)]
                target = directory / str(max(numbers, default=0) + 1)
                try:
                    return draft.rename(target)
                except OSError:
                    if not target.exists():  # Otherwise another run took the number first.
                        raise
    except OSError as error:
        raise KerfError(
            f"Can't add a version to {directory}: {error.strerror or error}. The model is in "
            f"{version}."
        ) from error


def sample_request(inputs: Sequence[Port], signature: str | None = None) -> str:
    kinds = {"bool": bool, "string": str}
    zeros = {p.name: p.zeros().astype(kinds.get(p.dtype, int)).tolist() for p in inputs}
    named = {"signature_name": signature} if signature else {}
    return json.dumps({**named, "inputs": zeros}, separators=(",", ":")) + "\n"


def commands(model_name: str, directory: Path, request: Path, flags: Sequence[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9_\-]+", "_", model_name).strip("_-") or "model"
    mount = io.StringIO()  # Docker reads this as a row of a .csv file.
    fields = ["type=bind", f"source={directory.resolve()}", f"target=/models/{name}", "readonly"]
    csv.writer(mount, lineterminator="").writerow(fields)
    serve = ["docker", "run", "--rm", "-p", "8501:8501", "--mount", mount.getvalue()]
    serve += ["-e", f"MODEL_NAME={name}", "tensorflow/serving", *flags]
    url = f"http://localhost:8501/v1/models/{name}:predict"
    lines = [shlex.join(serve), shlex.join(["curl", "-d", f"@{request.resolve()}", url])]
    return "\n".join(["To serve it and ask it:", *(f"  {printable(line)}" for line in lines)])
