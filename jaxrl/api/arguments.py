"""From the names and lists that users give to the objects that the engine takes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core import draws
from jaxrl.core.errors import InputError
from jaxrl.core.fields import Number, refusal
from jaxrl.core.paths import configure
from jaxrl.core.user_code import has_user_code
from jaxrl.engine.budget import count_of
from jaxrl.engine.checks import check_environments
from jaxrl.engine.train import Trained
from jaxrl.games import Contest, players
from jaxrl.interface import changing
from jaxrl.interface.adapters import as_agent, as_environment, original
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.game import Game
from jaxrl.registry import names
from jaxrl.registry.names import AgentArgument, EnvironmentArgument
from jaxrl.study import storage, tasks
from jaxrl.study import sweep as sweeping
from jaxrl.study.configuration import EVALUATION_ENV, Configuration, configurations, sets_evaluation
from jaxrl.study.results import Results
from jaxrl.study.run import Run
from jaxrl.study.space import SearchSpace
from jaxrl.study.tuned import Tuned

Axes = SearchSpace | Mapping[str, Any] | None
Agents = AgentArgument | Sequence[AgentArgument]
Environments = EnvironmentArgument | Sequence[EnvironmentArgument]


def env(name: EnvironmentArgument, /, **settings: Any) -> Any:
    """An environment, with any fields changed: `env("4x3", slip=0.1)`.

    Args:
        name: one from `jaxrl list`, a map, a file's path, "module:Name", a class or an environment. A log, as a file or
            as columns, gives its maximum-likelihood model. Any argument `env` takes the same.
        settings: values for its fields.
    """
    resolved = names.environment(name)
    if isinstance(resolved, Contest) and "opponent" in settings:
        settings["opponent"] = loaded_player(settings["opponent"])
    return configure(resolved, settings)


def agent(name: AgentArgument, /, **settings: Any) -> Any:
    """An agent, with any fields changed: `agent("q-learning", epsilon=0.1)`.

    Args:
        name: one from `jaxrl list`, "module:Name", a class or an agent. Any argument `agent` takes the same.
        settings: values for its fields, or for those of its components.
    """
    return configure(names.agent(name), settings)


def draw(key: Array, env: EnvironmentArgument) -> Any:
    """The environment that one run meets, with its drawn fields set.

    Args:
        key: the run's. A sweep's seed n has `jax.random.key(n)`.
    """
    return draws.draw(key, names.environment(env))


def at_step(env: EnvironmentArgument, steps: int) -> Any:
    """The fixed environment that a run in a changing one meets at some time.

    Args:
        steps: those that the run has taken.
    """
    steps = Number(0, whole=True).accept("steps", steps)
    adapted = adapted_environment(env)
    if steps and changing.drifting(adapted):
        raise InputError("This environment drifts at random, so after step 0 it differs by run. Use a run's `env`.")
    return original(changing.after_steps(adapted, steps, {}))


def with_objects_for_names(space: SearchSpace) -> SearchSpace:
    converters = {"agent": names.agent, "env": names.environment, EVALUATION_ENV: names.environment}
    opponents = "opponent", "env.opponent", f"{EVALUATION_ENV}.opponent"
    return space.converted(converters | dict.fromkeys(opponents, loaded_player))


def loaded_player(given: Any, game: Game | None = None) -> Any:
    """The policy of a run, or of the best run of a study or its folder. Anything else stays as it is."""
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and not players.is_name(given))
    if is_path and os.path.isdir(os.path.expanduser(given)):
        given = storage.load(given)
    if isinstance(given, Results) and game is not None and given.tasks.count > 1:
        given = _best_at(given, game)
    if isinstance(given, Results | Tuned):
        given = given.best()
    return given.policy if isinstance(given, Run | Trained) else given


def _best_at(study: Results, game: Game) -> Run:
    """Of a study with several tasks, the best run of those that learned this very game."""

    def is_of_game(row: int) -> bool:
        env = study.plan.configuration(row).env
        return isinstance(env, Contest) and tasks.content(env.game) == tasks.content(game)

    matching = [rows for rows in study.tasks.rows() if is_of_game(int(rows[0]))]
    if not matching:
        raise InputError(
            f"This study has {study.tasks.count:,} tasks, and none is this {game.class_name} with these fields. "
            "Give the fields of one, or one run, such as study.best(FIELD=VALUE)."
        )
    return study.best_of(study.comparison_of_rows(np.sort(np.concatenate(matching))))


def evaluation_episodes_for(given: Any, envs: Sequence[Any]) -> int:
    """A game's results vary far more than most returns do, so it gets more episodes by default."""
    if given is not None:
        return count_of("evaluation_episodes", given, 10**6)
    resolved = (names.environment(env) for env in envs if not isinstance(env, list | tuple))
    return 256 if any(isinstance(env, Contest) for env in resolved) else 16


def environments(env: Environments, axes: Axes) -> list[Environment]:
    """One for each configuration, checked."""
    first, space = with_list_as_axis("env", env, axes)
    if any(map(sets_evaluation, space.names)):
        raise InputError(f"Only a sweep has an {EVALUATION_ENV}.")
    base = Configuration(None, names.environment(first))  # type: ignore[arg-type]
    space = with_objects_for_names(space)
    envs = [as_environment(config.env) for config in configurations(base, space)]
    if has_user_code((base, space)):
        check_environments(envs)
    return envs


def adapted_environment(env: EnvironmentArgument) -> Environment:
    return as_environment(names.environment(env))


def checked_environment(env: EnvironmentArgument) -> Environment:
    adapted = adapted_environment(env)
    check_environments([adapted])
    return adapted


def checked_game(given: EnvironmentArgument) -> Game:
    env = checked_environment(given)
    if not isinstance(env, Contest):
        raise InputError(f"{env.class_name} is not a game for two players: it has no player(state) and legal(state).")
    return env.game


def adapted_agent(agent: AgentArgument) -> Agent[Any]:
    return as_agent(names.agent(agent))


def key_of(seed: Any) -> Array:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < sweeping.SEEDS:
        raise refusal("seed", f"a whole number from 0 to {sweeping.SEEDS - 1:,}", seed)
    return jax.random.key(np.uint32(seed))


def with_list_as_axis(name: str, given: Any, axes: Axes) -> tuple[Any, SearchSpace]:
    """A list of agents or of environments is one more axis."""
    if isinstance(given, list | tuple):
        space = SearchSpace.of({name: given})
        return given[0], space * SearchSpace.of(axes)
    return given, SearchSpace.of(axes)
