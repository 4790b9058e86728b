"""The quantizers stand beside the stock converter, ai-edge-quantizer and tfmot."""

from functools import partial

from benchmarks import own_loop
from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import STEPS, peer_figures, resnet
from benchmarks.tables import ACCURACY, BYTES, FIT_SECONDS, SECONDS, Row, Table, TableColumn

_RATES = (0.001, 0.003)
_OWN_LOOP = {"learner": "uniform-quant", "weight_bits": 4, "exports": "litert"}


def _kerf(name: str, title: str, file: str, steps: int, **flags: object) -> Row:
    def measure(bench: Bench) -> Record:
        given = {"learner": "uniform-quant", "finetune_steps": steps, "exports": file, **flags}
        return of_file(bench.over_seeds(f"quant-{name}", resnet(8, bench) | given), file)

    return Row(name, title, measure)


def _peer(
    name: str, title: str, module: str, given: list[object], rates: tuple[float, ...] = ()
) -> Row:
    return Row(name, title, partial(peer_figures, module=module, given=given, rates=rates))


TABLES = [
    Table(
        "quantization",
        "benchmarks",
        "ResNet-8",
        {
            "accuracy": ACCURACY,
            "bytes": BYTES,
            "seconds": SECONDS,
            "fit_seconds": FIT_SECONDS,
            "settings": TableColumn("Settings"),
        },
        [
            _kerf("8", "**8 bits**, Kerf", "litert", 0),
            _peer("stock-8", "The stock converter", "converters", ["stock", 8]),
            _peer("edge-8", "ai-edge-quantizer", "converters", ["aeq", 8]),
            _kerf("4", "**4 bits**, Kerf", "litert", 0, weight_bits=4),
            _peer("edge-4", "ai-edge-quantizer", "converters", ["aeq", 4]),
            _kerf("4-tuned", "**4 bits, 1,400 steps**, Kerf", "litert", STEPS, weight_bits=4),
            Row("4-fit", "Kerf, plain `fit`", partial(own_loop.figures, "quant", _OWN_LOOP)),
            _peer(
                "tfmot-4",
                "tfmot, quantization-aware",
                "tfmot_quantizing",
                [4, STEPS],
                _RATES,
            ),
        ],
    )
]
