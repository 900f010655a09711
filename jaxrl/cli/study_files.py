"""A study written as a TOML file."""

import functools
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl.core import paths
from jaxrl.core.errors import InputError, unknown
from jaxrl.formats.reading import read_text
from jaxrl.registry import names
from jaxrl.study import sampling
from jaxrl.study.space import SearchSpace

_NAMED = "agent", "env"
_OPTIONS = "agent", "env", "seeds", "steps", "episodes", "reports", "backend", "evaluation_episodes", "watch", "out"


def _plain(key: str) -> str:
    return key.lower().replace("-", "_")


def _table(
    given: Any, name: str, allowed: tuple[str, ...] | None = None, spelt: Callable[[str], str] = _plain
) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{name} must be a table, written as [{name}].")
    table = {spelt(key): value for key, value in given.items()}
    if len(table) < len(given):
        raise InputError(f"{name} has a key twice, in different spellings.")
    for key in table.keys() - set(allowed or table):
        raise unknown(f"key in {name}", key, allowed or ())
    return table


def _fields(given: Any, name: str, spelt: Callable[[str], str], prefix: str = "") -> dict[str, Any]:
    """TOML reads `env.slip` as a table within a table."""
    found: dict[str, Any] = {}
    for key, value in _table(given, name, spelt=spelt).items():
        if isinstance(value, dict) and key not in _NAMED and {"low", "high"} & set(map(_plain, value)):
            bounds = _table(value, key, ("low", "high", "log", "whole"))
            if name != "sample" or not {"low", "high"} <= bounds.keys():
                raise InputError(f"The range of {key} needs both low and high, and belongs under [sample].")
            value = sampling.Range(**bounds)
        found |= _fields(value, name, spelt, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def _field_names(study: dict[str, Any]) -> set[str]:
    """Those of its agents and environments."""
    listed = {part: study[part] if isinstance(study[part], list) else [study[part]] for part in _NAMED}
    things = [*map(names.agent, listed["agent"]), *map(names.environment, listed["env"])]
    return {path[-1] for thing in things for path, _, _ in paths.walk(thing)}


def read(path: str | Path) -> dict[str, Any]:
    """The arguments of `sweep`. Files that the study names are found from its own folder."""
    try:
        study = _table(tomllib.loads(read_text(path)), str(path), (*_OPTIONS, "fields", "paired", "sample"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a title needs # in front."
        ) from None
    for name in {"agent", "env"} - study.keys():
        raise InputError(f'{path} needs a line such as {name} = "{"q-learning" if name == "agent" else "4x3"}".')
    folder = Path(path).absolute().parent

    def located(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(located, name))
        return names.Located.within(folder, name) if isinstance(name, str) else name

    study |= {part: located(study[part]) for part in _NAMED}
    known = functools.cache(lambda: _field_names(study))

    def spelt(key: str) -> str:
        """A field of the user's may have capitals. Any other key may be written in any case."""
        return ".".join(part if part == _plain(part) or part in known() else _plain(part) for part in key.split("."))

    def section(name: str) -> dict[str, Any]:
        found = _fields(study.pop(name, {}), name, spelt)
        return found | {part: located(found[part]) for part in _NAMED if part in found}

    space = SearchSpace.of(section("fields"))
    if "paired" in study:
        space *= sampling.paired(section("paired"))
    if "sample" in study:
        ranges = section("sample")
        options: dict[str, Any] = {name: ranges.pop(name) for name in ("count", "method", "seed") if name in ranges}
        space *= sampling.sample(ranges, options.pop("count", None), **options)
    out = {"out": folder / os.path.expanduser(str(study["out"]))} if "out" in study else {}
    return study | {"axes": space} | out
