"""Learning from an expert's demonstrations."""

from typing import Any

from jaxrl.api.arguments import (
    Axes,
    environments,
    with_objects_for_names,
)
from jaxrl.api.recordings import trials
from jaxrl.api.training import sweep
from jaxrl.apprenticeship import IRL_METHODS, Cloning
from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.core import paths
from jaxrl.core.errors import unknown
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.agent import Agent
from jaxrl.planning.solution import Solution
from jaxrl.registry import names
from jaxrl.registry.names import EnvironmentArgument
from jaxrl.study.configuration import Configuration, configurations
from jaxrl.study.space import SearchSpace
from jaxrl.study.study import Study


def _as_observed(env: EnvironmentLike, axes: Axes) -> EnvironmentLike:
    """The one against which demonstrations are read: `env`, unless the axes' first values change its observations."""
    known = [path for path, _, _ in paths.walk(env, ("env",))]
    columns = SearchSpace.of(axes).only(0).columns()
    settings = {name: values for name, values in columns.items() if paths.matches(known, name)}
    (first,) = environments(env, settings)
    return env if first.observation_space == as_environment(env).observation_space else first


def _sweep_apprentice(apprentice: Agent[Any], env: EnvironmentLike, axes: Axes, options: dict[str, Any]) -> Study:
    """Each step is one iteration, so the budget is the most iterations that any configuration asks for."""
    space = SearchSpace.of(axes)
    configs: list[Any] = configurations(Configuration(apprentice, env), with_objects_for_names(space))
    rounds = max(
        config.agent.iterations or config.agent.prepare(as_environment(config.env)).iterations for config in configs
    )
    return sweep(apprentice, env, space, **{"seeds": 1, "steps": rounds, "reports": min(rounds, 100)} | options)


def imitate(
    env: EnvironmentArgument, demonstrations: Any, axes: Axes = None, *, expert: Any = None, **options: Any
) -> Study:
    """Clone the behaviour in demonstrations, or run DAgger. Each step of the study is one iteration.

    Args:
        demonstrations: in any form that `trials` reads.
        axes: values for fields of the learner or the environment.
        expert: a policy to ask about the states that the learner reaches, which makes this DAgger.
        options: those of `sweep`.
    """
    resolved = names.environment(env)
    apprentice = Cloning(Demonstrations.of(trials(_as_observed(resolved, axes), demonstrations)), expert=expert)
    return _sweep_apprentice(apprentice, resolved, axes, options)


def irl(
    env: EnvironmentArgument,
    demonstrations: Any,
    axes: Axes = None,
    *,
    method: str = "max-margin",
    recorded_in: EnvironmentArgument | None = None,
    **options: Any,
) -> Study:
    """Recover a reward from demonstrations. Each step of the study is one iteration.

    Args:
        demonstrations: in any form that `trials` reads, or a `Solution` whose policy is the expert's.
        axes: values for fields of the learner or the environment.
        method: "max-margin", "projection" or "max-entropy".
        recorded_in: the environment in which the reward is learned, if the policy is to be planned in another.
        options: those of `sweep`.
    """
    if method not in IRL_METHODS:
        raise unknown("method", method, IRL_METHODS)
    resolved = names.environment(env)
    source = None if recorded_in is None else names.environment(recorded_in)
    observed = source or _as_observed(resolved, axes)
    data = demonstrations if isinstance(demonstrations, Solution) else trials(observed, demonstrations)
    return _sweep_apprentice(IRL_METHODS[method](data=data, recorded_in=source), resolved, axes, options)
