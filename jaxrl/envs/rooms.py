"""Nine rooms joined by doors, and a partial program that knows how to walk to a door."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxrl.envs.grid import GridWorld
from jaxrl.envs.hierarchy import Programmed
from jaxrl.envs.layout import HEADINGS
from jaxrl.envs.programs import Choose, Do, If, Until, While, flowchart

# Every eighth row and column is a wall, with a door in the middle of each room's side.
_WALL_SPACING = 8
_DOOR_OFFSET = 4
_GRID_SIZE = 23
_ACTION_NUMBERS = {name: number for number, name in enumerate(HEADINGS)}
_OPPOSITES = {"up": "down", "down": "up", "left": "right", "right": "left"}


def _is_wall(column: int, row: int) -> bool:
    offsets = column % _WALL_SPACING, row % _WALL_SPACING
    return 0 in offsets and _DOOR_OFFSET not in offsets


def rooms() -> GridWorld:
    """Nine rooms of 7×7, with the exit in the room furthest from the start. Each step costs 1."""
    cells = [(column, row) for column in range(1, _GRID_SIZE + 1) for row in range(1, _GRID_SIZE + 1)]
    walls = [cell for cell in cells if _is_wall(*cell)]
    return GridWorld(_GRID_SIZE, _GRID_SIZE, walls, exits={(22, 22): -1.0}, step_reward=-1.0, discount=0.99)


def _cell(obs: Array) -> Array:
    """The agent's column and row, from (1, 1) at the bottom left."""
    return rooms().cell(obs)


# The conditions are classes because a saved study can hold those, and cannot hold functions.
@dataclasses.dataclass(frozen=True)
class InDoorway:
    def __call__(self, obs: Array) -> Array:
        return jnp.any(_cell(obs) % _WALL_SPACING == 0)


@dataclasses.dataclass(frozen=True)
class InLastRoom:
    def __call__(self, obs: Array) -> Array:
        return jnp.all(_cell(obs) > 2 * _WALL_SPACING)


@dataclasses.dataclass(frozen=True)
class HasDoor:
    """Whether the room has a door in the direction `way`."""

    way: str

    def __call__(self, obs: Array) -> Array:
        cell_in_next_room = _cell(obs) + _WALL_SPACING * jnp.array(HEADINGS[self.way])
        return jnp.all((cell_in_next_room >= 1) & (cell_in_next_room <= _GRID_SIZE))


@dataclasses.dataclass(frozen=True)
class TowardsDoor:
    """The action that lines the agent up with the door in the direction `way`, and then heads through it."""

    way: str

    def __call__(self, obs: Array) -> Array:
        if self.way in ("up", "down"):
            sideways_axis = 0
            decrease = "left"
            increase = "right"
        else:
            sideways_axis = 1
            decrease = "down"
            increase = "up"
        offset = _cell(obs)[sideways_axis] % _WALL_SPACING - _DOOR_OFFSET
        is_lined_up = offset == 0
        sidestep = jnp.where(offset < 0, _ACTION_NUMBERS[increase], _ACTION_NUMBERS[decrease])
        return jnp.where(is_lined_up, _ACTION_NUMBERS[self.way], sidestep)


def _leave(way: str) -> list[Until | While]:
    """Walk out through the door on that side."""
    return [Until(InDoorway(), Do(TowardsDoor(way))), While(InDoorway(), Do(way))]


def rooms_program() -> Programmed:
    """The nine rooms under a partial program: choose a door in each room, and each step in the last."""
    doors = {way: If(HasDoor(way), _leave(way), _leave(_OPPOSITES[way])) for way in HEADINGS}
    return Programmed(rooms(), flowchart(If(InLastRoom(), Choose(*HEADINGS), Choose(**doors))))
