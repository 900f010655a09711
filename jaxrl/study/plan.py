"""What a study is: its configurations and how they are run."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.core import fields, keys
from jaxrl.core.protocols import emptied
from jaxrl.core.structs import struct
from jaxrl.engine import loop
from jaxrl.engine.results import Arrays, Procedure
from jaxrl.study import encoding
from jaxrl.study.encoding import Absent
from jaxrl.study.space import Configuration, SearchSpace, configurations


@struct
class SpacesOnly:
    """Stands for a stored environment whose class is not at hand. Most policies need no more."""

    observation_space: Any = fields.data(static=True)
    action_space: Any = fields.data(static=True)
    time_limit: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """`labels` is `space` with a number or a text for each value.

    A plan that was loaded keeps its `stored` description and spaces, and the `arrays` that those name.
    """

    base: Configuration
    space: SearchSpace
    labels: SearchSpace
    procedure: Procedure
    stored: tuple[Any, Any] | None = None
    arrays: Arrays = dataclasses.field(default_factory=dict)
    _recalled: dict[int, tuple[Any, Any, Any]] = dataclasses.field(default_factory=dict)

    def configuration(self, position: int) -> Configuration:
        return configurations(self.base, self.space.only(position))[0]

    def spaces(self, places: np.ndarray) -> list[Any]:
        """Those of each group's environment."""
        envs = (self.configuration(int(first)).env for first in np.unique(places[:, 0], return_index=True)[1])
        return [SpacesOnly(env.observation_space, env.action_space, int(env.time_limit)) for env in envs]

    def recall(self, position: int, group: int) -> tuple[Any, Any, Any]:
        """A configuration's agent and environment, and the shapes of what it learns."""
        if position not in self._recalled:
            agent, env = self._at_hand(position, group)
            agent = loop.prepared(agent, env)
            shapes = jax.eval_shape(
                lambda agent, env: loop.as_arrays(agent.init(_any_key(), env)), *loop.as_arrays((agent, env))
            )
            self._recalled[position] = agent, env, shapes if self.procedure.keep_buffers else emptied(shapes)
        return self._recalled[position]

    def _at_hand(self, position: int, group: int) -> tuple[Any, Any]:
        base, space = self.base, self.space.only(position)
        chosen = {name: values[0] for name, values in space.columns().items()}
        agent, env = chosen.get("agent", base.agent), chosen.get("env", base.env)
        for absent in _absent_classes(agent):
            absent()
        if self.stored is None or not _absent_classes(env):
            config = configurations(base, space)[0]
            return config.agent, config.env
        config = Configuration(agent, encoding.decode(self.stored[1][group], self.arrays))
        own = {name: [value] for name, value in chosen.items() if name != "agent" and config.agent_has(name)}
        return configurations(config, SearchSpace.of(own))[0].agent, config.env


def _absent_classes(tree: Any) -> list[Absent]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Absent)]


def _any_key() -> jax.Array:
    return keys.key_at(np.zeros(2, np.uint32), 0, 0, 0)  # type: ignore[arg-type]
