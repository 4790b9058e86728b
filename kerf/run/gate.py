"""--max_drop is a gate: it holds a finished model or file to the original's test metrics."""

import math
from dataclasses import dataclass

import numpy as np

from kerf.evaluation.measurement import standard_error
from kerf.evaluation.scores import Scores

_FLOAT_ROUNDING = 1e-10
"""An output with less relative deviation is the original's, however small its error was."""


@dataclass(frozen=True)
class Gate:
    most: float
    relative: bool
    source: str
    """This ends a message, and says where the limit comes from."""

    def judge(self, before: Scores, after: Scores) -> tuple[float, list[str]]:
        """Return the largest drop of an output's main metric, and what exceeds the limit."""
        drops, faults = [], []
        for (output_metric, old), (_, new) in zip(before.metrics, after.metrics, strict=True):
            if not output_metric.held:
                continue
            metric, unit = output_metric.metric, output_metric.metric.unit(old[0], self.relative)
            same = after.deviation(output_metric.output) < _FLOAT_ROUNDING
            drops.append(drop := 0.0 if same else float(metric.drop(old[0], new[0], self.relative)))
            error = abs(metric.drop(old[0], old[0] + standard_error(new, old), self.relative))
            if not math.isfinite(old[0]):
                faults.append(
                    f"can't be judged, as the original's {output_metric.title} is {old[0]}"
                )
            elif not drop <= self.most + 1e-9:
                faults.append(
                    f"loses {drop:.3g}{unit} ± {error:.2g}{unit} of {output_metric.title}"
                )
        for fall in after.falls_from(before):
            if 100 * (fall.before - fall.after) > self.most:
                faults.append(f"takes the {fall.title} from {fall.before:.1%} to {fall.after:.1%}")
        return float(np.max(drops)), faults


def gate_for(max_drop: float | None, relative: bool, publishing_flag: str | None) -> Gate | None:
    """A model that goes live is always held to a limit."""
    if max_drop is not None:
        return Gate(max_drop, relative, f"--max_drop is {max_drop:g}")
    if publishing_flag:
        return Gate(1.0, True, f"--{publishing_flag} allows 1 unless --max_drop is given")
    return None
