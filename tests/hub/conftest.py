import importlib.util

import keras
import pytest

# These tests need the hub extra. `.ci/run` installs it and runs them after the others.
collect_ignore_glob = [] if importlib.util.find_spec("keras_hub") else ["test_*.py"]


@pytest.fixture(autouse=True)
def plain_tracebacks():
    """Keras wraps each call to shorten its tracebacks, which slows these tests' eager passes."""
    keras.config.disable_traceback_filtering()
    yield
    keras.config.enable_traceback_filtering()
