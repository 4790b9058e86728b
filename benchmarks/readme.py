"""The README's figures are cells of the docs' tables."""

from collections.abc import Callable

from benchmarks.suites import TABLES
from benchmarks.tables import markdown, mean


def _cell(row: str, result: str, time: str = "") -> str:
    """Fill the forms in with the row's figures, by their keys. Sizes are in bytes, KB and MB."""
    table, name = row.split("/")
    given = TABLES[table].records()[name]["figures"].items()
    figures = {key: mean(value) for key, value in given if not isinstance(value, str)}
    for key in figures.keys() & {"bytes", "ram"}:
        figures |= {f"{key}_kb": figures[key] / 1e3, f"{key}_mb": figures[key] / 1e6}
    return f"{result}{f' ({time})' if time else ''}".format(**figures)


def _headlines() -> str:
    seconds, minutes = "{seconds:.0f} s", "{minutes:.1f} min"
    server = "{ms_1:.2f} ms for one image; accuracy {accuracy:.1f}"
    phone = "{bytes_mb:.1f} MB; top-1 {accuracy:.1f}; {time:.2f} of the float time"
    board = "{bytes_kb:.0f} KB of flash and {ram_kb:.0f} KB of RAM; accuracy {accuracy:.1f}"
    language = "{megabytes:.0f} MB; perplexity up {rise:.1f}%"
    rows = [
        [
            "[A server](docs/serving.md#measurements): ResNet-20, in TF-Serving's LiteRT mode",
            _cell("server/litert", server, seconds),
            "`model.export`: " + _cell("server/stock", server, seconds),
        ],
        [
            "[A phone](docs/phones.md#measurements): MobileNetV3-small at 8 bits",
            _cell("phones/mobilenet-8", phone, minutes),
            "The stock converter: " + _cell("phones/mobilenet-dynamic", phone, minutes),
        ],
        [
            "[A microcontroller](docs/microcontrollers.md#measurements): ResNet-8",
            _cell("micro/resnet8", board, minutes),
            "MLPerf Tiny's ready-made file: " + _cell("micro/reference", board),
        ],
        [
            "[A language model](docs/generating.md#measurements): SmolLM2-135M",
            _cell("language/usual", language, minutes),
            "llama.cpp's `Q4_K_M`: " + _cell("language/peer-usual", language, minutes),
        ],
    ]
    return markdown(["For", "Kerf, and the time that it took", "Without Kerf"], rows)


def _against_peers() -> str:
    def cell(row: str, sized: bool) -> str:
        return _cell(row, "{accuracy:.1f}" + ", in {bytes_kb:.0f} KB" * sized)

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
