"""SmolLM2-135M in LiteRT-LM stands beside llama.cpp's files of the same size, with one seed."""

from functools import partial

from benchmarks.harness import Bench, Record
from benchmarks.llama_cpp import MODEL, THREADS
from benchmarks.tables import PEAK, Row, Table, TableColumn

_REPORTED = 8000
"""A run tests on this many characters. The table's figures are from the longer windows."""
_ROUNDING = 500
"""A recorded size may be this many bytes over the file's."""


def _scored(name: str, source: object, bench: Bench) -> Record:
    bench.module("language-tokens", "llama_cpp", "tokens", bench.given("data"), lasting=True)
    given = (source, bench.results / "language-tokens/windows.npy")
    return bench.module(f"language-{name}-scored", "language_runs", *given, lasting=name == "keras")


def _peer(name: str, bench: Bench) -> Record:
    run = bench.module(f"language-peer-{name}", "llama_cpp", name, bench.given("data"))
    base = run if name == "F32" else _recorded("peer-float")
    keys = ("kind", "megabytes", "perplexity", "prefill", "decode", "minutes")
    figures = {key: run[key] for key in keys}
    return figures | {"rise": 100 * (run["perplexity"] / base["perplexity"] - 1)}


def _peer_speed(bench: Bench) -> Record:
    run = bench.module("language-peer-4", "llama_cpp", "speed", bench.given("data"))
    return {key: run[key] for key in ("kind", "megabytes", "prefill", "decode")}


def _recorded(row: str) -> Record:
    """The float model and the peer's files don't change with Kerf, so their rows come first."""
    return dict(TABLES[0].records()[row]["figures"])


def _kerf(name: str, flags: Record, bench: Bench) -> Record:
    (folder := bench.results / "language-text").mkdir(parents=True, exist_ok=True)
    for split, source, length in (("train", "valid", None), ("test", "test", _REPORTED)):
        text = (bench.given("data") / f"wikitext2/wiki.{source}.raw").read_text("utf-8")
        (folder / f"{split}.txt").write_text(text[:length], "utf-8")
    flags = flags or {"max_bytes": int(1e6 * _recorded(f"peer-{name}")["megabytes"]) - _ROUNDING}
    given = {"model": f"hf://{MODEL}", "dataset": folder, "deploy": "litert-lm"}
    run = bench.kerf(f"language-{name}", given | flags | {"latency_threads": THREADS})
    file, path = run["files"]["litert-lm"], bench.results / f"language-{name}/model.litertlm"
    timed = {x: file["generation"][f"{x}_tokens_a_second"] for x in ("prefill", "decode")}
    ours, base = _scored(name, path, bench)["perplexity"], _recorded("keras")["perplexity"]
    return {
        "kind": ", ".join(
            f"{count} {kind}" for kind, count in sorted(file["kernel_types"].items())
        ),
        "megabytes": file["bytes"] / 1e6,
        "perplexity": ours,
        "rise": 100 * (ours / base - 1),
        **timed,
        "minutes": run["wall_seconds"] / 60,
        "peak_gb": run["peak_gb"],
    }


def _speed(bench: Bench) -> Record:
    run = _scored("4", "nearest", bench)
    return {key: run[key] for key in ("kind", "megabytes", "prefill", "decode")}


def _keras(bench: Bench) -> Record:
    return {key: _scored("keras", "keras", bench)[key] for key in ("perplexity", "decode")}


_COLUMNS = {
    "kind": TableColumn("Kernels"),
    "megabytes": TableColumn("MB", ".1f"),
    "perplexity": TableColumn("Perplexity", ".2f"),
    "rise": TableColumn("Rise, %", ".1f"),
    "prefill": TableColumn("Prefill", ".0f"),
    "decode": TableColumn("Decode", ".0f"),
    "minutes": TableColumn("Minutes", ".1f"),
    "peak_gb": PEAK,
}
_ROWS = [
    Row("keras", "KerasHub, float", _keras),
    Row("peer-float", "llama.cpp, float", partial(_peer, "F32")),
    Row("8", "Kerf, 8 bits", partial(_kerf, "8", {"weight_bits": 8})),
    Row("peer-usual", "llama.cpp's usual file", partial(_peer, "Q4_K_M")),
    Row("usual", "Kerf at its bytes", partial(_kerf, "usual", {})),
    Row("peer-small", "llama.cpp's smallest within 50%", partial(_peer, "small")),
    Row("small", "Kerf at its bytes", partial(_kerf, "small", {})),
    Row("peer-4", "llama.cpp, 4 bits", _peer_speed),
    Row("4", "Kerf, 4 bits", _speed),
]
TABLES = [Table("language", "generating", "SmolLM2-135M", _COLUMNS, _ROWS)]
