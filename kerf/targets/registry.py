"""The targets are listed here by name. This module loads no TensorFlow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerf.targets.base import Target
from kerf.targets.ethos_u import ACCELERATORS as ACCELERATORS
from kerf.targets.ethos_u import EthosU
from kerf.targets.keras import KerasFile
from kerf.targets.litert import LiteRT
from kerf.targets.litert_lm import LiteRTLM
from kerf.targets.micro import Micro
from kerf.targets.packed import Packed
from kerf.targets.serving import Serving

TARGETS: dict[str, type[Target]] = {
    t.name: t for t in (KerasFile, LiteRT, Serving, Packed, Micro, EthosU, LiteRTLM)
}
DEPLOYABLE = tuple(name for name, target in TARGETS.items() if target is not KerasFile)
DEFAULT = LiteRT.name
"""Sizes, times and drops are this file's unless --deploy names another."""
ANY_WIDTH = Packed.name
"""A budget in bits is for this file unless --deploy names another, as it stores every width."""
SPARE = KerasFile
"""This is written unasked after training, and where no other format can hold the model."""
FOR_RAM = Micro.name
"""--max_ram is for this file unless --deploy names another."""


def restoring_files() -> list[str]:
    return [target.filename for target in TARGETS.values() if target.restores_model]


def restore_model(path: Path, objects: Mapping[str, Any], allow_code: bool) -> Any:
    """Return the Keras model in a file that is some target's, or else None."""
    exporters = (target().exporter for target in TARGETS.values() if target.restores_model)
    models = (exporter.restore(path, objects, allow_code) for exporter in exporters)
    return next((model for model in models if model is not None), None)
