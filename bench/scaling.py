"""Time and memory at a usual size and at ten times that, along each way in which work can grow.

Each is measured in a new process, by `python -m bench.scaling NAME SIZE`.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl as rl
from bench.timing import Row, timed

_FACTOR = 10


def _sweep(agent: str, env: Any, axes: Any = None, **options: Any) -> object:
    with tempfile.TemporaryDirectory() as folder:
        return rl.sweep(agent, env, axes, out=folder, progress=False, **options).table().shape


def _corridor(length: int) -> Any:
    return rl.envs.GridWorld(length, 10, exits={(length, 10): 1.0}, discount=0.95, time_limit=200)


def _recorded_and_learned(episodes: int) -> object:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trials.csv")
        rl.save_trials("4x3", rl.rollout("4x3", episodes=episodes), path)
        return rl.learn("td", "4x3", path).utility(0)


# The usual size, and the work at any size.
WORK: dict[str, tuple[int, Callable[[int], object]]] = {
    "seeds of q-learning": (10_000, lambda size: _sweep("q-learning", "4x3", seeds=size, steps=5000)),
    "steps of q-learning": (100_000, lambda size: _sweep("q-learning", "4x3", seeds=1024, steps=size)),
    "states of q-learning": (1000, lambda size: _sweep("q-learning", _corridor(size // 10), seeds=64, steps=100_000)),
    "configurations of sarsa": (
        1000,
        lambda size: _sweep("sarsa", "4x3", {"epsilon": np.linspace(0.01, 1, size)}, seeds=8, steps=5000),
    ),
    "episodes of sarsa": (200, lambda size: _sweep("sarsa", "mountain-car", seeds=64, episodes=size)),
    "seeds of ppo": (8, lambda size: _sweep("ppo", "cartpole", seeds=size, steps=20_480)),
    "steps of dqn": (10_000, lambda size: _sweep("dqn", "cartpole", seeds=4, steps=size)),
    "states to solve": (100_000, lambda size: rl.solve(rl.env("forest", ages=size)).start_value),
    "episodes to record and learn from": (10_000, _recorded_and_learned),
    "games in a match": (2000, lambda size: rl.match("connect-four", ["minimax", "random"], games=size).table().shape),
}


def _measured(name: str, size: int) -> list[float]:
    done = subprocess.run([sys.executable, "-m", "bench.scaling", name, str(size)], capture_output=True, check=True)
    return json.loads(done.stdout)


def tenfold() -> Iterator[Row]:
    for name, (size, _) in WORK.items():
        seconds, memory = _measured(name, size)
        more_seconds, more_memory = _measured(name, _FACTOR * size)
        check = f"{seconds:.2f} s and {more_seconds:.2f} s; {memory:.2f} GB and {more_memory:.2f} GB"
        yield Row(
            f"{size:,} {name}, and {_FACTOR} times as many", 0, "times as long", more_seconds / seconds, check=check
        )


def main(name: str, size: int) -> None:
    """Prints the seconds of a repeated call, and the process's peak memory in gigabytes, as Linux counts it."""
    _, work = WORK[name]
    work(size)
    seconds, _ = timed(lambda: work(size))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
