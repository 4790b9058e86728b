"""A language model's file comes with what its engine has shown."""

from kerf.core.report import GenerationReport


def engine_note(found: GenerationReport) -> str:
    return (
        f"In its engine, on {found['threads']} thread(s), it reads "
        f"{found['prefill_tokens_a_second']:,.0f} tokens a second and writes "
        f"{found['decode_tokens_a_second']:,.0f}. On {found['scored_tokens']:,} test tokens the "
        f"engine scores a perplexity of {found['perplexity']:.2f}, and the file's graph, which the "
        f"other figures are from, {found['perplexity_of_graph']:.2f}. Of the tokens below, the "
        f"compressed Keras model would choose {found['agreement']:.0%} too."
    )


def answer_rows(found: GenerationReport) -> list[list[str]]:
    rows = ([each["prompt"], each["before"], each["after"]] for each in found["answers"])
    return [["prompt", "the original", "the file"], *rows]
