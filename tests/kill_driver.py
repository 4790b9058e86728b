"""Kills runs and resumes them. It forks, so that TensorFlow is imported only once.

Usage: python -m tests.kill_driver FOLDER FLAG...
"""

import os
import random
import signal
import sys
from pathlib import Path

from kerf import cli, pipeline  # noqa: F401
from kerf.recovery import progress


def run(folder, flags, kill_at=None, ending=""):
    """The exit status. Each use of a file in the folder is a point at which to be killed."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    uses = []

    def count(event, arguments):
        if event in ("open", "os.rename", "sqlite3.connect") and str(folder) in (
            path := str(arguments[0])
        ):
            if not path.endswith(ending):
                return
            uses.append(event)
            if len(uses) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    sys.argv = ["kerf", *flags, f"--output_dir={folder}", "--resume", "--quiet", "--verbose"]
    cli.main()
    folder.with_suffix(".uses").write_text(str(len(uses)))
    os._exit(0)


def main(root, *flags):
    progress.SAVE_SECONDS = 0
    whole, broken = Path(root) / "whole", Path(root) / "broken"
    assert run(whole, flags) == 0
    quarter, rng = int(whole.with_suffix(".uses").read_text()) // 4, random.Random(flags[0])
    for _ in range(2):
        assert run(broken, flags, rng.randint(quarter // 2, quarter)) == -signal.SIGKILL
    # The last kill falls in training, wherever the others fell.
    assert run(broken, flags, rng.randint(6, 12), ".weights") == -signal.SIGKILL
    assert list((broken / "kerf-checkpoint").glob("*.weights"))
    assert run(broken, []) == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
