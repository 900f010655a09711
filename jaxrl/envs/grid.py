"""Grid worlds with walls, exits and slippery moves."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import Outcome
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import Constant, struct

Cell = tuple[int, int]
MOST_CELLS = 2048 * 2048
_HEADINGS = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}


def label(cell: Iterable[int]) -> str:
    return "({},{})".format(*cell)


def _cell(cell: Any) -> Cell:
    column, row = cell
    return operator.index(column), operator.index(row)


def _cells(cells: Any) -> tuple[Cell, ...]:
    return tuple(sorted(set(map(_cell, cells))))


def _one_or_more_cells(cells: Any) -> tuple[Cell, ...]:
    return _cells([cells] if np.ndim(cells) == 1 else cells)


def _rewards(rewards: Any) -> dict[Cell, float]:
    number = fields.Declaration("", fields.Number())
    return {_cell(cell): number.accept(f"The reward at {label(cell)}", pay) for cell, pay in dict(rewards).items()}


@dataclasses.dataclass(frozen=True)
class _Layout:
    """States are the cells that are not walls, numbered by rows from the bottom left.

    Attributes:
        moves: where each action leads if it goes straight, or slips to one side or the other, [state, action, 3].
        exit_numbers: 0, or the place of the state among the sorted exits from 1, [state].
    """

    states: Discrete
    moves: Constant
    exit_numbers: Constant
    starts: Constant


@functools.lru_cache(maxsize=64)
def _layout(
    width: int, height: int, walls: tuple[Cell, ...], exits: tuple[Cell, ...], starts: tuple[Cell, ...]
) -> _Layout:
    if width * height > MOST_CELLS:
        raise InputError(f"A grid may have {MOST_CELLS:,} cells, not {width:,} × {height:,}.")
    roles: dict[Cell, str] = {}
    for role, cells in ("a wall", walls), ("an exit", exits), ("a start", starts):
        for cell in cells:
            if not (1 <= cell[0] <= width and 1 <= cell[1] <= height):
                raise InputError(f"{label(cell)}, {role}, is off the grid: cells run from (1,1) to ({width},{height}).")
            if roles.setdefault(cell, role) != role:
                raise InputError(f"{label(cell)} is both {roles[cell]} and {role}.")

    def places(cells: Any) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = np.array(cells, int).reshape(-1, 2).T
        return rows, columns

    is_open = np.pad(np.ones((height, width), bool), 1)
    is_open[places(walls)] = False
    positions = np.argwhere(is_open)[:, ::-1]
    states = np.arange(len(positions), dtype=np.int32)
    numbers = np.full(is_open.shape, -1, np.int32)
    numbers[is_open] = states
    ways = np.array([[(x, y), (-y, x), (y, -x)] for x, y in _HEADINGS.values()])
    reached = numbers[places(positions[:, None, None] + ways)].reshape(-1, *ways.shape[:2])
    exit_numbers = np.zeros_like(states)
    exit_numbers[numbers[places(exits)]] = 1 + np.arange(len(exits))
    return _Layout(
        Discrete(
            len(states),
            tuple(map(label, positions.tolist())),
            coordinates=Constant(positions.astype(np.float32)),
        ),
        Constant(np.where(reached < 0, states[:, None, None], reached)),
        Constant(exit_numbers),
        Constant(numbers[places(starts)]),
    )


@struct
class GridWorld:
    """A grid with walls, exits and slippery moves.

    Cells are (column, row), from (1, 1) at the bottom left.

    A move goes as meant with probability 1 − slip, and to each side with slip / 2. Bumping into a wall or the edge
    stays put. Entering an exit pays that exit's reward in place of `step_reward`, and ends the episode.
    """

    width: int = fields.whole(4, "Columns.", 1, static=True)
    height: int = fields.whole(3, "Rows.", 1, static=True)
    walls: Any = fields.static((), "Cells that cannot be entered.", fields.Converted("a list of cells", _cells))
    exits: Mapping[Cell, float] = fields.field(
        {}, "Cells that end the episode.", fields.Converted("a mapping from cell to reward", _rewards)
    )
    start: Any = fields.static(
        (1, 1),
        "Where episodes begin, with equal chances.",
        fields.Converted("a cell or a list of cells", _one_or_more_cells),
    )
    slip: float = fields.real(0.2, "Probability of moving at right angles to the way meant.", 0, 1)
    step_reward: float = fields.real(-0.04, "Reward for a move that does not enter an exit.")
    discount: float = fields.discount(1.0)
    time_limit: int = fields.time_limit(1000)

    action_space = Discrete(4, tuple(_HEADINGS))

    def check(self) -> None:
        _ = self._layout

    @property
    def _layout(self) -> _Layout:
        return _layout(self.width, self.height, self.walls, tuple(sorted(self.exits)), self.start)

    @property
    def observation_space(self) -> Discrete:
        return self._layout.states

    @property
    def _chances(self) -> Array:
        return jnp.array([1 - self.slip, self.slip / 2, self.slip / 2])

    def _enter(self, state: Array) -> Outcome:
        exit_number = self._layout.exit_numbers[state]
        rewards = jnp.array([self.step_reward, *(self.exits[cell] for cell in sorted(self.exits))])
        return Outcome(state, rewards[exit_number], exit_number > 0)

    def reset(self, key: Array) -> Array:
        starts = self._layout.starts
        return starts[jax.random.randint(key, (), 0, len(starts.array)) if len(starts.array) > 1 else 0]

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        return self._enter(self._layout.moves[state, action, Categorical(self._chances).sample(key)])

    def observe(self, state: Array) -> Array:
        return state

    def mdp(self) -> MDP:
        layout = self._layout
        successors, rewards, terminated = self._enter(layout.moves[...])
        probabilities = jnp.where(layout.exit_numbers[:, None, None] > 0, 0, self._chances[None, None])
        starts = layout.starts[...]
        start = jnp.zeros(layout.states.size).at[starts].set(1 / len(starts))
        return MDP(
            successors,
            jnp.broadcast_to(probabilities, rewards.shape),
            rewards,
            terminated,
            start,
            self.discount,
        )


def four_by_three() -> GridWorld:
    """The textbook's 4×3 world."""
    return GridWorld(4, 3, walls=[(2, 2)], exits={(4, 3): 1.0, (4, 2): -1.0})
