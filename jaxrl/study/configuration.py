"""From a search space to its configurations, and from those to what the engine runs."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrl.core import fields, paths
from jaxrl.core.errors import InputError
from jaxrl.core.paths import Path
from jaxrl.core.structs import struct
from jaxrl.engine.experiment import Experiment
from jaxrl.interface.adapters import AgentLike, EnvironmentLike, as_agent, as_environment
from jaxrl.interface.environment import Environment
from jaxrl.study.space import SearchSpace, describe

EVALUATION_ENV = "evaluation_env"


@struct
class Configuration:
    """An agent and an environment, as the user gave them. `env.length` and `agent.learning_rate` start here.

    `evaluation_env` is left out of the search for a bare name, so that `slip` still means one field.
    """

    agent: AgentLike
    env: EnvironmentLike
    evaluation_env: EnvironmentLike | None = fields.data(None)

    def agent_has(self, name: str) -> bool:
        return bool(paths.matches([path for path, _, _ in paths.walk(self.agent, ("agent",))], name))


def sets_evaluation(name: str) -> bool:
    """Whether an axis gives the evaluation environment, or one of its fields."""
    return name.partition(".")[0] == EVALUATION_ENV


def configurations(base: Configuration, space: SearchSpace) -> list[Configuration]:
    """`base` with each configuration's fields set and checked."""
    columns = space.columns()

    names = sorted(
        paths.in_order_of_setting(base, columns), key=lambda name: name not in ("agent", "env", EVALUATION_ENV)
    )
    training_names = [name for name in names if not sets_evaluation(name)]
    evaluation_names = [name for name in names if sets_evaluation(name)]
    editor = _Editor()
    configs = []
    for position in range(math.prod(space.shape)):
        config = editor.configure(base, {name: columns[name][position] for name in training_names})
        if evaluation_names:
            # The evaluation environment starts as this configuration's own.
            settings = {name: columns[name][position] for name in evaluation_names}
            evaluation_env = editor.configure_evaluation(config.env, settings)
            config = Configuration(config.agent, config.env, evaluation_env)
        configs.append(config)
    return configs


class _Editor:
    """Sets fields by name, and gives the same object again for the same change.

    So configurations that differ only in their agents share one environment object, and one exact solution.
    """

    def __init__(self) -> None:
        self._paths: dict[tuple[Any, str], Path] = {}
        # Each entry holds the object that was changed too, so that its `id` is not used again.
        self._changed: dict[tuple[int, Path, int], tuple[Any, Any]] = {}
        self._checked: dict[int, tuple[Any, Any]] = {}

    def configure(self, config: Configuration, settings: Mapping[str, Any]) -> Configuration:
        set_by: dict[Path, str] = {}
        for name, value in settings.items():
            try:
                path = self._resolve(config, name)
            except InputError as error:
                chosen = [other for other in set_by.values() if not isinstance(settings[other], numbers.Real)]
                context = ", ".join(f"{other}={describe(settings[other])}" for other in chosen)
                raise InputError(f"With {context}: {error}" if chosen else str(error)) from None
            for earlier_path, earlier_name in set_by.items():
                if earlier_path[: len(path)] == path:
                    raise InputError(f"{name} would undo {earlier_name}: both set {'.'.join(earlier_path)}.")
            set_by[path] = name
            if path[0] == "agent":
                config = Configuration(self._assign(config.agent, path[1:], value), config.env)
            else:
                config = Configuration(config.agent, self._assign(config.env, path[1:], value))
        agent = self._check(config.agent, paths.below("agent", set_by))
        return Configuration(agent, self._check(config.env, paths.below("env", set_by)))

    def configure_evaluation(self, env: EnvironmentLike, settings: Mapping[str, Any]) -> EnvironmentLike:
        changed = []
        for name, value in settings.items():
            _, _, field = name.partition(".")
            try:
                path = self._resolve(env, field) if field else ()
            except InputError as error:
                raise InputError(f"In {EVALUATION_ENV}: {error}") from None
            env = self._assign(env, path, value)
            changed.append(path)
        return self._check(env, changed)

    def _resolve(self, tree: Any, name: str) -> Path:
        key = jax.tree.structure(tree), name
        if key not in self._paths:
            self._paths[key] = paths.resolve(tree, name)
        return self._paths[key]

    def _assign(self, tree: Any, path: Path, value: Any) -> Any:
        """An empty path replaces the whole."""
        key = id(tree), path, id(value)
        if key not in self._changed:
            self._changed[key] = tree, paths.with_field(tree, path, value) if path else value
        _, changed = self._changed[key]
        return changed

    def _check(self, tree: Any, changed: Sequence[Path]) -> Any:
        """Once all its fields are set."""
        if not any(changed):
            return tree
        if id(tree) not in self._checked:
            self._checked[id(tree)] = tree, paths.checked(tree, changed)
        _, checked = self._checked[id(tree)]
        return checked


def experiments(configs: Sequence[Configuration]) -> list[Experiment]:
    """As the engine takes them."""
    return [experiment.with_opponents() for experiment in prepared(configs)]


def prepared(configs: Sequence[Configuration]) -> list[Experiment]:
    """With each agent prepared. Configurations that share an environment object still do so afterwards."""
    adapted: dict[int, Environment] = {}

    def adapt(env: EnvironmentLike) -> Environment:
        if id(env) not in adapted:
            adapted[id(env)] = as_environment(env)
        return adapted[id(env)]

    def experiment(config: Configuration) -> Experiment:
        env = adapt(config.env)
        evaluation_env = None if config.evaluation_env is None else adapt(config.evaluation_env)
        return Experiment(as_agent(config.agent).prepare(env), env, evaluation_env)

    return list(map(experiment, configs))
