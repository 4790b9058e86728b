"""Devices and workers share a run's arithmetic.

Weights stay plain variables, with a copy in each worker. Only the work goes through
`tf.distribute`, so learners and exporters never meet a distributed variable.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from kerf.core.cluster import number_in
from kerf.core.errors import KerfError
from kerf.utils.bundles import pack, unpack
from kerf.utils.text import gist

T = TypeVar("T")


class Devices:
    def __init__(self, strategy: Any = None) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync if strategy else 1
        self._local = len(strategy.extended.worker_devices) if strategy else 1
        self.workers = self.replicas // self._local
        self.worker = number_in(strategy)

    @classmethod
    def of(cls, given: Any) -> "Devices":
        """Take None, the value of --strategy, or the caller's own strategy."""
        if isinstance(given, str):
            return cls(_named_strategy(given))
        unsuited = (tf.distribute.TPUStrategy, tf.distribute.ParameterServerStrategy)
        if given is not None and (
            not isinstance(given, tf.distribute.Strategy) or isinstance(given, unsuited)
        ):
            raise KerfError(
                "strategy is 'mirrored', 'multi-worker', or a tf.distribute strategy that runs "
                f"in step on CPUs or GPUs, such as MirroredStrategy; got {type(given).__name__}."
            )
        return cls(given)

    def share(self, value: T, owner: int = 0) -> T:
        """Give all workers the value that one has. Each must call this at the same point."""
        if self.workers == 1:
            return value
        content = pack(value) if self.worker == owner else b""
        (length,) = self._from_one(np.array([len(content)], np.int64), owner)
        words = np.frombuffer(content.ljust(length + -length % 8, b"\0"), np.int64)
        return unpack(self._from_one(words, owner).tobytes())

    def _from_one(self, values: Any, owner: int) -> Any:
        def part(context: Any) -> Any:
            return tf.constant(values * (context.replica_id_in_sync_group == owner * self._local))

        parts = self.strategy.experimental_distribute_values_from_function(part)
        return self.strategy.reduce("SUM", parts, axis=None).numpy()

    def summed(self, work: Callable[[], tuple[Sequence[Any], T]]) -> tuple[list[Any], T]:
        """Run `work` on each replica, within a traced function.

        It returns tensors to add up over the replicas, and something that is the same on all.
        """
        if self.strategy is None:
            parts, same = work()
            return list(parts), same

        def on_replica() -> Any:
            parts, same = work()
            given = [tf.convert_to_tensor(part) for part in parts if part is not None]
            sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", given))
            return [None if part is None else next(sums) for part in parts], same

        return self.strategy.experimental_local_results(self.strategy.run(on_replica))[0]

    def replica(self) -> int:
        """Return the number of this replica, within `work`."""
        if self.strategy is None:
            return 0
        return int(
            tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        )

    def rows(self, count: int) -> slice:
        """Return this replica's part of a batch, within `work`."""
        place = self.replica()
        return slice(count * place // self.replicas, count * (place + 1) // self.replicas)


@cache
def _named_strategy(name: str) -> Any:
    if name == "mirrored":
        found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        # With the default, collective ops, its keys would clash with a strategy of the user's.
        reduction = tf.distribute.ReductionToOneDevice()
        return tf.distribute.MirroredStrategy([device.name for device in found], reduction)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (RuntimeError, ValueError, tf.errors.OpError) as error:
        raise KerfError(
            f"Can't join the cluster in TF_CONFIG: {gist(error)}. In Python, make a "
            "MultiWorkerMirroredStrategy before any other use of TensorFlow, and pass it as "
            "strategy."
        ) from error


def outside_scope(work: Callable[[], T]) -> T:
    """A strategy's scope would distribute Kerf's copies of the model. It ends at the thread."""
    if not tf.distribute.has_strategy():
        return work()
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()
