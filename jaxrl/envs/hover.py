"""Holding a helicopter in place."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.protocols import Outcome
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct

_RANGE, _TILT = 4.0, 1.0


@struct
class Hover:
    """A helicopter in a vertical plane, to be held at the origin in gusts of wind that it cannot see.

    The controls, from −1 to 1, are collective c and cyclic u. With tilt φ, wind w and velocity v:

        m v̇ = (T + ΔT · c) · (sin φ, cos φ) − (0, m g) + k · (w − v)
        I φ̈ = τ u + k h · (wₓ − vₓ)

    Each part of w is an Ornstein–Uhlenbeck process. A step pays 1 at the origin and less further out, never below ½.
    The episode ends 4 m from the origin or at a tilt of 1 radian.
    """

    mass: float = fields.positive(1.0, "m, in kg.")
    inertia: float = fields.positive(0.1, "I, in kg m².")
    gravity: float = fields.real(9.8, "g, in m/s².", 0)
    thrust: float = fields.real(9.8, "T, the thrust at zero collective, in N.", 0)
    collective: float = fields.real(5.0, "ΔT, the thrust that full collective adds, in N.", 0)
    cyclic: float = fields.real(0.5, "τ, the torque of full cyclic, in N m.", 0)
    drag: float = fields.real(0.3, "k, in N s/m.", 0)
    rotor_height: float = fields.real(0.05, "h, how far above the centre of mass the drag acts, in m.")
    gust: float = fields.real(2.0, "The wind's standard deviation, in m/s.", 0)
    gust_time: float = fields.positive(1.0, "Seconds for which a gust lasts.")
    time_step: float = fields.positive(0.05, "Seconds between decisions.")
    discount: float = fields.discount(0.99)
    time_limit: int = fields.time_limit(200)

    observation_space = Box(
        (-math.inf,) * 6,
        (math.inf,) * 6,
        ("x", "y", "tilt", "x_velocity", "y_velocity", "tilt_rate"),
        usual=Box((-2, -2, -0.3, -2, -2, -1), (2, 2, 0.3, 2, 2, 1)),
    )
    action_space = Box((-1, -1), (1, 1), ("collective", "cyclic"))

    @property
    def return_bounds(self) -> tuple[float, float]:
        return 0.5, self.time_limit

    def reset(self, key: Array) -> Array:
        """The observation, and then the wind."""
        return jax.random.uniform(key, (8,), minval=-1, maxval=1) * jnp.array([0.5, 0.5, 0.1, 0.2, 0.2, 0.1, 0, 0])

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        pose, rates, wind = state[:3], state[3:6], state[6:]
        lift, push = self.thrust + self.collective * action[0], self.drag * (wind - rates[:2])
        accelerations = [
            (lift * jnp.sin(pose[2]) + push[0]) / self.mass,
            (lift * jnp.cos(pose[2]) + push[1]) / self.mass - self.gravity,
            (self.cyclic * action[1] + self.rotor_height * push[0]) / self.inertia,
        ]
        rates = rates + self.time_step * jnp.stack(accelerations)
        pose = pose + self.time_step * rates
        memory = jnp.exp(-self.time_step / self.gust_time)
        wind = memory * wind + self.gust * jnp.sqrt(1 - memory**2) * jax.random.normal(key, (2,))
        squared_distance = jnp.sum(pose[:2] ** 2)
        lost = (squared_distance > _RANGE**2) | (jnp.abs(pose[2]) > _TILT)
        return Outcome(jnp.concatenate([pose, rates, wind]), 0.5 + 0.5 / (1 + squared_distance), lost)

    def observe(self, state: Array) -> Array:
        return state[:6]
