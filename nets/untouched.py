"""This module restores the process's global state, which building a layer changes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

from kerf.nets.internals import name_counts, set_name_counts


@contextmanager
def global_state_kept() -> Iterator[None]:
    """Leave the user's next layer the name and the seed that it would have had."""
    draws, names = random.getstate(), name_counts()
    set_name_counts(None if names is None else names.copy())
    try:
        yield
    finally:
        random.setstate(draws)
        set_name_counts(names)
