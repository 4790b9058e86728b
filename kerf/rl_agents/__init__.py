"""In a checkout, this stands for `rl_agents/` at the top of the repository. It is not installed."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "rl_agents")]
