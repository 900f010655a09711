"""Choosing an approximator, by name or to suit the observations."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from jaxrl.approximators.linear import Linear
from jaxrl.approximators.networks import MLP, Conv
from jaxrl.approximators.protocols import Approximator
from jaxrl.approximators.recurrent import GRU
from jaxrl.approximators.tables import Boxes, Table, Tiles
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete, Space, leaf_spaces

NAMES: dict[str, Any] = {
    "table": Table,
    "linear": Linear,
    "boxes": Boxes,
    "tiles": Tiles,
    "mlp": MLP,
    "conv": Conv,
    "gru": GRU,
}
# The default tiles over this many entries have 5,000 rows, and each further entry takes five times as many.
MOST_ENTRIES_TO_TILE = 4
# A smaller array is more often a few vectors than a picture.
SMALLEST_IMAGE = 8
DeepAgent = TypeVar("DeepAgent")


class _Approximators(fields.Part):
    def accept(self, name: str, value: Any) -> Any:
        # A Linen module has an `init` too, which means something else.
        if any(base.__module__ == "flax.linen.module" for base in type(value).__mro__):
            raise InputError(f"Give a Linen module as {name}=jaxrl.approximators.Network(lambda outputs: module).")
        return super().accept(name, value)


def approximator_field(
    meaning: str, default: Approximator | None = None, continuous: str = "the environment's boxes, or else linear"
) -> Any:
    """Declare an agent's approximator. If its default is None, `continuous` says what that means without a table."""
    if default is None:
        meaning += f" By default a table, or for continuous observations {continuous}."
    return fields.field(default, meaning, _Approximators(NAMES, "init"))


def network_field(meaning: str, default: MLP) -> Any:
    """Declare a deep agent's approximator. Its `prepare` must call `with_network_for`."""
    return approximator_field(
        f"{meaning} For images of {SMALLEST_IMAGE} × {SMALLEST_IMAGE} or more, conv by default.",
        dataclasses.replace(default, is_default=True),
    )


def has_image(space: Space) -> bool:
    """Whether some part is [height, width] or [height, width, channel], and large enough to be a picture."""
    shapes = (part.shape for part in leaf_spaces(space) if isinstance(part, Box))
    return any(len(shape) in (2, 3) and min(shape[:2]) >= SMALLEST_IMAGE for shape in shapes)


def with_network_for(space: Space, agent: DeepAgent) -> DeepAgent:
    """The agent with the network that its default stands for on these observations. Any other stays as it is."""
    settings: Any = agent
    network = getattr(agent, "approximator", None)
    if not (isinstance(network, MLP) and network.is_default):
        return agent
    if not has_image(space):
        return dataclasses.replace(settings, approximator=dataclasses.replace(network, is_default=False))
    default = settings.__dataclass_fields__["approximator"].default
    for name in "depth", "activation", "rescale":
        if getattr(network, name) != getattr(default, name, None):
            raise InputError(
                f"This {name} is for an MLP, and images get conv by default. Set approximator to mlp or conv as well."
            )
    return dataclasses.replace(settings, approximator=Conv(width=network.width, layer_norm=network.layer_norm))


def default_approximator(space: Space, continuous: Approximator | None = None) -> Approximator:
    """A table if the observations are wholly discrete, and otherwise `continuous`, if that is given."""
    if all(isinstance(part, Discrete) for part in leaf_spaces(space)):
        return Table()
    if continuous is not None:
        return continuous
    return Boxes() if isinstance(space, Box) and space.cuts is not None else Linear()


def default_for_action_values(space: Space) -> Approximator:
    """As `default_approximator`, but tiles for a few bounded entries, since a linear Q seldom holds a good policy."""
    if isinstance(space, Box) and space.cuts is None and space.size <= MOST_ENTRIES_TO_TILE:
        extent = space.usual or space
        if np.isfinite([extent.low, extent.high]).all():
            return Tiles()
    return default_approximator(space)
