"""Reinforcement learning in JAX for massively parallel sweeps.

Names load on first use, so that `jaxrl --help` need not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl import plots as plots
    from jaxrl._public import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # `from jaxrl import envs` asks here first, and must not load the packages above that one.
    if name in ("agents", "api", "apprenticeship", "approximators", "envs", "planning", "plots", "rules"):
        return importlib.import_module(f"jaxrl.{name}")
    public = importlib.import_module("jaxrl._public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
