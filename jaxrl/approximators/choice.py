"""Choosing an approximator, by name or to suit the observations."""

from typing import Any

from jax import Array

from jaxrl.approximators.linear import Linear
from jaxrl.approximators.networks import MLP
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.approximators.tables import Boxes, Table, Tiles
from jaxrl.core import fields
from jaxrl.core.spaces import Discrete, Space

NAMES: dict[str, Any] = {"table": Table, "linear": Linear, "boxes": Boxes, "tiles": Tiles, "mlp": MLP}


def approximator(
    meaning: str, default: Approximator | None = None, continuous: str = "the environment's boxes, or else linear"
) -> Any:
    """Declare an agent's approximator field."""
    if default is None:
        meaning += f" By default a table, or for continuous observations {continuous}."
    return fields.field(default, meaning, fields.Part(NAMES, "init"))


def fitting(space: Space, continuous: Approximator | None = None) -> Approximator:
    """The default for a space."""
    if isinstance(space, Discrete):
        return Table()
    return continuous or (Linear() if space.cuts is None else Boxes())


def build(chosen: Approximator | None, key: Array, space: Space, outputs: int) -> Function:
    return (chosen or fitting(space)).init(key, space, outputs)
