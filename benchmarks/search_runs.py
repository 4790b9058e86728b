"""This runs some searches on one setting and seed, and applies each one's plan.

Usage: python -m benchmarks.search_runs FLAGS_AS_JSON SEARCHES_AS_JSON OUT_FOLDER. Each search is a
table of changed flags. It may also have `as_long_as`, an earlier search, and `judged_by`.
"""

import json
import math
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import Record
from benchmarks.lab import Lab
from kerf.core.space import Choice, Score


class _OutOfTime(Exception):
    pass


def searched(lab: Lab, changes: Record, seconds: float = math.inf) -> tuple[Choice, float]:
    """Return the best plan, and the processor's seconds. No solves are kept from earlier."""
    from kerf.rl_agents.searches import SEARCHES

    problem = lab.problem(**changes, **({"rollouts": 10**4} if seconds < math.inf else {}))
    measure, start = problem.divergence, time.process_time()

    def in_time(choice: Choice, limit: float) -> Score:
        if time.process_time() - start > seconds:
            raise _OutOfTime
        return measure(choice, limit)

    problem.divergence = in_time
    with suppress(_OutOfTime):
        SEARCHES[problem.options.search](problem)
    return problem.best.choice, time.process_time() - start


def main(flags: Record, searches: dict[str, Record]) -> Record:
    lab, found, judged = Lab(flags), dict[str, Record](), dict[Choice, float]()
    lab.planner.divergence((0,) * len(lab.planner.space.units))  # No search pays to calibrate.
    for name, changes in searches.items():
        rival, figure = changes.pop("as_long_as", None), changes.pop("judged_by", "accuracy")
        choice, seconds = searched(lab, changes, found[rival]["seconds"] if rival else math.inf)
        found[name] = {"seconds": seconds, "choice": choice, "figure": figure}
    for each in found.values():  # A trial export corrects the costs, so none comes before a search.
        if (choice := each["choice"]) not in judged:
            levels = lab.planner.final_levels(choice)
            judge = (
                lab.exported_accuracy if each["figure"] == "accuracy" else lab.refitted_divergence
            )
            judged[choice] = judge(levels)
        each[each.pop("figure")] = judged[choice]
    return found


if __name__ == "__main__":
    report = main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
    (Path(sys.argv[3]) / "report.json").write_text(json.dumps(report))
