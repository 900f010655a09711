"""Keeping a car in its lane on a winding road."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import Box
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment

_TIME_STEP = 0.1
_HALF_WIDTH = 2.0
_TIGHTEST_TURN = 0.1  # the curvature at full lock, in 1/m
_WAVELENGTHS = np.array([67.0, 109.0, 173.0])
# The camera's rows look this many metres ahead, from the top down, and its columns this many to the left.
_AHEAD = np.arange(11.0, -1.0, -1.0)
_ASIDE = np.linspace(3.75, -3.75, 16)
_PIXEL = 0.5
# The expert aims at the centre line this many metres ahead, and so this many rows above the bottom one.
_AIM = 5
_CAMERA = Box(0, 255, shape=(len(_AHEAD), len(_ASIDE)), dtype=np.uint8)
_NUMBERS = Box(
    (-math.inf,) * 3,
    (math.inf,) * 3,
    ("offset", "heading", "curvature"),
    usual=Box((-_HALF_WIDTH, -0.3, -0.05), (_HALF_WIDTH, 0.3, 0.05)),
)


class State(NamedTuple):
    offset: Array  # y, to the left of the centre line
    heading: Array  # ψ, to the left of the road's direction
    phases: Array  # of the waves that make the road, where the car is


@struct
class PurePursuit:
    """Steers along the circle through the point of the centre line that is 5 m ahead, from the observation alone."""

    camera: bool = fields.data(static=True)

    def __call__(self, obs: Array) -> Array:
        if self.camera:
            row = jnp.asarray(obs[-1 - _AIM], float)
            aside = jnp.sum(row * jnp.asarray(_ASIDE)) / jnp.maximum(row.sum(), 1)
        else:
            aside = _centre_line(obs, _AIM)
        return jnp.clip(2 * aside / _AIM**2 / _TIGHTEST_TURN, -1, 1)[None]


@struct
class Lane(Environment):
    """A car at a constant speed v, steered by u from −1 (right) to 1, on a new road 4 m wide in each episode.

    The road's curvature κ is a sum of three waves. With a step of d = 0.1 v metres along it:

        ψ ← ψ + (0.1 u − κ) d + noise,    y ← y + d sin ψ

    Each step on the road pays 1, and leaving it ends the episode. The camera shows the 12 m ahead from above.
    """

    camera: bool = fields.flag(True, "See a 12×16 image, and not y, ψ and κ.")
    bend: float = fields.real(0.05, "The most that κ can be, in 1/m.", 0, _TIGHTEST_TURN)
    gust: float = fields.real(0.01, "The standard deviation of the noise in ψ, in radians.", 0, 1)
    speed: float = fields.positive(10.0, "v, in m/s.", 50)
    discount: float = fields.discount(0.99)
    time_limit: int = fields.time_limit(500)

    action_space = Box((-1,), (1,), ("steering",))

    @property
    def observation_space(self) -> Box:
        return _CAMERA if self.camera else _NUMBERS

    @property
    def return_bounds(self) -> tuple[float, float]:
        return 0, self.time_limit

    def reset(self, key: Array) -> State:
        phases = jax.random.uniform(key, _WAVELENGTHS.shape, maxval=2 * math.pi)
        return State(jnp.zeros(()), jnp.zeros(()), phases)

    def step(self, key: Array, state: State, action: Array) -> Outcome:
        distance = self.speed * _TIME_STEP
        turn = (_TIGHTEST_TURN * action[0] - self._curvature(state)) * distance
        heading = state.heading + turn + self.gust * jax.random.normal(key)
        offset = state.offset + distance * jnp.sin(heading)
        phases = state.phases + distance * jnp.asarray(2 * math.pi / _WAVELENGTHS)
        is_off_road = jnp.abs(offset) > _HALF_WIDTH
        return Outcome(State(offset, heading, phases), jnp.where(is_off_road, 0.0, 1.0), is_off_road)

    def observe(self, state: State) -> Array:
        numbers = jnp.stack([state.offset, state.heading, self._curvature(state)])
        if not self.camera:
            return numbers
        from_centre = jnp.abs(jnp.asarray(_ASIDE)[None, :] - _centre_line(numbers, jnp.asarray(_AHEAD))[:, None])
        # A pixel's brightness is the share of it that is road.
        shares = jnp.clip((_HALF_WIDTH - from_centre) / _PIXEL + 0.5, 0, 1)
        return jnp.round(255 * shares).astype(jnp.uint8)

    @property
    def expert(self) -> PurePursuit:
        return PurePursuit(self.camera)

    def _curvature(self, state: State) -> Array:
        return self.bend * jnp.sin(state.phases).mean()


def _centre_line(numbers: Array, ahead: Array | float) -> Array:
    """How far to the car's left the centre line is at some distances ahead, to second order."""
    offset, heading, curvature = numbers
    return -offset - heading * ahead + curvature * ahead**2 / 2
