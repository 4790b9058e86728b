"""llama.cpp quantizes SmolLM2-135M, with an importance matrix from WikiText-2's `valid`.

Usage: python -m benchmarks.llama_cpp tokens|speed|small|KIND DATA_FOLDER OUT_FOLDER

Its programs must be on the PATH. `tokens` only writes the test's windows, for Kerf's side.
`speed` times a file of 4 bits, whose values don't matter. `small` finds the smallest kind of file
whose perplexity is within 50% of the float one's.
"""

import bisect
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Record

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW, WINDOWS = 512, 39
"""Its perplexity is that of the second half of each window."""
THREADS = 2
_SMALL = ("IQ1_S", "IQ2_XXS", "IQ2_M", "Q2_K_S", "IQ3_XXS", "Q2_K", "IQ3_S", "Q4_0")
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def _write_floats(path: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    config, tokenizer = (
        json.loads((folder / f"{x}.json").read_bytes()) for x in ("config", "tokenizer")
    )
    writer, heads = gguf.GGUFWriter(path, "llama"), config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(width := config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    words = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types([3 if word in special else 1 for word in words])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # Its rotary embedding pairs neighbours.
            values = values.reshape(-1, 2, width // 2, values.shape[1]).swapaxes(1, 2)
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        writer.add_tensor(name, values.reshape(stored.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(program: str, *arguments: Any) -> Any:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def _minutes(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) / 60


def main(task: str, data: Path, out: Path) -> Record:
    floats, matrix, test = out / "F32.gguf", out / "imatrix.gguf", out / "test.txt"
    converting = _minutes(_write_floats, floats)
    test.write_text((data / "wikitext2/wiki.test.raw").read_text("utf-8")[:120_000], "utf-8")
    tokens = json.loads(_run("tokenize", "-m", floats, "-f", test, "--ids", "--no-escape").stdout)
    np.save(out / "windows.npy", np.reshape(tokens[: WINDOWS * WINDOW], (WINDOWS, WINDOW)))
    if task == "tokens":
        return {}
    if task == "speed":
        _run("quantize", floats, path := out / "Q4_0.gguf", "Q4_0", THREADS)
        return {"kind": "Q4_0", "megabytes": path.stat().st_size / 1e6} | speeds(path)
    common = ("-t", THREADS, "-c", WINDOW, "-b", WINDOW, "--no-escape")
    given = ("-f", data / "wikitext2/wiki.valid.raw", "--chunks", 20, "--no-ppl", "-o", matrix)
    calibrating = cache(partial(_minutes, _run, "imatrix", "-m", floats, *given, *common))

    @cache
    def written(kind: str) -> Record:
        path, minutes = out / f"{kind}.gguf", converting
        if path != floats:
            minutes += calibrating()
            minutes += _minutes(_run, "quantize", "--imatrix", matrix, floats, path, kind, THREADS)
        return {"kind": kind, "megabytes": path.stat().st_size / 1e6, "minutes": minutes}

    @cache
    def measured(kind: str) -> Record:
        figures = written(kind)
        given = ("-m", out / f"{kind}.gguf", "-f", test, "--chunks", WINDOWS)
        text = "".join(
            x for x in vars(_run("perplexity", *given, *common)).values() if isinstance(x, str)
        )
        figures["perplexity"] = float(re.findall(r"PPL = ([\d.]+)", text)[-1])
        print(figures, flush=True)
        return figures

    if task == "small":
        kinds = sorted(_SMALL, key=lambda kind: written(kind)["megabytes"])
        most = 1.5 * measured("F32")["perplexity"]
        first = bisect.bisect(kinds[:-1], False, key=lambda x: measured(x)["perplexity"] < most)
        task = kinds[first]
    return measured(task) | speeds(out / f"{task}.gguf")


def speeds(path: Path) -> Record:
    """Time 128 tokens of prompt, and 64 more after them, as Kerf's report does."""
    common = ("-m", path, "-t", THREADS, "-r", 3, "-o", "json")
    tests = {"prefill": ("-p", 128, "-n", 0), "decode": ("-p", 0, "-n", 64, "-d", 128)}
    return {k: json.loads(_run("bench", *common, *x).stdout)[0]["avg_ts"] for k, x in tests.items()}


if __name__ == "__main__":
    results = Path(sys.argv[3])
    (results / "report.json").write_text(json.dumps(main(sys.argv[1], Path(sys.argv[2]), results)))
