"""Swinging a pendulum up with a weak motor."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment

_TOP_SPEED = 8.0
_TOP_TORQUE = 2.0
_SPEED_COST = 0.1
_TORQUE_COST = 0.001


@struct
class Pendulum(Environment):
    """Gymnasium's Pendulum-v1: a rod, to be swung up and held there by a torque u from −2 to 2.

    The state is (θ, θ̇), with θ measured from upright:

        θ̇ ← clip(θ̇ + (3 g sin θ / (2 l) + 3 u / (m l²)) Δt, ±8),    θ ← θ + θ̇ Δt

    A step costs θ² + 0.1 θ̇² + 0.001 u², with θ from −π to π. Only the time limit ends an episode.
    """

    gravity: float = fields.real(10.0, "g, in m/s².", 0)
    mass: float = fields.positive(1.0, "m, in kg.")
    length: float = fields.positive(1.0, "l, in m.")
    time_step: float = fields.positive(0.05, "Δt, the seconds between decisions.")
    discount: float = fields.discount(0.99)
    time_limit: int = fields.time_limit(200)

    observation_space = Box((-1, -1, -_TOP_SPEED), (1, 1, _TOP_SPEED), ("cos", "sin", "angular_velocity"))
    action_space = Box((-_TOP_TORQUE,), (_TOP_TORQUE,), ("torque",))

    @property
    def return_bounds(self) -> tuple[float, float]:
        highest_cost = math.pi**2 + _SPEED_COST * _TOP_SPEED**2 + _TORQUE_COST * _TOP_TORQUE**2
        return -highest_cost * self.time_limit, 0

    def reset(self, key: Array) -> Array:
        return jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([math.pi, 1.0])

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        angle, velocity = state
        (torque,) = action
        cost = angle**2 + _SPEED_COST * velocity**2 + _TORQUE_COST * torque**2
        acceleration = 3 * self.gravity / (2 * self.length) * jnp.sin(angle) + 3 * torque / (self.mass * self.length**2)
        velocity = jnp.clip(velocity + acceleration * self.time_step, -_TOP_SPEED, _TOP_SPEED)
        angle = angle + velocity * self.time_step
        # Whole turns are taken off, or a spinning pendulum's angle would lose its precision.
        angle = angle - 2 * math.pi * jnp.floor(angle / (2 * math.pi) + 0.5)
        return Outcome(jnp.stack([angle, velocity]), -cost, jnp.zeros((), bool))

    def observe(self, state: Array) -> Array:
        angle, velocity = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), velocity])

    def outline(self, obs: np.ndarray) -> np.ndarray:
        cos, sin, _ = obs
        return self.length * np.array([(0, 0), (-sin, cos)])
