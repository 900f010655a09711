"""The geometry of a grid world, as tables."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, as_label
from jaxrl.core.structs import Constant

Cell = tuple[int, int]
Cells = tuple[Cell, ...]
MOST_CELLS = 2048 * 2048
HEADINGS = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}


@dataclasses.dataclass(frozen=True)
class Layout:
    """States are the cells that are neither walls nor hazards, numbered by rows from the bottom left.

    A move goes one of three ways: straight, or slipping to either side.

    Attributes:
        cells: [state, 2].
        moves: the state that it leads to, [state, action, way].
        events: 0, or the place from 1 of the cell entered among the exits and then the hazards, [state, action, way].
    """

    states: Discrete
    cells: Constant
    moves: Constant
    events: Constant
    is_exit: Constant
    starts: Constant


def _places(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    columns, rows = np.moveaxis(np.array(cells, int).reshape(np.shape(cells) if len(cells) else (0, 2)), -1, 0)
    return rows, columns


def _check(width: int, height: int, cells_by_role: dict[str, Cells]) -> None:
    if width * height > MOST_CELLS:
        raise InputError(f"A grid may have {MOST_CELLS:,} cells, not {width:,} × {height:,}.")
    if not cells_by_role["a start"]:
        raise InputError("A grid needs a start.")
    roles: dict[Cell, str] = {}
    for role, cells in cells_by_role.items():
        for cell in cells:
            if not (1 <= cell[0] <= width and 1 <= cell[1] <= height):
                raise InputError(
                    f"{as_label(cell)}, {role}, is off the grid: cells run from (1,1) to ({width},{height})."
                )
            if roles.setdefault(cell, role) != role:
                raise InputError(f"{as_label(cell)} is both {roles[cell]} and {role}.")


@functools.lru_cache(maxsize=64)
def lay_out(width: int, height: int, walls: Cells, exits: Cells, hazards: Cells, starts: Cells) -> Layout:
    _check(width, height, {"a wall": walls, "an exit": exits, "a hazard": hazards, "a start": starts})
    # A border of walls makes rows and columns count from 1.
    is_state = np.pad(np.ones((height, width), bool), 1)
    is_state[_places(walls + hazards)] = False
    cells = np.argwhere(is_state)[:, ::-1].astype(np.int32)
    states = np.arange(len(cells), dtype=np.int32)
    numbers, events = np.full(is_state.shape, -1, np.int32), np.zeros(is_state.shape, np.int32)
    numbers[is_state] = states
    numbers[_places(hazards)] = numbers[_places(starts[:1])]
    events[_places(exits + hazards)] = 1 + np.arange(len(exits + hazards))
    ways = np.array([[(x, y), (-y, x), (y, -x)] for x, y in HEADINGS.values()], np.int32)
    entered = _places(cells[:, None, None] + ways)
    return Layout(
        Discrete(
            len(states),
            tuple(as_label(tuple(cell)) for cell in cells.tolist()),
            coordinates=Constant(cells.astype(np.float32)),
        ),
        Constant(cells),
        Constant(np.where(numbers[entered] < 0, states[:, None, None], numbers[entered])),
        Constant(events[entered]),
        Constant(events[is_state] > 0),
        Constant(numbers[_places(starts)]),
    )
