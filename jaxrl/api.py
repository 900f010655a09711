"""The functions that users call. Each takes names or objects, and checks its input before anything compiles."""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jaxrl.core.batches import group
from jaxrl.core.errors import InputError
from jaxrl.core.paths import configure
from jaxrl.engine import single
from jaxrl.engine.budget import Budget, count_of
from jaxrl.engine.job import Procedure
from jaxrl.engine.single import Trained
from jaxrl.interop import names
from jaxrl.planning import solution
from jaxrl.planning.solution import TOLERANCE, Solution
from jaxrl.study import sweep as sweeping
from jaxrl.study.results import Study
from jaxrl.study.space import Configuration, Space, configurations

Axes = Space | Mapping[str, Any] | None


def env(name: Any, /, **settings: Any) -> Any:
    """An environment by name, with any fields changed: `env("4x3", slip=0.1)`."""
    return configure(names.environment(name), settings)


def agent(name: Any, /, **settings: Any) -> Any:
    """An agent by name, with any fields changed: `agent("q-learning", epsilon=0.1)`."""
    return configure(names.agent(name), settings)


def environments(env: Any, space: Space) -> list[Any]:
    return [config.env for config in configurations(Configuration(None, names.environment(env)), space)]


def solve(env: Any, axes: Axes = None, *, tolerance: float = TOLERANCE) -> Solution:
    """The optimal utilities and policy of a finite environment, ignoring its time limit.

    With `axes`, all configurations are solved at once, and each array of the solution begins with those axes.
    """
    if axes is None:
        return solution.solve(names.environment(env), tolerance)
    space = Space.of(axes)
    envs = environments(env, space)
    if len(group(envs)) > 1:
        raise InputError("These configurations differ in a static field, so their solutions do not stack. Solve each.")
    solved = solution.solve_like(envs, tolerance)
    return jax.tree.map(lambda array: array.reshape(space.shape + array.shape[1:]), solved)


def train(
    key: Array, agent: Any, env: Any, *, steps: Any = None, episodes: Any = None, reports: int | None = None
) -> Trained:
    """One run, as a pure function that may be jitted and vmapped. `jax.random.key(n)` gives a sweep's seed n."""
    return single.train(key, names.agent(agent), names.environment(env), steps, episodes, reports)


def sweep(
    agent: Any,
    env: Any,
    axes: Axes = None,
    *,
    seeds: Any,
    steps: float | None = None,
    episodes: float | None = None,
    reports: int | None = None,
    backend: str = "auto",
    evaluation_episodes: int = 16,
    progress: bool = True,
) -> Study:
    """Train every configuration on every seed.

    Args:
        axes: values for fields of the agent or the environment, by bare name or dotted path.
        seeds: how many, or which.
        steps: each run's budget, unless `episodes` is.
        reports: the points on each curve. By default 20, or one for each episode up to 500.
        backend: "xla", "fused" (one GPU kernel), or "auto" for fused wherever it can run.
        evaluation_episodes: those on which each final policy is scored, where its return is not computed exactly.
        progress: whether long work shows a bar.
    """
    base = Configuration(names.agent(agent), names.environment(env))
    budget, evaluations = (
        Budget.of(steps, episodes, reports),
        count_of("evaluation_episodes", evaluation_episodes, 10**6),
    )
    return sweeping.sweep(
        base, Space.of(axes), Procedure(sweeping.seeds_of(seeds), budget, backend, evaluations), progress
    )
