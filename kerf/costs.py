"""The `Cost` that the pipeline hands to a learner."""

import tempfile
from pathlib import Path

from kerf.core.errors import ExportError, KerfError
from kerf.core.quantized import Quantized
from kerf.nets.net import Net
from kerf.targets.checking import EXPORTERS
from kerf.targets.deployment import Latency
from kerf.utils.files import size_on_disk


class Costs(Latency):
    def file_bytes(self, file: str, net: Net, quantized: Quantized) -> int:
        exporter = EXPORTERS[file]
        with tempfile.TemporaryDirectory(prefix="kerf-") as folder:
            path = Path(folder) / exporter.filename
            try:
                exporter.write(net, path, quantized)
            except ExportError as error:
                raise KerfError(
                    f"--max_bytes is for {exporter.filename}, which can't be written: {error}. "
                    "Choose another --deploy."
                ) from error
            return size_on_disk(path)
