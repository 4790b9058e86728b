"""The job is the model that is being compressed, with its teacher, its task and its data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from kerf.core.data import Batch, Data, Port, Samples
from kerf.core.errors import KerfError
from kerf.core.rules import Rule, parse
from kerf.data_sources.augment import multiplied
from kerf.evaluation.measurement import PARTS, Measurement, measure
from kerf.evaluation.meters import KERAS_BATCH, Answers
from kerf.evaluation.output_metrics import OutputMetric
from kerf.evaluation.task import Predict, Task
from kerf.evaluation.weighting import mask_of
from kerf.nets.kernels import Kernel, find_kernels
from kerf.nets.net import Net
from kerf.nets.picking import rules_by_layer
from kerf.nets.profile import Profile, profile
from kerf.nets.speedups import cpu_has_bfloat16, sped_up
from kerf.nets.tree import matches
from kerf.utils.arrays import Array
from kerf.utils.console import Console
from kerf.utils.text import suggestion

_FLOPS_A_SECOND = 1e11
"""Two cores do about this much. Work is counted and not timed, so that a run repeats anywhere."""


@dataclass(frozen=True)
class JobOptions:
    skip_layers: tuple[str, ...]
    skip_first_last: bool
    precision: str
    calibration_samples: int | None
    score_samples: int | None
    seed: int
    effort: float
    rules: str | None = None


@dataclass(frozen=True, eq=False)
class Job:
    net: Net
    """This is a copy of the original, or an earlier stage's result. Its weights never change."""
    teacher: Net
    task: Task
    data: Data
    options: JobOptions
    given: Any = None
    """This is the model as the user gave it, if the user gave one."""

    def with_net(self, net: Net) -> "Job":
        return replace(self, net=net)

    @cached_property
    def profile(self) -> Profile:
        return profile(self.net, self.data.train.take(slice(1)).inputs)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return find_kernels(self.net)[0]

    @cached_property
    def rules(self) -> list[Rule]:
        return parse(self.options.rules)

    @cached_property
    def ruled_layers(self) -> dict[str, list[Rule]]:
        return rules_by_layer(self.net, self.rules)

    @property
    def float_kernels(self) -> frozenset[str]:
        """Return the paths of the kernels whose layers must compute with float activations."""
        rules = ((k.path, self.ruled_layers.get(k.layer_path, ())) for k in self.kernels)
        return frozenset(path for path, own in rules if any(x.float_activations for x in own))

    @cached_property
    def left_alone(self) -> dict[str, str]:
        """Return the layers that the user ruled out, by path, each with the reason."""
        reasons = {}
        for pattern in self.options.skip_layers:
            paths = [path for path in self.net.layers if path and matches(path, pattern)]
            if not paths:
                raise KerfError(
                    f"--skip_layers {pattern!r} matches no layer of the model."
                    + suggestion(pattern, self.net.layers)
                )
            reasons.update(dict.fromkeys(paths, "--skip_layers names it"))
        for path, rules in self.ruled_layers.items():
            if next((rule.skip for rule in rules if rule.skip or rule.bounds), False):
                reasons[path] = "--rules skips it"
        if self.options.skip_first_last:
            for kernel in self.kernels[:1] + self.kernels[-1:]:
                reasons[kernel.layer_path] = "--skip_first_last leaves it alone"
        return reasons

    @cached_property
    def precision(self) -> str:
        if self.options.precision == "float16":
            self._check_fits_float16()
        if self.options.precision != "auto":
            return self.options.precision
        flops, positions = self.profile.flops, self.profile.positions
        spatial = (k for k in self.kernels if k.kind == "convolution")
        convolving = sum(2 * k.size * positions.get(k.path, 0) for k in spatial)
        # In a tiny net, or one of products alone, the casts cost more than the arithmetic saves.
        pays = flops > 10_000_000 and 2 * convolving > flops
        return "bfloat16" if pays and cpu_has_bfloat16() else "float32"

    def _check_fits_float16(self) -> None:
        """No loss scale helps a forward pass that overflows, and all plans would score alike."""
        inputs = next(self.batches(self.score_samples)).inputs
        with sped_up(self.net, "float16"):
            outputs = self.net(inputs)
        pairs = zip(outputs, self.net.predict(inputs), strict=True)
        if any((np.isfinite(full) > np.isfinite(half)).any() for half, full in pairs):
            raise KerfError(
                "Values inside this model pass 65,504, the largest of float16. Give --precision "
                "bfloat16 or float32."
            )

    @cached_property
    def calibration_samples(self) -> Samples:
        usual = max(self.affordable(5, 32, 1024), self.texts_for(self.kernels))
        count = self.options.calibration_samples or usual
        return self.data.train.draw(count, self.options.seed, "calibration")

    @cached_property
    def refit_samples(self) -> Samples:
        """Return the calibration samples, and more for a heavy net of images.

        Its last kernels see few positions of each image, and need eight rows for each input.
        """
        given, data, seed = self.calibration_samples, self.data.train, self.options.seed
        heavy = self.affordable(5, 32, 1024) < self.affordable(math.inf, 32, 1024)
        if self.options.calibration_samples or not heavy or not self.net.takes_an_image:
            return given
        spatial = ((k.layout.shape[1], self.profile.positions.get(k.path, 0)) for k in self.kernels)
        wanted = max((8 * inputs // rows for inputs, rows in spatial if rows > 1), default=0)
        count = max(min(wanted, self.affordable(30, 32, 1024)), len(given))
        return multiplied(data.draw(count, seed, "calibration"), count, seed)

    def texts_for(self, kernels: Sequence[Kernel]) -> int:
        """Return how many texts give the widest of these six tokens for each of its inputs."""
        if (lengths := self.data.train.lengths) is None:
            return 0
        widest = max((k.layout.shape[1] for k in kernels if k.source is not None), default=0)
        return int(6 * self.options.effort * min(widest, 4096) / lengths.typical)

    @property
    def range_samples(self) -> Samples:
        """Return those for the ranges of activations, which need fewer than a refit does."""
        return self.calibration_samples.select(
            slice(self.options.calibration_samples or self.affordable(1, 32, 256))
        )

    def range_batches(self) -> list[list[Array]]:
        """They are small, as a file's interpreter keeps all their tensors beside TensorFlow's."""
        size = max(self.profile.batch_size(64) // 4, self.profile.fewest)
        return [batch.inputs for batch in self.range_samples.batches(size)]

    @cached_property
    def score_samples(self) -> Samples:
        count = self.affordable(0.4, 8, 256)
        if self.data.validation.lengths is not None:  # Texts differ more than images do.
            count = self.affordable(1.3, 4, 256)
        count = self.options.score_samples or count
        return self.data.validation.draw(count, self.options.seed, "score")

    def batches(self, samples: Samples) -> Iterator[Batch]:
        return samples.batches(self.profile.batch_size())

    def specs(
        self, batch: Batch, targets: Sequence[Any] = (), size: int | None = None
    ) -> list[Any]:
        """Describe a batch's inputs, labels and weights, and the teacher's outputs, for tracing."""
        net, is_free = self.net, self.data.train.lengths is not None
        labelled = [net.outputs[index] for index in self.task.losses]

        def spec(port: Port, x: Any) -> Any:
            free = is_free and len(x.shape) > 1 and port.shape[:1] == (None,)
            shape = (size, None, *x.shape[2:]) if free else (size, *x.shape[1:])
            return tf.TensorSpec(shape, tf.as_dtype(x.dtype))

        ports = (net.inputs, labelled, labelled, net.outputs)
        parts = (batch.inputs, batch.labels, batch.weights, targets)
        return [[*map(spec, *pair)] for pair in zip(ports, parts, strict=True)]

    def evaluate(
        self, predict: Predict, samples: Samples, console: Console | None = None, label: str = ""
    ) -> float:
        """Return the main metric of a model or a loaded file."""
        main = self.task.metrics[:1]
        return float(self.measure(predict, samples, console, label, main, parts=1)[0, 0])

    def measure(
        self,
        predict: Predict,
        samples: Samples,
        console: Console | None = None,
        label: str = "",
        output_metrics: Sequence[OutputMetric] = (),
        parts: int = PARTS,
        teacher: Predict | None = None,
    ) -> Measurement:
        """Return every metric, or those of `output_metrics`. A console shows the progress.

        Those of the user's own function come first.
        """
        output_metrics, size = output_metrics or self.task.metrics, -(-len(samples) // parts)
        if own := [each for each in output_metrics if each in self.task.own_metrics]:
            given = (predict, samples, console, label, output_metrics[len(own) :], parts, teacher)
            rest = self.measure(*given) if output_metrics[len(own) :] else np.zeros((0, parts + 1))
            rows = self.task.evaluation.measure(predict, samples, rest.shape[1])
            return np.concatenate([[rows[each.title] for each in own], rest])
        if any(output_metric.meter.pools for output_metric in output_metrics):
            size = -(-size // KERAS_BATCH) * KERAS_BATCH
        else:  # Files are often sorted by class, and the parts must be alike.
            samples = samples.draw(len(samples), 0, "parts")
        count = len(samples.batch_positions(self.profile.batch_size()))
        batches = self.answers(predict, samples, output_metrics, teacher)
        return measure(
            output_metrics, (console or Console(quiet=True)).track(batches, label, count), size
        )

    def answers(
        self,
        predict: Predict,
        samples: Samples,
        output_metrics: Sequence[OutputMetric],
        teacher: Predict | None = None,
    ) -> Iterator[list[Answers]]:
        """Yield what each metric needs of each batch."""
        task, compared = self.task, any(each.meter.compares for each in output_metrics)
        teacher = teacher or (self.teacher.predict if compared else None)
        for batch in self.batches(samples):
            outputs, masks = predict(batch.inputs), self._masks(*batch.inputs)
            theirs = teacher(batch.inputs) if teacher else None
            labels, weights = task.by_output(batch.labels), task.by_output(batch.weights)
            found = []
            for output_metric in output_metrics:
                index, truth = output_metric.output, labels.get(output_metric.output)
                given = weights.get(index) if output_metric.weighted else None
                counts = task.heads[index].weights(truth, given, masks.get(index))
                output = np.asarray(outputs[index], np.float32)
                wanted = theirs and np.asarray(theirs[index], np.float32)
                found.append(Answers(output, truth, wanted, counts))
            yield found

    @cached_property
    def _masks(self) -> Callable[..., dict[int, Any]]:
        """Files return no Keras masks, so the original's serve. The rest of its graph is pruned."""

        def masks(*inputs: Any) -> dict[int, Any]:
            found = enumerate(map(mask_of, self.teacher(inputs)))
            return {index: mask for index, mask in found if mask is not None}

        if any(len(head.shape) > 1 for head in self.task.heads):
            traced = tf.function(masks, autograph=False).get_concrete_function(*self.teacher.specs)
            if traced.structured_outputs:
                return traced
        return lambda *_: {}

    def flops_in(self, seconds: float) -> float:
        """Return the work of a part of the run that takes about this long at an --effort of 1."""
        return self.options.effort * seconds * _FLOPS_A_SECOND

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """Return how many samples the model can run on in such a part. --effort scales `most`."""
        count = self.flops_in(seconds) / max(self.profile.flops, 1)
        return int(max(min(count, most * self.options.effort), least))
