"""The built-in environments."""

from collections.abc import Callable

from jaxrl.core.protocols import Environment
from jaxrl.envs.cartpole import CartPole
from jaxrl.envs.grid import GridWorld, four_by_three

NAMES: dict[str, Callable[[], Environment]] = {"4x3": four_by_three, "cartpole": CartPole}

__all__ = ["NAMES", "CartPole", "GridWorld"]
