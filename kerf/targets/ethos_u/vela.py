"""Vela compiles a file in a process of its own, and tells the flash, SRAM and cycles."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kerf.core.errors import ExportError
from kerf.utils.text import gist

_WEIGHT_AREAS = {
    "Off-chip Flash": "off_chip_flash_memory_used",
    "On-chip Flash": "on_chip_flash_memory_used",
    "DRAM": "dram_memory_used",
}


@dataclass(frozen=True)
class Compiled:
    content: bytes
    flash: int
    """This is Vela's figure for the weights, scales and tables. The file has commands too."""
    sram: int
    cycles: int
    hertz: float
    cycles_by_output: Counter[str]


def compile_for(accelerator: str, content: bytes, *options: str) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="kerf-") as scratch:
        (source := Path(scratch) / "model.tflite").write_bytes(content)
        command = [sys.executable, "-m", "ethosu.vela", source.name, "--output-dir", "."]
        command += ["--accelerator-config", accelerator, "--verbose-performance", *options]
        command += _system(accelerator)
        # Ctrl-C must not reach it: the run still exports.
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, start_new_session=True
        )
        result = source.with_stem("model_vela")
        if done.returncode or not result.is_file():
            said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-2:]
            raise ExportError(
                f"Vela failed (exit status {done.returncode}): {gist(' '.join(said))}"
            )
        (summary,), layers = (_rows(Path(scratch), name) for name in ("summary", "per-layer"))
        by_output = Counter[str]()
        for layer in layers:
            by_output[layer["Name"]] += int(float(layer["Op Cycles"]))
        return Compiled(
            result.read_bytes(),
            round(1024 * float(summary[_WEIGHT_AREAS[summary["weights_storage_area"]]])),
            round(1024 * float(summary["sram_memory_used"])),
            int(float(summary["cycles_total"])),
            float(summary["core_clock"]),
            by_output,
        )


def _system(accelerator: str) -> list[str]:
    """Choose Arm's example system that has the activations in SRAM and the weights in flash."""
    family = accelerator.split("-")[1].upper()
    system = {"U55": "High_End_Embedded", "U65": "Embedded", "U85": "SYS_Flash_High"}[family]
    chosen = ["--system-config", f"Ethos_{family}_{system}", "--memory-mode", "Shared_Sram"]
    return ["--config", "Arm/vela.ini", *chosen]


def _rows(folder: Path, name: str) -> list[dict[str, str]]:
    texts = (path.read_text("utf-8") for path in folder.glob(f"model_{name}*.csv"))
    return [row for text in texts for row in csv.DictReader(text.splitlines())]
