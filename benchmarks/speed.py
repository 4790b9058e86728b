"""This suite times what Kerf adds to the arithmetic of a roll-out and of a step, at two depths.

Usage: python -m benchmarks.speed FLAGS_AS_JSON overhead|BLOCKS OUT_FOLDER
"""

import json
import math
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import subjects
from benchmarks.harness import Bench, Record, markdown
from benchmarks.lab import Lab
from kerf.cli import configure_process
from kerf.core.space import Choice, Score

_LEARNERS = {
    "weight-sparse": {"sparsity": 0.9},
    "channel-pruned": {"keep_flops": 0.5},
    "mixed-quant": {"average_bits": 2.5},
    "non-uniform-quant": {"average_bits": 2.5},
}
_BLOCKS = (4, 40)


def table(bench: Bench) -> str:
    rows = []
    for name, budget in list(_LEARNERS.items())[: 1 if bench.quick else None]:
        flags = {"learner": name, **budget}
        row = [f"`{name}`", "not run", "", "", ""]
        if run := bench.module(
            f"speed-{name}", "speed", subjects.resnet8(bench) | flags, "overhead"
        ):
            row[1:3] = (f"{a / b:.2f} ({a:.0f} ms)" for a, b in (run["rollout"], run["step"]))
        depths = () if bench.quick or name == "non-uniform-quant" else _BLOCKS
        runs = [bench.module(f"depth-{name}-{n}", "speed", flags, n) for n in depths]
        if runs and runs[0] and runs[1]:
            row[3:] = (f"{runs[1][key] / runs[0][key]:.1f}" for key in ("milliseconds", "memory"))
        rows.append(row)
    header = ["Learner", "Roll-out", "Step", "Ten times as deep: time", "Memory"]
    return markdown(header, [["Target", "1.30", "1.15", "12", "12"], *rows])


def _rollouts(lab: Lab, beside: Callable[[], object]) -> tuple[float, float]:
    """Return the mean milliseconds of a whole roll-out with no plan dropped, and of `beside`."""
    from kerf.rl_agents.ddpg.search import Tactics, ddpg

    problem, marks = lab.problem(rollouts=65), []

    def marked(choice: Choice, limit: float) -> Score:
        if len(problem.trials) >= 10:  # By then every graph is traced.
            start = time.perf_counter()
            beside()
            marks.append((start, time.perf_counter()))
        return lab.learner.divergence(choice, limit)

    problem.divergence = marked
    ddpg(problem, Tactics(tolerance=math.inf))
    starts, ends = np.array(marks).T
    return 1000 * np.mean(starts[1:] - ends[:-1]), 1000 * np.mean(ends - starts)


def _steps(lab: Lab) -> tuple[float, float]:
    """Return the milliseconds of Kerf's step, and of Keras's plus the teacher's pass."""
    import tensorflow as tf

    from kerf.data_sources.augment import Augmentation
    from kerf.recovery.step import Recipe, traced_step
    from kerf.recovery.trainer import advance
    from kerf.rl_agents.baselines import same_share
    from kerf.rl_agents.rl_helper import RLHelper
    from kerf.targets.timing import time_alternately

    learner = lab.learner
    subject = learner.source
    student = learner.apply(learner.final_levels(same_share(RLHelper(learner.space))))
    plain = student.net.copy().model
    plain.compile("adam", "sparse_categorical_crossentropy")
    recipe = Recipe("", 1400, 64, None, 0.5, Augmentation())
    run, _ = traced_step(subject, student, recipe, learner.execution.devices)
    batch = next(subject.data.train.shuffled(64, 0))
    inputs, labels = batch.inputs, batch.labels
    tensors = [tf.constant(values) for values in (1.0, 0.01, *inputs, *labels)]
    keras_step = partial(tf.function(plain.train_step), tuple(tensors[2:]))

    def own_step() -> None:
        advance(student.net, student.constraints, 0, 1400)
        run(*tensors)

    teacher = partial(subject.teacher.predict, inputs)
    ours, *theirs = time_alternately([own_step, keras_step, teacher], seconds=5)
    return ours, sum(theirs)


def _overhead(flags: Record) -> Record:
    lab = Lab(flags)
    subject = lab.learner.source
    batches = [batch.inputs for batch in subject.score_samples.batches(64)]
    rollout = _rollouts(lab, lambda: [subject.net.predict(inputs) for inputs in batches])
    return {"rollout": rollout, "step": _steps(lab)}


def _depth(flags: Record, blocks: int, out: Path) -> Record:
    """Compress a residual net with random weights. Memory counts from before Kerf sees it."""
    configure_process(verbose=False)
    import keras

    keras.utils.set_random_seed(0)
    conv = partial(keras.layers.Conv2D, 32, 3, padding="same")
    x = conv()(image := keras.Input((8, 8, 3)))
    for _ in range(blocks):
        x = x + 0.2 * conv()(conv(activation="relu")(x))
    model = keras.Model(image, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))
    np.savez(out / "data.npz", x_train=np.random.default_rng(0).normal(size=(3000, 8, 8, 3)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    given: dict[str, Any] = {"dataset": out / "data.npz", "score_samples": 256}
    lab = Lab(flags | given | {"calibration_samples": 128}, model)
    milliseconds, _ = _rollouts(lab, lambda: None)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"milliseconds": milliseconds, "memory": memory}


if __name__ == "__main__":
    settings, what, folder = json.loads(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    found = _overhead(settings) if what == "overhead" else _depth(settings, int(what), folder)
    (folder / "report.json").write_text(json.dumps(found))
