"""MuJoCo Playground's robots."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError, missing_extra, unknown
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment


@functools.cache
def _make(name: str) -> tuple[Any, Any]:
    """Playground's environment, and its settings."""
    # What is kept here must hold no tracer, even if it is first asked for under `jit`.
    with jax.core.eval_context():
        with missing_extra("playground"):
            from mujoco_playground import registry
        if name not in registry.ALL_ENVS:
            raise unknown("Playground environment", name, registry.ALL_ENVS)
        settings = registry.get_default_config(name)
        # The default, Warp, sizes its buffers for a whole batch in advance, and needs a GPU to be fast.
        settings.impl = "jax"
        return registry.load(name, settings), settings


def _seen(obs: Any) -> Any:
    """Some robots also give a `privileged_state`, which a policy on the real robot would not have."""
    return obs["state"] if isinstance(obs, Mapping) else obs


@struct
class Playground(Environment):
    """A MuJoCo Playground environment with its default settings, simulated by MJX. Actions are from −1 to 1."""

    name: str = fields.data(static=True)
    observation_space: Box = fields.data(static=True)
    action_space: Box = fields.data(static=True)
    time_limit: int = fields.time_limit(1000)
    discount: float = fields.discount(0.99)

    @classmethod
    def named(cls, name: str) -> "Playground":
        robot, settings = _make(name)
        if settings.get("vision", False):
            raise InputError(f"playground:{name} is seen through a camera, which needs MuJoCo's Warp renderer.")
        if settings.action_repeat != 1:
            raise InputError(f"playground:{name} repeats each action, which jaxrl does not do.")
        observations = Box.unbounded(_seen(robot.observation_size))
        return cls(name, observations, Box(-1, 1, shape=robot.action_size), settings.episode_length)

    def reset(self, key: Array) -> Any:
        robot, _ = _make(self.name)
        # Its state holds its key, which has to be plain numbers if the state is to be saved.
        return robot.reset(jax.random.bits(key, (2,), jnp.uint32))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        robot, _ = _make(self.name)
        # A step writes into the dicts of the state that it is given, so it gets new ones.
        state = robot.step(jax.tree.map(lambda leaf: leaf, state), action)
        return Outcome(state, state.reward, state.done > 0)

    def observe(self, state: Any) -> Array:
        return _seen(state.obs)
