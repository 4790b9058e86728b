"""These are the pretrained models with their data, and one run of Kerf on any of them.

Usage: python -m benchmarks.hub_cases FLAGS_AS_JSON CASE DATA_FOLDER OUT_FOLDER
"""

import csv
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Record
from kerf.cli import configure_process

PRESETS = {
    "distilbert": "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "gpt2": "hf://openai-community/gpt2",
    "smollm": "hf://HuggingFaceTB/SmolLM2-135M",
    "mobilenet": "hf://timm/mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "hf://timm/efficientnet_b0.ra_in1k",
    "resnet18": "hf://timm/resnet18.a1_in1k",
}


def rows_of(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def _sst2(data: Path, _: Path) -> Record:
    splits = {"train": data / "sst2/train.tsv", "test": data / "sst2/dev.tsv"}
    return {"data": splits, "label_column": "label"}


def _wikitext(characters: int, data: Path, scratch: Path) -> Record:
    """The test split is the start of the test file, where a token has about 4.5 characters."""
    text = (data / "wikitext2/wiki.test.raw").read_text("utf-8")[:characters]
    (scratch / "test.txt").write_text(text, "utf-8")
    return {"data": {"train": data / "wikitext2/wiki.valid.raw", "test": scratch / "test.txt"}}


def _photos(data: Path, _: Path) -> Record:
    from PIL import Image

    rows = rows_of(data / "photos/labels.csv")[1:]
    paths = (data / "photos/images" / row[0] for row in rows)
    x = np.stack([np.asarray(Image.open(path).convert("RGB"))[16:240, 16:240] for path in paths])
    y, train = np.array([int(row[1]) for row in rows]), np.arange(len(rows)) % 4 == 0
    return {"data": {"train": (x[train], y[train]), "test": (x[~train], y[~train])}}


DATA: dict[str, Callable[[Path, Path], Record]] = {
    "distilbert": _sst2,
    "gpt2": partial(_wikitext, 224_000),
    "smollm": partial(_wikitext, 40_000),
    "mobilenet": _photos,
    "efficientnet": _photos,
    "resnet18": _photos,
}


def main(flags: Record, case: str, data: Path, out: Path) -> Record:
    start = time.perf_counter()
    configure_process(verbose=False)
    import kerf

    with tempfile.TemporaryDirectory() as scratch:
        given = DATA[case](data, Path(scratch)) | {"output_dir": out / "run", "overwrite": True}
        report: Record = dict(kerf.compress(PRESETS[case], **given, **flags).report)
    report["run_seconds"], report["cpu_seconds"] = time.perf_counter() - start, time.process_time()
    report["run_gb"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return report


if __name__ == "__main__":
    folder = Path(sys.argv[4])
    found = main(json.loads(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), folder)
    (folder / "report.json").write_text(json.dumps(found))
