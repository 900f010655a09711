"""Times every agent, planner and command at three sizes on two maps, through Python and the command line.

Run `python -m bench.everything`, with the names of some rows or with none. Each cell is the seconds of a repeated call
in Python, and of the whole command in a new process. Budgets are short, so that fixed costs show.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxrl as rl
from bench.timing import machine, timed
from jaxrl.study import report

SIZES = (1, 100, 10_000)
MAPS = ("small", "large")
_STEPS = 1024
_DEMONSTRATIONS = 100
_ITERATIONS = 3
_FIELDS = {"discount": 0.99, "time_limit": 200}
_TYPED = " ".join(f"{name}={value}" for name, value in _FIELDS.items())
# A call this long hides its compilation, and is not repeated.
_LONG_SECONDS = 10


class Work(NamedTuple):
    """The same job both ways. Each takes a new path that it may write to."""

    call: Callable[[Path], Any]
    command: Callable[[Path], str]


class Problem(NamedTuple):
    map: Path
    size: int
    scratch: Path

    @property
    def env(self) -> rl.Environment:
        return rl.env(self.map, **_FIELDS)

    @property
    def typed(self) -> str:
        return f"{self.map} {_TYPED}"

    @property
    def slips(self) -> tuple[dict[str, Any], str]:
        return {"slip": np.linspace(0.1, 0.4, self.size)}, f"slip=0.1:0.4:{self.size}"

    def recording(self, episodes: int) -> Path:
        path = self.scratch / f"{uuid.uuid4()}.csv"
        rl.save_trials(self.env, rl.rollout(self.env, episodes=episodes), path)
        return path


def _sweep(name: str, on: Problem) -> Work:
    steps = max(_STEPS, rl.agent(name).prepare(on.env).collection.steps_per_update)
    return Work(
        lambda out: rl.sweep(name, on.env, seeds=on.size, steps=steps, out=out, progress=False).table().shape,
        lambda out: f"sweep {name} {on.typed} --seeds {on.size} --steps {steps} --out {out}",
    )


def _solve(method: str, on: Problem) -> Work:
    axes, typed = on.slips
    return Work(
        lambda _: rl.solve(on.env, axes, method=method), lambda _: f"solve {on.typed} {typed} --method {method}"
    )


def _evaluate(on: Problem) -> Work:
    axes, typed = on.slips
    return Work(lambda _: rl.evaluate(on.env, "random", axes), lambda _: f"solve {on.typed} {typed} --policy random")


def _safe(on: Problem) -> Work:
    def call(_: Path) -> tuple[float, float]:
        models = rl.candidates(on.env, on.slips[0])
        return models.bayesian().value, models.robust().value

    return Work(call, lambda _: f"safe {on.typed} {on.slips[1]}")


def _rollout(on: Problem) -> Work:
    return Work(
        lambda out: rl.save_trials(on.env, rl.rollout(on.env, episodes=on.size), out),
        lambda out: f"rollout {on.typed} --episodes {on.size} --out {out}",
    )


def _learn(on: Problem) -> Work:
    trials = on.recording(on.size)
    return Work(
        lambda _: rl.learn("td", on.env, trials).utility(0),
        lambda _: f"learn td {on.map} {trials} {_TYPED}",
    )


def _apprentice(name: str, on: Problem) -> Work:
    demos = on.recording(_DEMONSTRATIONS)
    return Work(
        lambda _: (
            getattr(rl, name)(on.env, demos, {"iterations": _ITERATIONS}, seeds=on.size, progress=False).table().shape
        ),
        lambda _: f"{name} {on.map} {demos} {_TYPED} iterations={_ITERATIONS} --seeds {on.size}",
    )


def _report(on: Problem) -> Work:
    folder = on.scratch / str(uuid.uuid4())
    _sweep("td", on).call(folder)
    return Work(lambda _: len(report.page(rl.load(folder))), lambda _: f"report {folder}")


_NOT_FOR_MAPS = "sac", "td3", "td-gammon", "samuel", "alphazero", "cfr"
ROWS: dict[str, Callable[[Problem], Work]] = {
    **{name: functools.partial(_sweep, name) for name in rl.agents.NAMES if name not in _NOT_FOR_MAPS},
    **{method: functools.partial(_solve, method) for method in ("value-iteration", "policy-iteration")},
    "evaluate": _evaluate,
    "safe": _safe,
    "rollout": _rollout,
    "learn": _learn,
    **{name: functools.partial(_apprentice, name) for name in ("imitate", "irl")},
    "report": _report,
}


def cell(row: str, map_name: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        work = ROWS[row](Problem(Path(__file__).parent / "maps" / f"{map_name}.txt", size, scratch))
        command = [sys.executable, "-m", "jaxrl", *work.command(scratch / "typed").split()]
        whole, status = timed(lambda: subprocess.run(command, capture_output=True).returncode)
        if status:
            return "refused" if status == 2 else "failed"
        repeated = timed(lambda: work.call(scratch / "first"))[0]
        if repeated < _LONG_SECONDS:
            repeated = timed(lambda: work.call(scratch / "second"))[0]
    return " / ".join(
        f"{each:.0f}" if each >= 10 else f"{each:.1f}" if each >= 1 else f"{max(each, 0.01):.2f}"
        for each in (repeated, whole)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.everything", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()
    if strangers := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {', '.join(strangers)}")
    columns = [(name, size) for name in MAPS for size in options.sizes]
    print(f"{machine()}\n\n| | {' | '.join(f'{name}, {size:,}' for name, size in columns)} |")
    print("|---" + "|--:" * len(columns) + "|")
    for row in options.rows or ROWS:
        print(f"| `{row}` | {' | '.join(cell(row, *column) for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
