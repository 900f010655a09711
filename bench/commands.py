"""Whole commands, each in a new process, as a user waits for them."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

from bench.timing import Row, best_time, timed

_COMMANDS = {
    "--help": 0,
    "solve 4x3": 0,
    "sweep q-learning 4x3 epsilon=0.05,0.2,0.8 --seeds 1024 --steps 20000": 3072,
    "sweep q-learning 4x3 --seeds 1024 --steps 100000": 1024,
    "sweep reinforce cartpole --seeds 64 --steps 500000": 64,
}
_FIRST_SWEEP = "sweep q-learning 4x3 --seeds 128 --steps 10000"
_LEAST_JAX_PROGRAM = "import jax, pandas; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
_ALTERNATIONS = 5


def _python(*arguments: str) -> Callable[[], object]:
    return functools.partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)


def _first_sweep() -> Row:
    """The two processes alternate, so that a change in the machine's load falls on both."""
    sweep = _python("-m", "jaxrl", *_FIRST_SWEEP.split())
    baseline = _python("-c", _LEAST_JAX_PROGRAM)
    pairs = [(timed(sweep)[0], timed(baseline)[0]) for _ in range(_ALTERNATIONS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    baseline_name = "importing jax and pandas, and jitting `x + 1`"
    return Row(f"`jaxrl {_FIRST_SWEEP}`", 128, "s", ours, baseline_name, theirs, f"{ours / theirs:.1f} times as long")


def cold_start() -> Iterator[Row]:
    for command, runs in _COMMANDS.items():
        yield Row(f"`jaxrl {command}`", runs, "s", best_time(_python("-m", "jaxrl", *command.split()))[0])
    yield _first_sweep()
