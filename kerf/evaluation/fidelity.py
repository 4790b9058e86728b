"""A file that rounds its activations may stray only so far from the model that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from kerf.core.noise import Noise
from kerf.core.quantized import Quantized
from kerf.core.ranges import is_bounded
from kerf.evaluation.divergence import full_batches
from kerf.evaluation.head import Form, Head, Kind
from kerf.evaluation.job import Job
from kerf.evaluation.task import SCORING_TEMPERATURE, Predict
from kerf.evaluation.weighting import Weights
from kerf.nets.net import Net
from kerf.nets.tree import Hook, hooked
from kerf.utils.arrays import Array

_DIVERGENCE = 0.01
"""Rounding may add this much to class scores. It is about 1% of a perplexity."""
_OF_DAMAGE = 0.02
"""If it is more, it may add this share of what compressing the weights has cost."""
_VALUE_ERROR = 0.01**2
"""This mean squared error in a value, as a share of its variance, is 1% of its spread."""
_EMBEDDING_WIDTH, _EMBEDDING_ERROR = 128, 0.07**2
"""So wide an output without labels counts by its direction, which keeps a cosine of 0.997."""
_OF_OWN_ERROR = 0.01
"""Nor may rounding add more than this share to a model's error on its labels."""
_DEMANDED = (0.08**2, 0.05)
"""Whoever asks for integers would keep them up to this error in values, and in class scores."""
_HALF_STEP = 1 / 512
"""An int8 output holds a probability no more exactly than this."""
_FEWEST_SAMPLES = 32
_KEPT_BYTES = 2**25


def calibrated(quantized: Quantized, job: Job, demanded: bool) -> Quantized:
    """Add the samples from which an exporter finds the activations' ranges, and checks them."""

    def training() -> Iterator[list[Array]]:
        size = job.profile.batch_size(64)
        # The validation samples are often cut from the user's training data.
        splits = (job.data.train, job.data.validation)
        return (batch.inputs for split in splits for batch in split.batches(size))

    batches = job.range_batches()
    return replace(
        quantized,
        calibration=batches,
        training=training,
        unbounded=unbounded_inputs(batches),
        regresses=job.task.regresses,
        demanded=demanded,
        tolerance=Fidelity(job, demanded),
    )


def unbounded_inputs(batches: Sequence[Sequence[Array]]) -> frozenset[int]:
    """Return the places of the inputs that later samples may take past any calibrated range."""
    columns = enumerate(zip(*batches, strict=True))
    return frozenset(place for place, column in columns if not is_bounded(column))


def hooked_predict(net: Net, hooks: Sequence[tuple[Any, Hook]]) -> Predict:
    """Return the net as it answers under hooks that imitate a file's rounding."""
    fresh = net.with_model(net.model)
    with hooked(hooks):
        _ = fresh.traced
    return fresh.predict


class Fidelity:
    """This is the `Tolerance` of a job's outputs, on validation samples."""

    def __init__(self, job: Job, demanded: bool) -> None:
        self._job, self._demanded = job, demanded
        self._heads = job.task.heads
        self._are_values = np.array([head.kind is Kind.VALUES for head in self._heads])
        self._teacher = self._once(job.teacher.predict)
        self._reference = lru_cache(maxsize=1)(self._once)

    @cached_property
    def batches(self) -> list[list[Array]]:
        return [inputs for inputs, _ in self._samples]

    def excess(self, predict: Predict, reference: Predict) -> float:
        """Return the worst output's error as a multiple of what is allowed."""
        predict, reference = self._once(predict), self._reference(reference)
        errors, own = self._errors(predict, reference)
        allowed = np.array([self._allowed(head) for head in self._heads])
        most = np.inf if self._demanded else _OF_OWN_ERROR * own + 1e-9
        if (errors > allowed).any():
            damage = self._errors(reference, self._teacher)[0]
            allowed = np.maximum(allowed, _OF_DAMAGE * damage)
            # A classifier that was trained with its rounding may be the better for it.
            added = np.maximum(self._errors(predict, self._teacher)[0] - damage, 0)
            errors = np.where(self._are_values, errors, np.minimum(errors, added))
        return float(np.nan_to_num(errors / np.minimum(allowed, most), nan=np.inf).max())

    def _allowed(self, head: Head) -> float:
        is_values = head.kind is Kind.VALUES
        if self._demanded:
            return _DEMANDED[not is_values]
        if is_values and head.labels is None and head.width >= _EMBEDDING_WIDTH:
            return _EMBEDDING_ERROR
        return _VALUE_ERROR if is_values else _DIVERGENCE

    @staticmethod
    def _once(predict: Predict) -> Predict:
        """Keep the answer to each of the batches, as far as they are small."""
        kept: dict[int, list[Array]] = {}

        def answer(inputs: Sequence[Array]) -> list[Array]:
            outputs = kept.get(id(inputs)) or predict(inputs)
            if sum(x.nbytes for each in (*kept.values(), outputs) for x in each) < _KEPT_BYTES:
                kept[id(inputs)] = outputs
            return outputs

        return answer

    @cached_property
    def _samples(self) -> list[tuple[list[Array], dict[int, Array]]]:
        """Return each batch's inputs, and its labels by output."""
        job, validation = self._job, self._job.data.validation
        count = len(job.score_samples)
        count = count if validation.lengths else max(count, _FEWEST_SAMPLES)
        samples = validation.draw(count, job.options.seed, "score")
        batches = full_batches(job, samples, job.profile.batch_size(16))
        return [(batch.inputs, job.task.by_output(batch.labels)) for batch in batches]

    def _errors(self, predict: Predict, reference: Predict) -> tuple[Array, Array]:
        """Return each output's error, and the reference's own where its labels are values."""
        divergences, count = np.zeros(len(self._heads)), 0
        added, own = ([Noise() for _ in self._heads] for _ in range(2))
        for inputs, labels in self._samples:
            count += len(inputs[0])
            answers = zip(self._heads, predict(inputs), reference(inputs), strict=True)
            for index, (head, got, wanted) in enumerate(answers):
                if self._job.net.outputs[index].is_text:
                    continue
                if head.kind is not Kind.VALUES:
                    divergences[index] += len(inputs[0]) * self._divergence(head, got, wanted)
                    continue
                added[index].add(got, wanted)
                if head.form is Form.DENSE and labels[index].shape == wanted.shape:
                    own[index].add(labels[index], wanted)
        errors = divergences / count + [noise.by_channel for noise in added]
        return errors, np.nan_to_num([x.by_channel if x.rows else 1.0 for x in own], nan=1.0)

    def _divergence(self, head: Head, got: Array, wanted: Array) -> float:
        if self._demanded and head.kind in (Kind.PROBABILITIES, Kind.BINARY_PROBABILITIES):
            got = got + np.clip(wanted - got, -_HALF_STEP, _HALF_STEP)
        return float(head.divergence(got, wanted, Weights(), SCORING_TEMPERATURE))
