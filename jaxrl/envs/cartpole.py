"""Balancing a pole on a cart."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment

_POSITION_LIMIT = 2.4
_ANGLE_LIMIT = math.radians(12)
# The 3 × 3 × 6 × 3 = 162 boxes of Barto, Sutton and Anderson (1983).
_BOXES = (-0.8, 0.8), (-0.5, 0.5), tuple(map(math.radians, (-6, -1, 0, 1, 6))), tuple(map(math.radians, (-50, 50)))


@struct
class CartPole(Environment):
    """Gymnasium's CartPole-v1: push left or right, and earn 1 for each step until the pole falls.

    The state is (x, ẋ, θ, θ̇), advanced by explicit Euler. With cart mass M, pole mass m, half-length l and force F:

        p = (F + m l θ̇² sin θ) / (M + m)
        θ̈ = (g sin θ − p cos θ) / (l (4/3 − m cos² θ / (M + m)))
        ẍ = p − m l θ̈ cos θ / (M + m)
    """

    gravity: float = fields.real(9.8, "g, in m/s².", 0)
    cart_mass: float = fields.positive(1.0, "M, in kg.")
    pole_mass: float = fields.positive(0.1, "m, in kg.")
    length: float = fields.positive(0.5, "l, half the pole's length, in m.")
    force: float = fields.real(10.0, "F, the strength of a push, in N.", 0)
    time_step: float = fields.positive(0.02, "Seconds between decisions.")
    position_limit: float = fields.positive(
        _POSITION_LIMIT, "Distance from the centre at which the episode ends, in m."
    )
    angle_limit: float = fields.positive(_ANGLE_LIMIT, "Tilt at which the episode ends, in radians.")
    discount: float = fields.discount(0.99)
    time_limit: int = fields.time_limit(500)

    observation_space = Box(
        (-2 * _POSITION_LIMIT, -math.inf, -2 * _ANGLE_LIMIT, -math.inf),
        (2 * _POSITION_LIMIT, math.inf, 2 * _ANGLE_LIMIT, math.inf),
        ("position", "velocity", "angle", "angular_velocity"),
        usual=Box((-_POSITION_LIMIT, -2, -_ANGLE_LIMIT, -2), (_POSITION_LIMIT, 2, _ANGLE_LIMIT, 2)),
        cuts=_BOXES,
    )
    action_space = Discrete(2, ("left", "right"))

    @property
    def return_bounds(self) -> tuple[float, float]:
        return 1, self.time_limit

    @property
    def observation_bounds(self) -> Box:
        """`observation_space` has the bounds of the default limits, since it cannot depend on a traced field."""
        high = np.array([2 * self.position_limit, math.inf, 2 * self.angle_limit, math.inf])
        return Box(-high, high)

    def reset(self, key: Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        _, velocity, angle, angular_velocity = state
        sin = jnp.sin(angle)
        cos = jnp.cos(angle)
        total_mass = self.cart_mass + self.pole_mass
        pole_share = self.pole_mass / total_mass
        thrust = self.force / total_mass
        push = jnp.where(action == 1, thrust, -thrust) + pole_share * self.length * angular_velocity**2 * sin
        angular_acceleration = (self.gravity * sin - push * cos) / (self.length * (4 / 3 - pole_share * cos**2))
        acceleration = push - pole_share * self.length * angular_acceleration * cos
        state = state + self.time_step * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        fell = (jnp.abs(state[0]) > self.position_limit) | (jnp.abs(state[2]) > self.angle_limit)
        return Outcome(state, jnp.ones(()), fell)

    def observe(self, state: Array) -> Array:
        return state

    def potential(self, obs: Array) -> Array:
        """For shaping: 0 when upright, falling to −1 at the angle limit."""
        return -jnp.abs(obs[2]) / self.angle_limit

    def outline(self, obs: np.ndarray) -> np.ndarray:
        position, _, angle, _ = obs
        cart = [(position - 0.25, 0), (position + 0.25, 0), (position, 0)]
        tip = position + 2 * self.length * np.sin(angle), 2 * self.length * np.cos(angle)
        return np.array([*cart, tip])
