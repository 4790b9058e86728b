import importlib.util

# These tests need the hub extra. `.ci/run` installs it and runs them after the others.
collect_ignore_glob = [] if importlib.util.find_spec("keras_hub") else ["test_*.py"]
