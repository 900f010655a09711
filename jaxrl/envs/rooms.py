"""Nine rooms joined by doors, and a partial program that knows how to walk to a door."""

import functools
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


def _program(world: GridWorld) -> Any:
    def in_doorway(obs: Array) -> Array:
        return jnp.any(world.cell(obs) % _PITCH == 0)

    def in_last_room(obs: Array) -> Array:
        return jnp.all(world.cell(obs) > 2 * _PITCH)

    def leave(way: str) -> Any:
        """Walk out through the door on that side."""
        across, (less, more) = (0, ("left", "right")) if HEADINGS[way][0] == 0 else (1, ("down", "up"))

        def towards_door(obs: Array) -> Array:
            offset = world.cell(obs)[across] % _PITCH - _MIDDLE
            return jnp.where(offset == 0, _NUMBERS[way], jnp.where(offset < 0, _NUMBERS[more], _NUMBERS[less]))

        return [Until(in_doorway, Do(towards_door)), While(in_doorway, Do(way))]

    def try_to_leave(way: str) -> Any:
        def has_door(obs: Array) -> Array:
            beyond = world.cell(obs) + _PITCH * jnp.array(HEADINGS[way])
            return jnp.all((beyond >= 1) & (beyond <= _SIDE))

        return If(has_door, leave(way), leave(_OPPOSITES[way]))

    return If(in_last_room, Choose(*HEADINGS), Choose(**{way: try_to_leave(way) for way in HEADINGS}))


@functools.cache  # New functions would be a new static value, and compile anew.
def rooms_program() -> Programmed:
    """The nine rooms under a partial program: choose a door in each room, and each step in the last."""
    return Programmed(rooms(), _program(rooms()))
