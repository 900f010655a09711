"""Reinforcement learning in JAX for massively parallel sweeps.

Names load on first use, so that `jaxrl --help` need not import JAX.
"""

import gc
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl import plots as plots
    from jaxrl._public import *  # noqa: F403

__version__ = "0.1.0"


def _load(name: str) -> ModuleType:
    """Import with the garbage collector at rest. It would search JAX's new objects many times, and free none."""
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        # This pair moves the new objects to the oldest generation without a search.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def __getattr__(name: str) -> Any:
    # `from jaxrl import envs` asks here first, and must not load the packages above that one.
    if name in ("agents", "api", "apprenticeship", "approximators", "envs", "games", "planning", "plots", "rules"):
        return _load(f"jaxrl.{name}")
    public = _load("jaxrl._public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
