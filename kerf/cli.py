"""This is the command line. Only this module sets anything for the whole process."""

import dataclasses
import io
import logging
import os
import sys
import time
import warnings
from contextlib import ExitStack

import kerf
from kerf.config import flags, targets
from kerf.config.aliases import named_in
from kerf.config.checks import UserObjects, is_chief, resolve
from kerf.config.settings import Settings
from kerf.core.errors import KerfError
from kerf.core.report import Report
from kerf.run import folder as run_folder
from kerf.run.resuming import is_finished
from kerf.utils import allocator, onednn
from kerf.utils.console import Console
from kerf.utils.text import printable


def main() -> None:
    arguments = sys.argv[1:]
    if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(arguments):
        print(flags.help_text(full="--helpfull" in arguments))
        return
    if "--version" in arguments:
        print(f"kerf {kerf.__version__}")
        return
    try:
        with ExitStack() as stack:
            if status := _run(arguments, stack):
                sys.exit(status)
    except KerfError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("\nInterrupted. --resume goes on from what was kept.", file=sys.stderr)
        sys.exit(130)


def _run(arguments: list[str], stack: ExitStack) -> int:
    """Return the exit status."""
    if arguments[:1] == ["compare"]:
        return _compare(arguments[1:])
    keywords = flags.read(arguments)
    settings, given = Settings.from_keywords(keywords), UserObjects(named=named_in(keywords))
    console, writes = Console(settings.quiet), is_chief(settings, given)
    settings, plan = resolve(settings, console, given)
    compresses = not (settings.measure_latency or settings.inspect)
    if settings.output_dir is None and writes and compresses:
        folder = stack.enter_context(run_folder.fresh(str(settings.learner)))
        settings = dataclasses.replace(settings, output_dir=str(folder))
    configure_process(settings.verbose)
    if targets.deployed(settings).generates:
        allocator.free_promptly()

    for target in targets.exported(settings) if compresses and writes else ():
        target.start()  # It can load what it needs while this process loads TensorFlow.

    from kerf import pipeline  # TensorFlow reads its environment when it is imported.
    from kerf.commands import inspect, latency

    if settings.inspect:
        with pipeline.explained():
            print(inspect.inspection(settings, console))
        return 0
    if settings.measure_latency:
        with pipeline.explained():
            latency.measure_latency(settings, console)
        print(f"Wrote {printable(settings.measure_latency)}. Pass it as --latency_table.")
        return 0
    finished = is_finished(settings)
    result = pipeline.run(given, settings, plan, console)
    if finished:
        print(f"\n{result.summary()}\n\nThat run had already finished.")
    elif writes:
        seconds = time.perf_counter() - console.started
        print(f"\n{result.summary()}\n")
        print(
            f"Wrote {printable(str(settings.output_dir))} in {seconds:.0f} s; open its report.html."
        )
    if not result.unmet:
        return 0
    status, lead = _failure(result.report)
    print(f"error: {lead}. {printable(' '.join(result.unmet))}", file=sys.stderr)
    return status


def _compare(arguments: list[str]) -> int:
    if len(arguments) < 2 or any(each.startswith("-") for each in arguments[:2]):
        raise KerfError("Write kerf compare ORIGINAL FILE, and then --dataset and any other flags.")
    settings = flags.parse([*arguments[2:], f"--model={arguments[0]}", "--inspect"])
    settings = resolve(settings, console := Console(settings.quiet), UserObjects())[0]
    configure_process(settings.verbose)

    from kerf import pipeline
    from kerf.commands.compare import comparison

    with pipeline.explained():
        print(comparison(settings, arguments[1], console))
    return 0


def _failure(report: Report) -> tuple[int, str]:
    """Return the exit status of the gravest thing that is unmet, and its name."""
    if any("mismatch" in file for file in report["files"].values()):
        return 5, "a file answers wrongly"
    if "max_drop" in report["unmet"]:
        return 4, "the drop is too large"
    return 3, "the budget is not met"


def configure_process(verbose: bool) -> None:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    onednn.turn_on()
    allocator.owns_process = True
    # NumPy's idle threads otherwise spin on the cores that TensorFlow needs next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if verbose:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    # TensorFlow and LiteRT write to descriptor 2 whatever the log level, so Python gets another.
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
