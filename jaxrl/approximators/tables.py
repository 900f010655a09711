"""Functions that look their values up: a table, boxes, and tile coding."""

import dataclasses
import math
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete, Space
from jaxrl.core.structs import struct

MOST_ROWS = 10_000_000
Cuts = tuple[tuple[float, ...], ...]


class Index(Protocol):
    def __call__(self, obs: Array) -> list[Array]:
        """The rows that are active: the features that equal 1."""


@struct
class Lookup:
    """The sum of the active rows of `weights`, [row, output]. A nudge is shared among them."""

    weights: Array
    index: Index = fields.static()
    regions: int = fields.static()

    def __call__(self, obs: Array) -> Array:
        first, *others = (self.weights[row] for row in self.index(obs))
        return sum(others, first)

    def add_gradient(self, obs: Array, output: Array | int, amount: Array | float) -> "Lookup":
        rows, weights = self.index(obs), self.weights
        for row in rows:
            weights = weights.at[row, output].add(amount / len(rows), mode="clip")
        return dataclasses.replace(self, weights=weights)

    def sensitivity(self, obs: Array, output: Array | int) -> float:
        return 1.0

    def region(self, obs: Array) -> Array:
        return self.index(obs)[0]


def _lookup(index: Index, regions: int, copies: int, outputs: int) -> Lookup:
    if regions * copies > MOST_ROWS:
        raise InputError(f"This approximator would have {regions * copies:,} rows, and may have {MOST_ROWS:,}.")
    return Lookup(jnp.zeros((regions * copies, outputs)), index, regions)


@dataclasses.dataclass(frozen=True)
class StateIndex:
    def __call__(self, obs: Array) -> list[Array]:
        return [obs]


@struct
class Table:
    """A separate value for each state, starting at 0."""

    def init(self, key: Array, space: Space, outputs: int) -> Lookup:
        if not isinstance(space, Discrete):
            raise InputError("A table needs discrete observations. Use approximator=boxes, tiles or linear here.")
        return _lookup(StateIndex(), space.size, 1, outputs)


@dataclasses.dataclass(frozen=True)
class BoxIndex:
    cuts: Cuts

    def __call__(self, obs: Array) -> list[Array]:
        box = jnp.zeros((), jnp.int32)
        for entry, cuts in zip(obs, self.cuts, strict=True):
            box = box * (len(cuts) + 1) + jnp.sum(entry >= jnp.array(cuts), dtype=jnp.int32)
        return [box]


def _cuts(given: Any) -> Cuts:
    return tuple(tuple(sorted(np.asarray_chkfinite(cuts, float).tolist())) for cuts in given)


@struct
class Boxes:
    """A separate value for each box of a partition of the observations. Cart-pole's own has 162 boxes."""

    cuts: Cuts | None = fields.static(
        None,
        "Where each entry is divided. By default the environment's.",
        fields.Converted("a list for each entry", _cuts),
    )

    def init(self, key: Array, space: Space, outputs: int) -> Lookup:
        if not isinstance(space, Box):
            raise InputError("Boxes need continuous observations. Use approximator=table here.")
        cuts = self.cuts or space.cuts
        if cuts is None or len(cuts) != space.size:
            raise InputError(
                f"Boxes need cuts for each of the {space.size} entries. Give them, or use approximator=tiles."
            )
        return _lookup(BoxIndex(_cuts(cuts)), math.prod(len(each) + 1 for each in cuts), 1, outputs)


@dataclasses.dataclass(frozen=True)
class TileIndex:
    space: Space
    extent: Box
    tilings: int
    tiles: int

    def __call__(self, obs: Array) -> list[Array]:
        coordinates = getattr(self.space, "coordinates", None)
        unit = jnp.clip((self.extent.normalise(obs if coordinates is None else coordinates[obs]) + 1) / 2, 0, 1)
        fine = jnp.floor(unit * (self.tiles * self.tilings)).astype(jnp.int32)
        entries, side = np.arange(self.extent.size, dtype=np.int32), self.tiles + 1
        # Shifting by the odd numbers 1, 3, 5, ... keeps the tilings from lining up along a diagonal.
        shifted = ((fine + tiling * (2 * entries + 1) % self.tilings) // self.tilings for tiling in range(self.tilings))
        return [tiling * side**self.extent.size + jnp.sum(at * side**entries) for tiling, at in enumerate(shifted)]


@struct
class Tiles:
    """Tile coding: several shifted grids over the observations, each with one active tile."""

    tilings: int = fields.whole(8, "The number of grids.", 1, 64, static=True)
    tiles: int = fields.whole(4, "Tiles across each entry's usual range.", 1, static=True)

    def init(self, key: Array, space: Space, outputs: int) -> Lookup:
        if isinstance(space, Box):
            extent = space.usual or space
        elif space.coordinates is not None:
            extent = Box(space.coordinates.array.min(axis=0), space.coordinates.array.max(axis=0))
        else:
            raise InputError("These states have no coordinates to tile. Use approximator=table.")
        if not np.isfinite([extent.low, extent.high]).all():
            raise InputError("Tiles need a finite range for each entry. Give the observation space a usual box.")
        return _lookup(
            TileIndex(space, extent, self.tilings, self.tiles), (self.tiles + 1) ** extent.size, self.tilings, outputs
        )
