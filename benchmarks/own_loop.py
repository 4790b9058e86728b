"""A prepared ResNet-8 is trained by plain `fit`, on the batches that tfmot gets.

Usage: python -m benchmarks.own_loop FLAGS_AS_JSON OUT_FOLDER
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.harness import Bench, Record, of_file
from benchmarks.subjects import STEPS, resnet
from kerf.cli import configure_process


def figures(name: str, flags: Record, bench: Bench) -> Record:
    given = resnet(8, bench) | flags
    runs = [bench.module(f"fit-{name}-{x}", "own_loop", given | {"seed": x}) for x in bench.seeds]
    return of_file(runs, flags["exports"])


def main(flags: Record, out: Path) -> Record:
    configure_process(verbose=False)
    import kerf
    from benchmarks.peer import batches_of, load_splits

    prepared = kerf.prepare(**flags, finetune_steps=STEPS)
    batches = batches_of(load_splits(flags["dataset"]), flags["seed"])
    start = time.perf_counter()
    prepared.fit(batches, steps_per_epoch=STEPS, verbose=0)
    seconds = time.perf_counter() - start
    result = kerf.finalize(prepared, flags["dataset"])
    result.export(out / "run", overwrite=True)
    return {**result.report, "fit_seconds": seconds}


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    (folder / "report.json").write_text(json.dumps(main(json.loads(sys.argv[1]), folder)))
