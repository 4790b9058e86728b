"""A written file is tried in the real engine, beside its own graph and the Keras models."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logsumexp

from kerf.core.errors import MismatchError
from kerf.core.report import GenerationReport
from kerf.evaluation.job import Job
from kerf.evaluation.task import Predict
from kerf.nets.net import Net
from kerf.targets.children import Child
from kerf.targets.litert_lm import engine_process
from kerf.targets.litert_lm.chat import Chat
from kerf.utils.allocator import give_back
from kerf.utils.arrays import Array

PROMPTS = ("The capital of France is", "Write one line about the sea.", "Why is the sky blue?")
_TEXTS, _TOKENS = 3, 192
_COUNTS = {"answer": 20, "prefill": 128, "decode": 64}
_ALIKE = 0.1
"""The engine runs the same graph a token at a time. Its log-probabilities may be this far off."""


def examined(
    job: Job, net: Net, path: Path, graph: Predict, chat: Chat, threads: int
) -> GenerationReport:
    assert net.origin is not None
    tokenizer, place = net.origin.preprocessor.tokenizer, _place(net, "token_ids")
    special, start = {*tokenizer.special_token_ids}, [] if chat.start is None else [chat.start]
    samples = job.data.test.draw(_TEXTS, 0, "engine").batches(1)
    texts = [[x for x in each.inputs[place][0].tolist() if x not in special] for each in samples]
    counts = {name: min(count, chat.longest // 3) for name, count in _COUNTS.items()}
    texts = [text[: min(_TOKENS, chat.longest // 2)] for text in texts]
    prompts = [prompt[: counts["prefill"]] for prompt in PROMPTS]
    give_back()  # The test passes have left gaps, and the engine needs room.
    found = _asked(path=str(path), threads=threads, texts=texts, prompts=prompts, counts=counts)

    def logits(predict: Predict) -> Callable[[list[int]], Array]:
        return lambda tokens: predict(_inputs(net, [[*start, *tokens]]))[0][0]

    theirs, ours = [], []
    for each in found["scored"]:
        rows = logits(graph)(each["start"] + each["rest"][:-1])[-len(each["rest"]) :]
        ours += [*(rows[np.arange(len(rows)), each["rest"]] - logsumexp(rows, -1))]
        theirs += each["scores"]
    if ours and not (gap := np.abs(np.subtract(theirs, ours)).mean()) <= _ALIKE:
        raise MismatchError(f"in LiteRT-LM its log-probabilities are {gap:.2g} off its graph's")
    same = []
    for each in (each for each in found["answered"] if each["tokens"]):
        rows = logits(net.predict)(each["asked"] + each["tokens"][:-1])[-len(each["tokens"]) :]
        same += [*(rows.argmax(-1) == each["tokens"])]
    asked = [[*start, *each["asked"]] for each in found["answered"]]
    before = _greedy(job.teacher, asked, counts["answer"], chat.stops)
    return {
        "scored_tokens": len(theirs),
        "perplexity": math.exp(-np.mean(theirs or [np.nan])),
        "perplexity_of_graph": math.exp(-np.mean(ours or [np.nan])),
        "agreement": float(np.mean(same or [np.nan])),
        "threads": threads,
        "prefill_tokens_a_second": found["speeds"][0],
        "decode_tokens_a_second": found["speeds"][1],
        "answers": [
            {"prompt": prompt, "before": _text(tokenizer, old), "after": new["text"]}
            for prompt, old, new in zip(prompts, before, found["answered"], strict=True)
        ],
    }


def _asked(**request: Any) -> Any:
    child = Child(engine_process.__name__, "main", None)
    try:
        child.requests.write(f"{json.dumps(request)}\n".encode())
        child.requests.flush()
        if not (answer := child.answers.readline()):
            raise MismatchError(f"LiteRT-LM can't run it, as {child.cause_of_end()}")
        return json.loads(answer)
    finally:
        child.stop()


def _place(net: Net, name: str) -> int:
    return [port.name for port in net.inputs].index(name)


def _inputs(net: Net, texts: Sequence[Sequence[int]]) -> list[Array]:
    """A token sees nothing after it, so zeros at the end of a shorter text change nothing."""
    tokens = np.array([[*text, *[0] * (max(map(len, texts)) - len(text))] for text in texts])
    given = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    return [given[port.name].astype(port.dtype) for port in net.inputs]


def _greedy(net: Net, asked: list[list[int]], most: int, stops: Sequence[int]) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in asked]
    going = list(range(len(asked)))
    while going and len(answers[going[0]]) < most:
        texts = [asked[row] + answers[row] for row in going]
        (logits,) = net.predict(_inputs(net, texts))
        chosen = [
            int(rows[len(text) - 1].argmax()) for rows, text in zip(logits, texts, strict=True)
        ]
        for row, token in [*zip(going, chosen, strict=True)]:
            going.remove(row) if token in stops else answers[row].append(token)
    return answers


def _text(tokenizer: Any, tokens: list[int]) -> str:
    known = [token for token in tokens if token < tokenizer.vocabulary_size()]
    return str(tokenizer.detokenize(known)) if known else ""
