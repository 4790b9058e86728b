"""A metric is the figure by which a model is judged."""

import re
from dataclasses import dataclass

_LOWER_IS_BETTER = re.compile(
    r"error|entropy|hinge|divergence|poisson|cosh|huber|false|deviation|^(mse|mae|mape|msle|kld)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool

    @classmethod
    def named(cls, name: str) -> "Metric":
        return cls(name, not _LOWER_IS_BETTER.search(name))

    @property
    def is_percentage(self) -> bool:
        return "accuracy" in self.name.lower() or self == AGREEMENT

    def drop(self, before: float, after: float) -> float:
        """Return what was lost in the unit of --max_drop: points of a score, or an error's own."""
        return 100 * (before - after) if self.higher_is_better else after - before

    def text(self, value: float) -> str:
        return f"{value:.2%}" if self.is_percentage else f"{value:.4g}"

    def change_text(self, change: float) -> str:
        return f"{100 * change:+.2f}" if self.is_percentage else f"{change:+.3g}"


ACCURACY = Metric("accuracy", True)
AGREEMENT = Metric("agreement", True)
DEVIATION = Metric("relative_deviation", False)
"""The last two need no labels, since they compare a model with its teacher."""
