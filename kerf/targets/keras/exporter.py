"""model.keras is written deflated, so that zeros take almost no room."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from kerf.core.quantized import Quantized
from kerf.evaluation.task import Predict
from kerf.nets.loading import load_model
from kerf.nets.net import Net
from kerf.nets.opening.closing import closed
from kerf.nets.rewrite import custom_objects
from kerf.targets.exporter import Exporter, ExportNotes


class KerasExporter(Exporter):
    def write(self, net: Net, path: Path, quantized: Quantized) -> ExportNotes:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            stored = Path(folder) / path.name
            (net.model if net.decoder else closed(net)).save(stored)
            with (
                zipfile.ZipFile(stored) as source,
                zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
            ):
                for item in source.infolist():
                    large = item.file_size > zipfile.ZIP64_LIMIT // 2
                    with (
                        source.open(item) as reader,
                        target.open(item.filename, "w", force_zip64=large) as writer,
                    ):
                        shutil.copyfileobj(reader, writer)
            # Keras may take a very high ratio for a zip bomb.
            if stored.stat().st_size > 50 * path.stat().st_size:
                stored.replace(path)
        return ExportNotes()

    def load(self, net: Net, path: Path, threads: int | None = None) -> Predict:
        # Any code in this file came from the model that is already running in this process.
        objects = custom_objects(net.origin.net.model if net.origin else net.model)
        model = keras.saving.load_model(path, objects, compile=False, safe_mode=False)
        return net.with_model(model).predict

    def restore(self, path: Path, objects: Mapping[str, Any], allow_code: bool) -> Any:
        return load_model(path, dict(objects), allow_code) if path.suffix == ".keras" else None


EXPORTER = KerasExporter
