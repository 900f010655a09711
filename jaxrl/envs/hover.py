"""Holding a helicopter in place."""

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

_DISTANCE_LIMIT = 4.0
_TILT_LIMIT = 1.0


@struct
class Hover(Environment):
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
        pose = state[:3]
        velocities = state[3:6]
        wind = state[6:]
        collective, cyclic = action
        tilt = pose[2]
        lift = self.thrust + self.collective * collective
        drag_force = self.drag * (wind - velocities[:2])
        accelerations = [
            (lift * jnp.sin(tilt) + drag_force[0]) / self.mass,
            (lift * jnp.cos(tilt) + drag_force[1]) / self.mass - self.gravity,
            (self.cyclic * cyclic + self.rotor_height * drag_force[0]) / self.inertia,
        ]
        velocities = velocities + self.time_step * jnp.stack(accelerations)
        pose = pose + self.time_step * velocities
        correlation = jnp.exp(-self.time_step / self.gust_time)
        wind = correlation * wind + self.gust * jnp.sqrt(1 - correlation**2) * jax.random.normal(key, (2,))
        squared_distance = jnp.sum(pose[:2] ** 2)
        out_of_bounds = (squared_distance > _DISTANCE_LIMIT**2) | (jnp.abs(pose[2]) > _TILT_LIMIT)
        return Outcome(jnp.concatenate([pose, velocities, wind]), 0.5 + 0.5 / (1 + squared_distance), out_of_bounds)

    def observe(self, state: Array) -> Array:
        return state[:6]

    def outline(self, obs: np.ndarray) -> np.ndarray:
        mast_and_rotor = np.array([(0, -0.3), (0, 0.1), (-0.5, 0.1), (0.5, 0.1)])
        tilt = obs[2]
        rotation = np.array([(np.cos(tilt), -np.sin(tilt)), (np.sin(tilt), np.cos(tilt))])
        return obs[:2] + mast_and_rotor @ rotation
