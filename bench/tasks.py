"""How well the deep agents learn continuous control, memory, pixels and driving."""

import time
from collections.abc import Iterator
from typing import Any

import jaxrl as rl
from bench.timing import Row

_ROADS = 200


def _row(name: str, settings: dict[str, Any], env: str, seeds: int, steps: int, episodes: int = 16) -> Row:
    """The final return, with the evaluation curve after each fifth of the steps."""
    start = time.perf_counter()
    agent = rl.agent(name, **settings)
    study = rl.sweep(agent, env, seeds=seeds, steps=steps, reports=5, evaluation_episodes=episodes, progress=False)
    seconds = time.perf_counter() - start
    curve = ", ".join(f"{value:.3g}" for value in study.data.evaluation_return.mean("seed").values.ravel())
    described = " ".join([name, *(f"{field}={value}" for field, value in settings.items())])
    check = f"worst seed {study.scores.min():.3g}; curve {curve}; {seconds:.0f} s"
    return Row(f"`{described}` on `{env}`, {steps:,} steps", seeds, "return", study.scores.mean(), check=check)


def control() -> Iterator[Row]:
    for name in "sac", "td3":
        yield _row(name, {}, "pendulum", 8, 20_000)


def cartpole() -> Iterator[Row]:
    for name, settings in ("pqn", {}), ("dqn", {}), ("dqn", {"prioritised": True}), ("dqn", {"quantiles": 16}):
        yield _row(name, settings, "cartpole", 8, 500_000)


def memory() -> Iterator[Row]:
    for approximator in "gru", "mlp":
        yield _row("ppo", {"approximator": approximator}, "t-maze", 8, 50_000, episodes=200)


def pixels() -> Iterator[Row]:
    yield _row("random", {}, "pgx:minatar-breakout", 4, 1000, episodes=200)
    yield _row("pqn", {"approximator": "conv"}, "pgx:minatar-breakout", 4, 200_000)


def robots() -> Iterator[Row]:
    yield _row("sac", {"environments": 4}, "playground:CartpoleSwingup", 4, 100_000, episodes=4)


def driving() -> Iterator[Row]:
    """Cloning gets all its labels from the expert's own driving. DAgger gets a tenth, and asks for the rest."""
    for labels in 200, 1000:
        for method, shown, axes in ("cloning", labels, {}), ("DAgger", labels // 10, {"queries": [labels // 10]}):
            trials = rl.rollout(rl.env("lane", time_limit=shown), "expert", episodes=1)
            expert = "expert" if axes else None
            # The answers of the tenth round come too late to be learned from.
            axes |= {"iterations": [10], "batch_size": [64]}
            options: dict[str, Any] = {"seeds": 8, "reports": 1, "evaluation_episodes": _ROADS, "progress": False}
            study = rl.imitate("lane", trials, axes, expert=expert, **options)
            # Only the time limit ends an episode in which the car stays on the road.
            shares = 100 * study.data.truncated_episodes.values
            check = f"worst seed {shares.min():.0f}%"
            yield Row(f"{method} on `lane`, {labels:,} labels", 8, "% of roads", shares.mean(), check=check)
