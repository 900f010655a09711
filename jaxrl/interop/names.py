"""Environments and agents from their names."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl import agents, envs
from jaxrl.core.errors import InputError, unknown
from jaxrl.interop import from_gymnasium, from_gymnax, maps, reading, transitions

_ENVIRONMENT = ("reset", "step", "observe", "observation_space", "action_space", "discount", "time_limit")
_AGENT = ("init", "act", "update", "policy")
ENVIRONMENT_FORMS = {
    "MAP.txt": "A grid map.",
    "TABLE.csv": "A table of transitions.",
    "gymnasium:ID": "A Gymnasium environment that publishes its transitions.",
    "gymnax:ID": "A gymnax environment.",
    "shaped:ENV": "ENV with its rewards shaped by its own potential.",
    "module:Name": "Your own.",
}


def environment(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        given = _environment_named(os.fspath(given))
    return _checked(given, "environment", _ENVIRONMENT)


def agent(given: Any) -> Any:
    if isinstance(given, str):
        given = _named(given, "agent", agents.NAMES, ["module:Name"])
    return _checked(
        given, "agent", tuple(name for name in _AGENT if name != "act" or not getattr(given, "offline", False))
    )


def agent_or_environment(name: str) -> Any:
    found = _environment_named(name)
    return agent(found) if hasattr(found, "update") else environment(found)


def _environment_named(name: str) -> Any:
    if "\n" in name:
        return maps.parse(name)
    prefix, colon, rest = name.partition(":")
    makers: dict[str, Callable[[str], Any]] = {
        "shaped": lambda inner: envs.Shaped(environment(inner)),
        "gymnasium": from_gymnasium.convert,
        "gymnax": from_gymnax.Gymnax.named,
    }
    if colon and prefix.lower() in makers:
        return makers[prefix.lower()](rest)
    match Path(name).suffix.lower():
        case ".csv" | ".tsv":
            return transitions.read(name)
        case ".txt":
            return maps.parse(reading.read_text(name), name)
    return _named(name, "environment", envs.NAMES, list(ENVIRONMENT_FORMS))


def _named(name: str, kind: str, known: Mapping[str, Callable[[], Any]], forms: list[str]) -> Any:
    if ":" in name:
        return _imported(*name.rsplit(":", 1))
    if name.lower() not in known:
        raise unknown(kind, name, [*known, *forms])
    return known[name.lower()]


def _imported(module_name: str, name: str) -> Any:
    """From an installed module, one in the current folder, or a `.py` file."""
    folder = Path(module_name).parent if module_name.endswith(".py") else Path()
    module_name = Path(module_name).stem if module_name.endswith(".py") else module_name
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))
    try:
        module = importlib.import_module(module_name or "?")
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {module_name!r}: {error}.") from None
    if not hasattr(module, name):
        raise unknown(f"name in {module_name}", name, (each for each in vars(module) if not each.startswith("_")))
    return getattr(module, name)


def _checked(given: Any, kind: str, needs: tuple[str, ...]) -> Any:
    made = given() if callable(given) else given
    if missing := [name for name in needs if not hasattr(made, name)]:
        raise InputError(f"{type(made).__name__} is not an {kind}: it has no {', '.join(missing)}.")
    if not dataclasses.is_dataclass(made) or jax.tree_util.all_leaves([made]):
        raise InputError(f"{type(made).__name__} must be a dataclass and a pytree. Decorate it with @jaxrl.struct.")
    return made
