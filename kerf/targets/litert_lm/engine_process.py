"""A child process runs a file in LiteRT-LM, which aborts on some faults and loads no TensorFlow.

It reads one line of JSON, and answers with one.
"""

import json
import os
import sys
from typing import Any

_NO_CACHE = ":nocache"
"""The engine would otherwise write its packed weights beside the file."""


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    print(json.dumps(_examined(**json.loads(sys.stdin.readline()))), file=answers)


def _examined(
    path: str, threads: int, texts: list[list[int]], prompts: list[str], counts: dict[str, int]
) -> dict[str, Any]:
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    with litert_lm.Engine(path, cache_dir=_NO_CACHE) as engine:
        scored = [each for tokens in texts if (each := _scored(engine, tokens))]
        answered = [_answered(engine, prompt, counts["answer"]) for prompt in prompts]
    backend = litert_lm.Backend.CPU(thread_count=threads)
    given = (path, backend, counts["prefill"], counts["decode"])
    timed = litert_lm.Benchmark(*given, cache_dir=_NO_CACHE).run()
    speeds = [timed.last_prefill_tokens_per_second, timed.last_decode_tokens_per_second]
    return {"scored": scored, "answered": answered, "speeds": speeds}


def _scored(engine: Any, tokens: list[int]) -> dict[str, Any] | None:
    """The engine takes only text, so the tokens go there and back. It scores all but the start."""
    middle = max(len(tokens) // 4, 1)
    start, rest = (engine.detokenize(part) for part in (tokens[:middle], tokens[middle:]))
    if not (start and rest):
        return None
    with engine.create_session(apply_prompt_template=False) as session:
        session.run_prefill([start])
        (scores,) = session.run_text_scoring([rest], True).token_scores
    return {"start": engine.tokenize(start), "rest": engine.tokenize(rest), "scores": scores}


def _answered(engine: Any, prompt: str, most: int) -> dict[str, Any]:
    import litert_lm

    greedy = litert_lm.SamplerConfig(top_k=1, top_p=1.0, temperature=1.0)
    with engine.create_conversation(sampler_config=greedy, max_output_tokens=most) as chat:
        rendered, message = chat.render_message_to_string(prompt), chat.send_message(prompt)
    text = "".join(part.get("text", "") for part in dict(message).get("content", ()))
    return {"asked": engine.tokenize(rendered), "text": text, "tokens": engine.tokenize(text)}
