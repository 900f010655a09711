"""Whole commands, each in a new process, as a user waits for them."""

import functools
import subprocess
import sys
from collections.abc import Iterator

from bench.timing import Row, best_time

_COMMANDS = {
    "--help": 0,
    "solve 4x3": 0,
    "sweep q-learning 4x3 epsilon=0.05,0.2,0.8 --seeds 1024 --steps 20000": 3072,
    "sweep q-learning 4x3 --seeds 1024 --steps 100000": 1024,
    "sweep reinforce cartpole --seeds 64 --steps 500000": 64,
}


def cold_start() -> Iterator[Row]:
    for command, runs in _COMMANDS.items():
        run = functools.partial(
            subprocess.run, [sys.executable, "-m", "jaxrl", *command.split()], capture_output=True, check=True
        )
        yield Row(f"`jaxrl {command}`", runs, "s", best_time(run)[0])
