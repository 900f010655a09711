"""What a study is: its configurations and how they are run."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import emptied
from jaxrl.core.spaces import SpacesOnly
from jaxrl.core.user_code import is_ours
from jaxrl.engine import identity, loop
from jaxrl.engine.results import RunOptions
from jaxrl.study import encoding
from jaxrl.study.encoding import Absent, Decoder
from jaxrl.study.space import Configuration, SearchSpace, configurations

Code = dict[str, dict[str, str | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """What a loaded study's folder held: its description in the present format, and its manifest."""

    description: dict[str, Any]
    manifest: dict[str, Any]
    decoder: Decoder


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """`labels` is `space` with a number or a text for each value.

    Attributes:
        code: for each group that has code of the user's, by its number, the hashes of what that code computes.
    """

    base: Configuration
    space: SearchSpace
    labels: SearchSpace
    run_options: RunOptions
    code: Code = dataclasses.field(default_factory=dict)
    float64: bool = dataclasses.field(default_factory=lambda: bool(jax.config.read("jax_enable_x64")))
    stored: Stored | None = None
    _recalled: dict[int, tuple[Any, Any, Any, Any]] = dataclasses.field(default_factory=dict, init=False)

    def configuration(self, position: int) -> Configuration:
        return configurations(self.base, self.space.only(position))[0]

    def spaces(self, places: np.ndarray) -> list[SpacesOnly]:
        """Those of each group's environment."""
        firsts = np.unique(places[:, 0], return_index=True)[1]
        return [SpacesOnly.of(self.configuration(int(first)).env) for first in firsts]

    def recall(self, position: int, group: int) -> tuple[Any, Any, SpacesOnly, Any]:
        """A configuration's agent and environment, the spaces that it learned in, and the shapes of what it learned."""
        if position not in self._recalled:
            if self.stored is None:
                config = self.configuration(position)
                agent, env, spaces = loop.prepared(config.agent, config.env), config.env, SpacesOnly.of(config.env)
            else:
                agent, env, spaces = self._loaded(self.stored, position, group)
            same_spaces = (env.observation_space, env.action_space) == (spaces.observation_space, spaces.action_space)
            shapes = loop.learned_shapes(agent, env if same_spaces else spaces)
            self._recalled[position] = agent, env, spaces, shapes if self.run_options.keep_buffers else emptied(shapes)
        return self._recalled[position]

    def _loaded(self, stored: Stored, position: int, group: int) -> tuple[Any, Any, SpacesOnly]:
        """The environment is only its spaces if its class is not at hand, or no longer does what it did."""
        space = self.space.only(position)
        chosen = {name: values[0] for name, values in space.columns().items()}
        agent, env = chosen.get("agent", self.base.agent), chosen.get("env", self.base.env)
        for absent in _absent_objects(agent):
            absent()
        spaces = stored.decoder(stored.manifest["spaces"][group])
        # The hashes of another release, or of another JAX, say nothing here.
        hashes = self.code.get(str(group), {}) if stored.manifest.get("tracer") == identity.of_tracer() else {}
        if _absent_objects(env):
            alone = Configuration(agent, spaces)
            own = {name: [value] for name, value in chosen.items() if name != "agent" and alone.agent_has(name)}
            agent, env = configurations(alone, SearchSpace.of(own))[0].agent, spaces
        else:
            config = configurations(self.base, space)[0]
            agent, env = config.agent, config.env
            if hashes and _found_by_import(env, stored) and hashes["env"] != identity.of_environment(env):
                env = spaces
        try:
            agent = loop.prepared(agent, env)
        except InputError as error:
            raise (spaces.missing() if env is spaces else error) from None
        if hashes and hashes["acting"] != identity.of_acting(agent, env):
            _question_changed_policy(agent, stored)
        return agent, env, spaces


def _question_changed_policy(agent: Any, stored: Stored) -> None:
    """What the caller handed over is used as it is now. What was merely imported is not."""
    for absent in filter(lambda each: isinstance(each, Absent), encoding.contents(agent)):
        absent()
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
