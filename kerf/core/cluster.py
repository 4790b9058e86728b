"""This finds a process's place among the workers. It loads no TensorFlow."""

import json
import os
from collections.abc import Mapping
from typing import Any

from kerf.core.errors import KerfError

_EXAMPLE = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)


def worker_number(jobs: Mapping[str, Any], kind: str, index: int) -> int:
    """The chief is 0. Where the cluster names none, the first worker is the chief."""
    return 0 if kind == "chief" else index + ("chief" in jobs)


def number_from_environment() -> int:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        jobs, kind, index = config["cluster"], config["task"]["type"], int(config["task"]["index"])
        if kind in ("chief", "worker") and 0 <= index < len(jobs[kind]):
            return worker_number(jobs, kind, index)
    except (KeyError, TypeError, ValueError):
        pass
    raise KerfError(
        "--strategy multi-worker reads the cluster and this process's place in it from the "
        f"TF_CONFIG variable, which is missing or malformed. Set it like this: {_EXAMPLE}"
    )


def number_in(strategy: Any) -> int:
    resolver = getattr(strategy, "cluster_resolver", None)
    if resolver is None or resolver.task_type is None:
        return 0
    return worker_number(resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id)
