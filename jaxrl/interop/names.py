"""Environments and agents from their names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxrl import agents, envs
from jaxrl.core.errors import InputError, unknown

_ENVIRONMENT = ("reset", "step", "observe", "observation_space", "action_space", "discount", "time_limit")
_AGENT = ("init", "act", "update", "policy")


def environment(given: Any) -> Any:
    if isinstance(given, str) and given.lower().startswith("shaped:"):
        return envs.Shaped(environment(given.partition(":")[2]))
    return _resolved(given, "environment", envs.NAMES, _ENVIRONMENT)


def agent(given: Any) -> Any:
    needs = tuple(name for name in _AGENT if name != "act" or not getattr(given, "offline", False))
    return _resolved(given, "agent", agents.NAMES, needs)


def _resolved(given: Any, kind: str, names: Mapping[str, Callable[[], Any]], needs: tuple[str, ...]) -> Any:
    if isinstance(given, str):
        if given.lower() not in names:
            raise unknown(kind, given, names)
        given = names[given.lower()]
    made = given() if callable(given) else given
    if missing := [name for name in needs if not hasattr(made, name)]:
        raise InputError(f"{type(made).__name__} is not an {kind}: it has no {', '.join(missing)}.")
    if not dataclasses.is_dataclass(made) or jax.tree_util.all_leaves([made]):
        raise InputError(f"{type(made).__name__} must be a dataclass and a pytree. Decorate it with @jaxrl.struct.")
    return made
