"""Times every agent, planner and command at three sizes on two problems, through Python and the command line.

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
PROBLEMS = ("small", "large")
_STEPS = 1024
_DEMONSTRATIONS = 100
_ITERATIONS = 3
_FIELDS = {"discount": 0.99, "time_limit": 200}
_TYPED = " ".join(f"{name}={value}" for name, value in _FIELDS.items())
# A call this long hides its compilation, and is not repeated.
_LONG_SECONDS = 10
_MOST_SECONDS = 300
_TUNED = 16
# The small and the large problem of the rows that take no map.
_NAMED = {
    "sac": ("pendulum", "hover"),
    "td3": ("pendulum", "hover"),
    "td-gammon": ("tic-tac-toe", "backgammon"),
    "samuel": ("checkers", "checkers"),
    "alphazero": ("tic-tac-toe", "connect-four"),
    "cfr": ("kuhn", "leduc"),
    "match": ("tic-tac-toe", "checkers"),
}


class Work(NamedTuple):
    """The same job both ways. Each takes a new path that it may write to. Some jobs have no command."""

    call: Callable[[Path], Any]
    command: Callable[[Path], str] | None


class Problem(NamedTuple):
    kind: str
    size: int
    scratch: Path

    @property
    def map(self) -> Path:
        return Path(__file__).parent / "maps" / f"{self.kind}.txt"

    def named_for(self, row: str) -> str:
        return _NAMED[row][PROBLEMS.index(self.kind)]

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


def _sweep_named(name: str, on: Problem) -> Work:
    """Only checkers has features, so the small problem of `samuel` is a shallow search."""
    env = on.named_for(name)
    fields = {"depth": 1} if (name, on.kind) == ("samuel", "small") else {}
    agent = rl.agent(name, **fields)
    typed = " ".join(f"{field}={value}" for field, value in fields.items())
    steps = 2 * _STEPS
    return Work(
        lambda out: rl.sweep(agent, env, seeds=on.size, steps=steps, out=out, progress=False).table().shape,
        lambda out: f"sweep {name} {env} {typed} --seeds {on.size} --steps {steps} --out {out}",
    )


def _match(on: Problem) -> Work:
    game = on.named_for("match")
    return Work(
        lambda _: rl.match(game, ["minimax", "random"], games=on.size).table().shape,
        lambda _: f"match {game} minimax random --games {on.size}",
    )


def _halving(on: Problem) -> Work:
    axes = {"epsilon": np.linspace(0.05, 0.8, _TUNED)}
    options: dict[str, Any] = {"seeds": on.size, "steps": _STEPS, "progress": False}
    return Work(lambda _: rl.successive_halving("q-learning", on.env, axes, **options).best_return(), None)


def _population(on: Problem) -> Work:
    ranges = {"epsilon": rl.Range(0.05, 0.8)}
    options: dict[str, Any] = {"population": _TUNED, "seeds": on.size, "steps": _STEPS, "progress": False}
    return Work(lambda _: rl.population_based_training("q-learning", on.env, ranges, **options).best_return(), None)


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


def _saved(name: str, on: Problem) -> Path:
    folder = on.scratch / str(uuid.uuid4())
    _sweep(name, on).call(folder)
    return folder


def _report(on: Problem) -> Work:
    folder = _saved("td", on)
    return Work(lambda _: len(report.page(rl.load(folder))), lambda _: f"report {folder}")


def _benchmark(on: Problem) -> Work:
    first, second = _saved("q-learning", on), _saved("sarsa", on)
    return Work(
        lambda _: rl.benchmark([first, second]).table().shape, lambda out: f"report {first} {second} --page {out}"
    )


def _export(on: Problem) -> Work:
    folder = _saved("q-learning", on)
    return Work(lambda out: rl.load(folder).best().policy.export(out), lambda out: f"export {folder} --out {out}")


ROWS: dict[str, Callable[[Problem], Work]] = {
    **{name: functools.partial(_sweep_named if name in _NAMED else _sweep, name) for name in rl.agents.NAMES},
    **{method: functools.partial(_solve, method) for method in ("value-iteration", "policy-iteration")},
    "evaluate": _evaluate,
    "safe": _safe,
    "rollout": _rollout,
    "learn": _learn,
    **{name: functools.partial(_apprentice, name) for name in ("imitate", "irl")},
    "report": _report,
    "benchmark": _benchmark,
    "export": _export,
    "match": _match,
    "halving": _halving,
    "population": _population,
}


def _seconds(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{max(value, 0.01):.2f}"


def cell(row: str, kind: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        work = ROWS[row](Problem(kind, size, scratch))
        whole = "–"
        if work.command is not None:
            command = [sys.executable, "-m", "jaxrl", *work.command(scratch / "typed").split()]
            try:
                seconds, done = timed(lambda: subprocess.run(command, capture_output=True, timeout=_MOST_SECONDS))
            except subprocess.TimeoutExpired:
                return f"over {_MOST_SECONDS}"
            if done.returncode:
                return "refused" if done.returncode == 2 else "failed"
            whole = _seconds(seconds)
        repeated = timed(lambda: work.call(scratch / "first"))[0]
        # A search compiles for longer than that.
        if repeated < _LONG_SECONDS or row in _NAMED:
            repeated = timed(lambda: work.call(scratch / "second"))[0]
    return f"{_seconds(repeated)} / {whole}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.everything", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()
    if strangers := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {', '.join(strangers)}")
    columns = [(name, size) for name in PROBLEMS for size in options.sizes]
    print(f"{machine()}\n\n| | {' | '.join(f'{name}, {size:,}' for name, size in columns)} |")
    print("|---" + "|--:" * len(columns) + "|")
    for row in options.rows or ROWS:
        print(f"| `{row}` | {' | '.join(cell(row, *column) for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
