"""Nine rooms joined by doors, and a partial program that knows how to walk to a door."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.envs.grid import GridWorld
from jaxrl.envs.hierarchy import Programmed
from jaxrl.envs.layout import HEADINGS
from jaxrl.envs.programs import Choose, Do, If, Until, While

# Every eighth row and column is a wall, with a door in the middle of each room's side.
_PITCH, _MIDDLE, _SIDE = 8, 4, 23
_NUMBERS = {name: number for number, name in enumerate(HEADINGS)}
_OPPOSITES = {"up": "down", "down": "up", "left": "right", "right": "left"}


def rooms() -> GridWorld:
    """Nine rooms of 7×7, with the exit in the room furthest from the start. Each step costs 1."""
    cells = [(column, row) for column in range(1, _SIDE + 1) for row in range(1, _SIDE + 1)]
    walls = [cell for cell in cells if 0 in (places := [at % _PITCH for at in cell]) and _MIDDLE not in places]
    return GridWorld(_SIDE, _SIDE, walls, exits={(22, 22): -1.0}, step_reward=-1.0, discount=0.99)


def _cell(obs: Array) -> Array:
    return rooms().cell(obs)


# The conditions are classes because a saved study can hold those, and cannot hold functions.
@dataclasses.dataclass(frozen=True)
class InDoorway:
    def __call__(self, obs: Array) -> Array:
        return jnp.any(_cell(obs) % _PITCH == 0)


@dataclasses.dataclass(frozen=True)
class InLastRoom:
    def __call__(self, obs: Array) -> Array:
        return jnp.all(_cell(obs) > 2 * _PITCH)


@dataclasses.dataclass(frozen=True)
class HasDoor:
    way: str

    def __call__(self, obs: Array) -> Array:
        beyond = _cell(obs) + _PITCH * jnp.array(HEADINGS[self.way])
        return jnp.all((beyond >= 1) & (beyond <= _SIDE))


@dataclasses.dataclass(frozen=True)
class TowardsDoor:
    way: str

    def __call__(self, obs: Array) -> Array:
        across, (less, more) = (0, ("left", "right")) if HEADINGS[self.way][0] == 0 else (1, ("down", "up"))
        offset = _cell(obs)[across] % _PITCH - _MIDDLE
        return jnp.where(offset == 0, _NUMBERS[self.way], jnp.where(offset < 0, _NUMBERS[more], _NUMBERS[less]))


def _leave(way: str) -> Any:
    """Walk out through the door on that side."""
    return [Until(InDoorway(), Do(TowardsDoor(way))), While(InDoorway(), Do(way))]


def rooms_program() -> Programmed:
    """The nine rooms under a partial program: choose a door in each room, and each step in the last."""
    doors = {way: If(HasDoor(way), _leave(way), _leave(_OPPOSITES[way])) for way in HEADINGS}
    return Programmed(rooms(), If(InLastRoom(), Choose(*HEADINGS), Choose(**doors)))
