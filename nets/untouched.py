"""This module restores the process's global state, which building a layer changes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

from keras.src.backend.common import global_state

_NAMES = "object_name_uids"


@contextmanager
def global_state_kept() -> Iterator[None]:
    """Leave the user's next layer the name and the seed that it would have had."""
    draws, names = random.getstate(), global_state.get_global_attribute(_NAMES)
    global_state.set_global_attribute(_NAMES, None if names is None else names.copy())
    try:
        yield
    finally:
        random.setstate(draws)
        global_state.set_global_attribute(_NAMES, names)
