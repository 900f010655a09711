"""Choosing an approximator, by name or to suit the observations."""

from typing import Any

from jax import Array

from jaxrl.approximators.linear import Linear
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.approximators.table import Table
from jaxrl.core import fields
from jaxrl.core.spaces import Discrete, Space

NAMES: dict[str, Any] = {"table": Table, "linear": Linear}


def approximator(meaning: str) -> Any:
    """Declare an agent's approximator field."""
    meaning += " By default a table, or linear if observations are continuous."
    return fields.field(None, meaning, fields.Part(NAMES, "init"))


def build(chosen: Approximator | None, key: Array, space: Space, outputs: int) -> Function:
    default = Table() if isinstance(space, Discrete) else Linear()
    return (chosen or default).init(key, space, outputs)
