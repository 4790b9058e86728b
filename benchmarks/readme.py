"""The README's figures are cells of the docs' tables."""

from collections.abc import Callable

from benchmarks.suites import TABLES
from benchmarks.tables import markdown, mean


def _figure(path: str) -> float:
    """The path names a table, a row and a column. Of several seeds, this is the mean."""
    table, row, column = path.split("/")
    return mean(TABLES[table].records()[row]["figures"][column])


def _change(row: str, original: str, column: str, form: str, divisor: int = 1) -> str:
    after, before = (_figure(f"{each}/{column}") / divisor for each in (row, original))
    return f"{before:{form}} to {after:{form}}"


def _headlines() -> str:
    server, bert, board = "serving/resnet20-5-litert", "hub/distilbert-auto", "micro/resnet8"
    rows = [
        [
            "[A server](docs/serving.md#measurements)",
            "ResNet-20 at 8 bits, for TF-Serving's LiteRT mode",
            f"{_change(server, 'serving/resnet20-0-stock', 'ms_1', '.2f')} ms for one image",
        ],
        [
            "[A transformer](docs/pretrained.md#measurements)",
            "DistilBERT on SST-2, with no fine-tuning",
            f"{_change(bert, 'hub/distilbert', 'mb', '.0f')} MB, in {_figure(bert + '/time'):.2f} "
            f"of the time; accuracy {_change(bert, 'hub/distilbert', 'metric', '.1f')}",
        ],
        [
            "[A microcontroller](docs/microcontrollers.md#measurements)",
            "MLPerf Tiny's ResNet-8, in TFLite Micro",
            f"{_change(board, 'micro/reference', 'bytes', '.0f', 1000)} KB of flash and "
            f"{_change(board, 'micro/reference', 'ram', '.0f', 1000)} KB of RAM, at an accuracy of "
            f"{_figure(board + '/accuracy'):.1f}",
        ],
    ]
    return markdown(["For", "Model", "Result"], rows)


def _against_peers() -> str:
    def cell(row: str, sized: bool) -> str:
        size = f", in {_figure(row + '/bytes') / 1000:.0f} KB" if sized else ""
        return f"{_figure(row + '/accuracy'):.1f}{size}"

    pairs = [
        ("ResNet-8, 90% sparse", "1,400", "sparsity/kerf-90", "sparsity/tfmot-90", "tfmot"),
        ("ResNet-8, 4 bits", "None", "quantization/4", "quantization/edge-4", "ai-edge-quantizer"),
        ("ResNet-8, 4 bits", "1,400", "quantization/4-tuned", "quantization/tfmot-4", "tfmot"),
    ]
    rows = [
        [title, steps, cell(ours, "bits" in title), f"{cell(theirs, 'bits' in title)} ({peer})"]
        for title, steps, ours, theirs, peer in pairs
    ]
    return markdown(["Model and budget", "Fine-tuning steps", "Kerf", "Peer"], rows)


BLOCKS: dict[str, Callable[[], str]] = {"headlines": _headlines, "peers": _against_peers}
