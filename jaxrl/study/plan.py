"""What a study is: its configurations and how they are run."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import changes
from jaxrl.core.errors import InputError
from jaxrl.core.training_only import without_training_parts
from jaxrl.core.user_code import has_user_code, is_ours
from jaxrl.engine import identity, loop
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.results import RunOptions
from jaxrl.interface.adapters import as_agent, as_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment, SpacesOnly
from jaxrl.rules.optimisers import ADAM, Optimiser
from jaxrl.study import encoding
from jaxrl.study.configuration import EVALUATION_ENV, Configuration, configurations, prepared, sets_evaluation
from jaxrl.study.encoding import Absent, Decoder
from jaxrl.study.migration import migrated_agent
from jaxrl.study.space import SearchSpace

# For each group that has code of the user's, by its number, the hashes of what that code computes.
Code = dict[str, dict[str, str | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """What a loaded study's folder held: its description in the present format, and its manifest."""

    description: dict[str, Any]
    manifest: dict[str, Any]
    decoder: Decoder


class Rebuilt(NamedTuple):
    """What it takes to make a configuration's runs from their arrays.

    Attributes:
        spaces: those that it learned in.
        shapes: those of what the results keep of a learned state.
    """

    experiment: Experiment
    spaces: SpacesOnly
    shapes: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """`base` with the fields of `space` set. `labels` is `space` with a number or a text for each value.

    A group is the configurations that share a compiled program. `start_hash` is that of the states from which the
    runs began, if they had any.
    """

    base: Configuration
    space: SearchSpace
    labels: SearchSpace
    run_options: RunOptions
    code: Code = dataclasses.field(default_factory=dict)
    float64: bool = dataclasses.field(default_factory=lambda: bool(jax.config.read("jax_enable_x64")))
    stored: Stored | None = None
    start_hash: str | None = None
    _rebuilt: dict[int, Rebuilt] = dataclasses.field(default_factory=dict, init=False)

    def configuration(self, position: int) -> Configuration:
        return configurations(self.base, self.space.only(position))[0]

    def spaces(self, places: np.ndarray) -> list[SpacesOnly]:
        """Those of each group's environment. `places` begins with each configuration's group."""
        _, firsts = np.unique(places[:, 0], return_index=True)
        return [SpacesOnly.of(as_environment(self.configuration(int(first)).env)) for first in firsts]

    def rebuild(self, position: int, group: int) -> Rebuilt:
        if position not in self._rebuilt:
            if self.stored is None:
                (experiment,) = prepared([self.configuration(position)])
                spaces = SpacesOnly.of(experiment.env)
                self._rebuilt[position] = Rebuilt(experiment, spaces, self._kept_shapes(experiment, spaces))
            else:
                self._rebuilt[position] = self._rebuild_stored(self.stored, position, group)
        return self._rebuilt[position]

    def _kept_shapes(self, experiment: Experiment, spaces: SpacesOnly) -> Any:
        agent, env, _ = experiment
        has_same_spaces = (env.observation_space, env.action_space) == (spaces.observation_space, spaces.action_space)
        if not (has_same_spaces and env.computes_legal_actions == spaces.computes_legal_actions):
            env = spaces
        if self.run_options.keep_buffers:
            return loop.learned_shapes(agent, env)
        return without_training_parts(loop.learned_shapes(_with_any_optimiser(agent), env))

    def _rebuild_stored(self, stored: Stored, position: int, group: int) -> Rebuilt:
        """An environment is only its spaces if its class is not at hand, or no longer does what it did."""
        spaces = stored.decoder(stored.manifest["spaces"][group])
        # The hashes of another release, or of another JAX, say nothing here.
        hashes = self.code.get(str(group), {}) if stored.manifest.get("tracer") == identity.of_tracer() else {}

        def unless_changed(env: Environment, name: str) -> Environment:
            has_changed = hashes and _found_by_import(env, stored) and hashes[name] != identity.of_environment(env)
            lacks_function = any(isinstance(part, Absent) for part in encoding.contents(changes.schedules(env)))
            return spaces if lacks_function or has_changed else env

        config = self._stored_configuration(position, spaces)
        env = unless_changed(as_environment(config.env), "env")
        evaluation_env = None
        if config.evaluation_env is not None:
            evaluation_env = unless_changed(as_environment(config.evaluation_env), EVALUATION_ENV)
        try:
            agent = migrated_agent(as_agent(config.agent), stored.description, spaces).prepare(env)
        except InputError as error:
            raise (env.missing() if isinstance(env, SpacesOnly) else error) from None
        experiment = Experiment(agent, env, evaluation_env)
        shapes = self._kept_shapes(experiment, spaces)
        if hashes and has_user_code(agent):
            policy_hash = identity.of_policy(agent, without_training_parts(shapes), env)
            if policy_hash != hashes["acting"]:
                _refuse_or_warn_of_changed_policy(agent, stored)
        return Rebuilt(experiment, spaces, shapes)

    def _stored_configuration(self, position: int, spaces: SpacesOnly) -> Configuration:
        """With `spaces` in place of each environment that is not at hand, and without its settings."""
        settings = {name: values[0] for name, values in self.space.only(position).columns().items()}
        evaluation_names = list(filter(sets_evaluation, settings))
        base = Configuration(settings.pop("agent", self.base.agent), settings.pop("env", self.base.env))
        if absent := _absent_objects(base.agent):
            raise absent[0].error()
        if _absent_objects(base.env):
            base = Configuration(base.agent, spaces)
            settings = {
                name: value for name, value in settings.items() if base.agent_has(name) or sets_evaluation(name)
            }
        evaluation_env = settings.get(EVALUATION_ENV, base.env)
        if evaluation_names and (evaluation_env is spaces or _absent_objects(evaluation_env)):
            settings = {name: value for name, value in settings.items() if not sets_evaluation(name)}
            settings[EVALUATION_ENV] = spaces
        return configurations(base, SearchSpace.of({name: [value] for name, value in settings.items()}))[0]


def _with_any_optimiser(agent: Agent[Any]) -> Agent[Any]:
    """Results keep nothing of an optimiser, so a policy loads without the function that the user gave as one."""

    def is_optimiser(node: object) -> bool:
        return isinstance(node, Optimiser)

    return jax.tree.map(lambda node: ADAM if is_optimiser(node) else node, agent, is_leaf=is_optimiser)


def _refuse_or_warn_of_changed_policy(agent: Agent[Any], stored: Stored) -> None:
    """What the caller handed over is used as it is now. What was merely imported is not."""
    for part in encoding.contents(_with_any_optimiser(agent)):
        if isinstance(part, Absent):
            raise part.error()
    changed = "no longer computes what it did when the study was saved"
    if imported := _found_by_import(agent, stored):
        raise InputError(
            f"The policy of {', '.join(imported)} {changed}. Import the class as it was, or to use it as it is now, "
            "pass it to load, as in load(folder, using=[...])."
        )
    warnings.warn(f"With what was given in `using`, the policy {changed}.", stacklevel=1)


def _absent_objects(tree: Any) -> list[Absent]:
    """An absent function says so when it is called, and may never be."""
    return [each for each in encoding.contents(tree) if isinstance(each, Absent) and not each.is_function]


def _found_by_import(tree: Any, stored: Stored) -> list[str]:
    """The user's classes in it that the caller did not hand over."""
    kinds = (type(each) for each in encoding.contents(tree) if dataclasses.is_dataclass(each))
    names = (encoding.name_of(kind) for kind in kinds if not is_ours(kind))
    return [name for name in dict.fromkeys(names) if not stored.decoder.given[name]]
