"""Environments and agents from their names."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl import agents, envs, games
from jaxrl.bridges import from_gymnasium
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.field_values import check_values
from jaxrl.envs.from_gymnax import Gymnax
from jaxrl.envs.from_playground import Playground
from jaxrl.formats import logs, maps, reading, transitions
from jaxrl.games import from_pgx
from jaxrl.interface.adapters import (
    AgentLike,
    EnvironmentLike,
    check_agent_members,
    check_environment_members,
    is_agent,
    is_game,
)
from jaxrl.registry import modules

# What a user may give: a name, an object, or a class or function that makes one.
AgentArgument = str | AgentLike | Callable[[], AgentLike]
EnvironmentArgument = str | os.PathLike[str] | Mapping[str, Any] | EnvironmentLike | Callable[[], EnvironmentLike]
ENVIRONMENT_PATTERNS = {
    "MAP.txt": "A grid map.",
    "TABLE.csv": "A table of transitions.",
    "LOG.csv": "The likeliest model of a log of (s, a, r, sp) rows.",
    "gymnasium:ID": "A Gymnasium environment that publishes its transitions.",
    "gymnax:ID": "A gymnax environment.",
    "pgx:ID": "A pgx game for one or two players, such as minatar-breakout, othello or go_5x5.",
    "playground:ID": "A MuJoCo Playground robot, such as CartpoleSwingup.",
    "shaped:ENV": "ENV with its rewards shaped by its own potential.",
    "module:Name": "Your own.",
}


class Located(str):
    """A name that was written in a file. Any path in it is from `folder`."""

    folder: Path

    @classmethod
    def within(cls, folder: Path, name: str) -> "Located":
        located = cls(name)
        located.folder = folder
        return located


def environment(given: Any) -> Any:
    """The object that an `EnvironmentArgument` stands for, checked."""
    if isinstance(given, str | os.PathLike):
        given = _environment_named(os.fspath(given), _folder_of(given))
    elif logs.is_columns(given):
        given = logs.read(given).model
    env = _checked(given, check_environment_members)
    return games.Contest(env) if is_game(env) and not isinstance(env, games.Contest) else env


def agent(given: Any) -> Any:
    """The object that an `AgentArgument` stands for, checked."""
    if isinstance(given, str):
        given = _named(given, _folder_of(given), "agent", agents.NAMES, ["module:Name"])
    return _checked(given, check_agent_members)


def _folder_of(name: Any) -> Path:
    return name.folder if isinstance(name, Located) else Path()


def agent_or_environment(name: str) -> Any:
    found = _environment_named(name, Path())
    return agent(found) if is_agent(found) else environment(found)


def _environment_named(name: str, folder: Path) -> Any:
    if "\n" in name:
        return maps.parse(name)
    prefix, colon, rest = name.partition(":")
    makers: dict[str, Callable[[str], Any]] = {
        "shaped": lambda inner: envs.Shaped(environment(Located.within(folder, inner))),
        "gymnasium": from_gymnasium.convert,
        "gymnax": Gymnax.named,
        "pgx": from_pgx.named,
        "playground": Playground.named,
    }
    if colon and prefix.lower() in makers:
        return makers[prefix.lower()](rest)
    path = folder / os.path.expanduser(name)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt" if logs.is_log(reading.read_text(path)):
            return logs.read(path).model
        case ".csv" | ".tsv":
            try:
                return transitions.read(path)
            except reading.NoHeader as error:
                raise InputError(f"{error} If it is a map, its name must end in .txt.") from None
        case ".txt":
            text = reading.read_text(path)
            return transitions.read(path) if transitions.is_table(text) else maps.parse(text, str(path))
    return _named(name, folder, "environment", envs.NAMES | games.NAMES, list(ENVIRONMENT_PATTERNS))


def _named(name: str, folder: Path, kind: str, known: Mapping[str, Callable[[], Any]], forms: list[str]) -> Any:
    if ":" in name:
        return _imported(folder, *name.rsplit(":", 1))
    if name.lower() not in known:
        raise unknown(kind, name, [*known, *forms])
    return known[name.lower()]


def _imported(folder: Path, source: str, name: str) -> Any:
    """From a `.py` file, or a module. In a study file, a module beside that file comes first."""
    beside = folder.joinpath(*source.split(".")[:-1], f"{source.rpartition('.')[2]}.py")
    if source.endswith(".py"):
        module = modules.by_path(folder / os.path.expanduser(source))
    elif folder != Path() and beside.is_file():
        module = modules.by_path(beside)
    else:
        module = modules.by_name(source)
    if not hasattr(module, name):
        raise unknown(f"name in {source}", name, (each for each in vars(module) if not each.startswith("_")))
    return getattr(module, name)


def _checked(given: Any, check_members: Callable[[object], None]) -> Any:
    if inspect.isabstract(given):
        raise InputError(f"{given.__name__} has no {', '.join(sorted(given.__abstractmethods__))}.")
    instance = given() if callable(given) else given
    check_members(instance)
    if not dataclasses.is_dataclass(instance) or jax.tree_util.all_leaves([instance]):
        raise InputError(f"{type(instance).__name__} must be a dataclass and a pytree. Decorate it with @jaxrl.struct.")
    check_values(instance)
    return instance
