"""Each block that errs much is trained, alone, to answer as it did before (BRECQ; Li et al., 2021).

A refit sees one layer, and takes it for linear. This sees a block's activations and its shortcut.
It needs no labels, and its inputs are worked out once, so a step runs only that block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.data import Samples
from kerf.core.execution import Execution
from kerf.core.report import BlockReport
from kerf.data_sources.augment import multiplied
from kerf.evaluation.job import Job
from kerf.evaluation.weighting import Weights
from kerf.nets.blocks import Block, at_hand, block_ends, bottlenecks, cut_at, is_language_model
from kerf.nets.net import Net
from kerf.nets.speedups import sped_up
from kerf.nets.tree import hooked
from kerf.recovery.block_training import BlockTrainer, is_rounded, traced_once, widened
from kerf.recovery.compressed import Compressed
from kerf.recovery.constraint import ActivationRange, project
from kerf.recovery.hints import Hint
from kerf.utils.arrays import generator

LABEL = "fit blocks"
_BATCH, _STEPS, _SECONDS = 16, 200, 150
_HEAVY = 100_000_000
"""A net with fewer FLOPs is fine-tuned whole in the time that tracing its blocks would take."""
_HIGH = 0.005
"""A block is fitted if it adds this much error, as a share of its output's variance."""
_CACHED = 100_000_000
"""This many values of a block's inputs take 200 MB. The original's take as much again.

A block's input is taken to be a quarter of the net's largest tensor.
"""
_HELD_OUT = 64


def can_fit_blocks(job: Job) -> bool:
    return job.net.graph is not None and (job.net.takes_an_image or is_language_model(job.net))


def default_steps(job: Job) -> int:
    """Return the steps for each block of a model that is not fine-tuned."""
    if not can_fit_blocks(job) or job.profile.flops < _HEAVY:
        return 0
    # Each step of a language model has a new text, which both nets must also run on.
    return job.affordable(_SECONDS / (5 if is_language_model(job.net) else 3 * _BATCH), 1, _STEPS)


def pays(job: Job, refitted: Compressed) -> bool:
    """A rounded language model has only scales to fit, which take 1% off its divergence."""
    return not (is_language_model(job.net) and any(map(is_rounded, refitted.constraints.values())))


@dataclass
class _Cache:
    """These batches are what the two nets give at the end of a block, and the inputs at hand."""

    ours: list[Any]
    theirs: list[Any]

    @classmethod
    def of(cls, net: Net, samples: Samples) -> "_Cache":
        if is_language_model(net):
            inputs = [[*map(tf.constant, [x.inputs[0], *x.inputs])] for x in samples.batches(1)]
        else:
            inputs = [[tf.cast(x.inputs[0], tf.bfloat16)] for x in samples.batches(_BATCH)]
        return cls(inputs, list(inputs))

    def advance(self, run: Callable[[Any], list[Any]], theirs: Sequence[Sequence[Any]]) -> None:
        self.theirs = [[made[0], *x[1:]] for made, x in zip(theirs, self.ours, strict=True)]
        self.ours = [[run(x)[0], *x[1:]] for x in self.ours]


def _samples(job: Job, steps: int) -> tuple[Samples, Samples]:
    """Return those to train on, and those that judge the training."""
    train, validation, seed = job.data.train, job.data.validation, job.options.seed
    if is_language_model(job.net):
        return train.draw(steps, seed, LABEL), job.score_samples
    count = min(max(steps // 2, 1) * _BATCH, job.affordable(40, _BATCH, 1024))
    count = min(count, max(_CACHED // job.profile.largest_tensor * 4, 4 * _BATCH))
    images = multiplied(train.draw(count, seed, "calibration"), count, seed)
    return images, validation.draw(_HELD_OUT, seed, "score")


def fit_blocks(
    job: Job, start: Compressed, steps: int, execution: Execution
) -> tuple[Compressed, list[BlockReport]]:
    """Fit a learner's start of training, in place, to the net of the job."""
    net, original, seed = start.net, job.net, job.options.seed
    if not (ends := _shared_ends(job, start)):
        return start, []
    if net.takes_an_image and any(map(is_rounded, start.constraints.values())):
        steps = -(-steps // 4)  # Its scales and biases are few.
    ranges = {path: ActivationRange(*x) for path, x in (start.activations or {}).items()}
    train, held = (_Cache.of(net, each) for each in _samples(job, steps))
    pairs = [*zip(ends, cut_at(net, ends), cut_at(original, ends), strict=True)]
    key, reports, entering = net.digest(), list[BlockReport](), 0.0
    rounding = [(net.layers[path], each.hook) for path, each in ranges.items()]
    with sped_up(net, job.precision), sped_up(original, "float32"), hooked(rounding):
        for place, (end, block, theirs) in enumerate(execution.console.track(pairs, LABEL)):
            if execution.must_stop():
                execution.clock.shorten(LABEL)
                break
            trainer, teach = BlockTrainer(job, start, ranges, block), _traced(theirs, net)
            wanted = [*map(teach, held.theirs)]
            loss = _loss(job, start.channels.get(end, Hint()), wanted)
            run, goals = _traced(trainer, net), [*map(teach, train.theirs)]

            def errors(run: Any = run, loss: Any = loss, wanted: Any = wanted) -> Any:
                return np.mean([*map(loss, map(run, held.ours), wanted)], axis=0)

            before = after = errors()
            if trainer.variables and (before[0] - entering > _HIGH or len(before) > 1):
                order = np.resize(generator(seed, LABEL, place).permutation(len(goals)), steps)
                batches = ((train.ours[index], goals[index]) for index in order)
                untrained, work = (
                    trainer.state(),
                    partial(trainer.fit, loss, before, batches, steps),
                )
                trained = execution.checkpoint.remember((LABEL, key, steps, end), work)
                trainer.restore(execution.devices.share(trained))
                if not execution.devices.share(bool((after := errors())[-1] < before[-1])):
                    trainer.restore(untrained)
                    after = before
                reports.append({"end": end, "before": float(before[-1]), "after": float(after[-1])})
            # A transformer's one tensor grows, so its relative error can fall as blocks add more.
            entering = 0 if is_language_model(net) else after[0]
            for cache, made in ((train, goals), (held, wanted)) if place + 1 < len(pairs) else ():
                cache.advance(run, made)
    for path, chain in start.constraints.items():
        for constraint in chain:
            constraint.settle(net.weights[path])
    project(net.weights, start.constraints)
    learned = {path: tuple(each.ends().numpy().tolist()) for path, each in ranges.items()}
    return replace(start, activations=learned or start.activations), reports


def _shared_ends(job: Job, start: Compressed) -> list[str]:
    """Return the ends of the blocks, at tensors that the original has too."""
    if job.net.graph is None or start.net.graph is None:
        return []
    ours, theirs = (
        {step.path: step.node.outputs[0].shape for step in bottlenecks(net.graph, at_hand(net))}
        for net in (start.net, job.net)
        if net.graph
    )
    shared = {x for x in ours.keys() & theirs if ours[x] == theirs[x] or x in start.channels}
    return block_ends(start.net, shared)


def _traced(block: Block | BlockTrainer, net: Net) -> Callable[[Any], list[Any]]:
    """Feature maps are kept as bfloat16, and the net's outputs as they are."""

    def run(given: Any) -> list[Any]:
        features, *outputs = block(widened(given))
        return [tf.cast(features, tf.bfloat16), *outputs]

    return traced_once(run, net)


def _loss(job: Job, hint: Hint, usual: Sequence[Sequence[Any]]) -> Callable[[Any, Any], Any]:
    """Return a function for the features' relative error, and the divergence of any outputs."""
    variance = np.mean([tf.cast(x[0], tf.float32).numpy().var() for x in usual]) + 1e-20
    by_token = is_language_model(job.net)

    def loss(got: Sequence[Any], wanted: Sequence[Any]) -> Any:
        ours, theirs = (tf.cast(each[0], tf.float32) for each in (got, wanted))
        theirs = theirs if hint.kept is None else tf.gather(theirs, hint.kept, axis=hint.axis)
        # A few tokens are a thousand times as large as the others, and a norm evens that out.
        size = (
            tf.reduce_mean(tf.square(theirs), -1, keepdims=True) + 1e-20 if by_token else variance
        )
        terms = [tf.reduce_mean(tf.square(ours - theirs) / size)]
        if outputs := got[1:]:
            terms.append(job.task.divergence(outputs, wanted[1:], [Weights()] * len(outputs)))
        return tf.stack(terms)

    return loss
