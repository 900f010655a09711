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

# The keys whose values are names, or paths, to look up.
_NAMED_PARTS = "agent", "env", "evaluation_env"
_FOLDERS = "out", "start_from", "tensorboard"
_OPTIONS = (
    *_NAMED_PARTS, *_FOLDERS, "seeds", "steps", "episodes", "reports", "backend", "evaluation_episodes", "watch",
    "keep_buffers", "objective",
)  # fmt: skip
_SECTIONS = "fields", "paired", "sample"


def _normalise_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _checked_table(
    value: object, name: str, allowed: tuple[str, ...] | None = None, normalise: Callable[[str], str] = _normalise_key
) -> dict[str, Any]:
    """A TOML table with its keys normalised. They must be among `allowed`, if that is given."""
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a table, written as [{name}].")
    table = {normalise(key): item for key, item in value.items()}
    if len(table) < len(value):
        raise InputError(f"{name} has a key twice, in different spellings.")
    for key in table:
        if allowed and key not in allowed:
            raise unknown(f"key in {name}", key, allowed)
    return table


def _flatten_fields(table: object, section: str, normalise: Callable[[str], str], prefix: str = "") -> dict[str, Any]:
    """A section's values under dotted names, since TOML reads `env.slip` as a table within a table."""
    fields: dict[str, Any] = {}
    for key, value in _checked_table(table, section, normalise=normalise).items():
        if not isinstance(value, dict):
            fields[prefix + key] = value
        elif key not in _NAMED_PARTS and {"low", "high"} & set(map(_normalise_key, value)):
            fields[prefix + key] = _parse_range(value, key, section)
        else:
            fields |= _flatten_fields(value, section, normalise, f"{prefix}{key}.")
    return fields


def _parse_range(table: dict[str, Any], field: str, section: str) -> sampling.Range:
    arguments = _checked_table(table, field, ("low", "high", "log", "whole"))
    if section != "sample" or not {"low", "high"} <= arguments.keys():
        raise InputError(f"The range of {field} needs both low and high, and belongs under [sample].")
    return sampling.Range(**arguments)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _field_names(study: dict[str, Any]) -> set[str]:
    """The names of all the fields of the study's agents and environments, at any depth."""
    agents = [names.agent(name) for name in _as_list(study["agent"])]
    env_names = [*_as_list(study["env"]), *_as_list(study.get("evaluation_env", []))]
    envs = [names.environment(name) for name in env_names]
    return {path[-1] for root in [*agents, *envs] for path, _, _ in paths.walk(root)}


def _relative_to(folder: Path, name: Any) -> Any:
    """A name, or a list of them, marked so that any file that it refers to is looked for from `folder`."""
    if isinstance(name, list):
        return [_relative_to(folder, item) for item in name]
    return names.Located.within(folder, name) if isinstance(name, str) else name


def _resolve_names(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    return table | {key: _relative_to(folder, table[key]) for key in _NAMED_PARTS if key in table}


def _search_space(study: dict[str, Any], folder: Path) -> SearchSpace:
    """The product of the sections [fields], [paired] and [sample]."""
    # This builds the agents and the environments, so it waits until a key needs it.
    field_names = functools.cache(lambda: _field_names(study))

    def normalise_part(part: str) -> str:
        """A field of the user's may have capitals. Any other key may be written in any case."""
        if part == _normalise_key(part) or part in field_names():
            return part
        return _normalise_key(part)

    def normalise(key: str) -> str:
        return ".".join(map(normalise_part, key.split(".")))

    def section(name: str) -> dict[str, Any]:
        return _resolve_names(_flatten_fields(study.get(name, {}), name, normalise), folder)

    space = SearchSpace.of(section("fields"))
    if "paired" in study:
        space *= sampling.paired(section("paired"))
    if "sample" in study:
        ranges = section("sample")
        count = ranges.pop("count", None)
        options = {name: ranges.pop(name) for name in ("method", "seed") if name in ranges}
        space *= sampling.sample(ranges, count, **options)
    return space


def read(path: str | Path) -> dict[str, Any]:
    """The arguments of `sweep`. Files that the study names are found from its own folder."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a title needs # in front."
        ) from None
    study = _checked_table(document, str(path), (*_OPTIONS, *_SECTIONS))
    for key, example in ("agent", "q-learning"), ("env", "4x3"):
        if key not in study:
            raise InputError(f'{path} needs a line such as {key} = "{example}".')
    folder = Path(path).absolute().parent
    study = _resolve_names(study, folder)
    arguments = {key: value for key, value in study.items() if key not in _SECTIONS}
    arguments["axes"] = _search_space(study, folder)
    for key in study.keys() & _FOLDERS:
        arguments[key] = folder / os.path.expanduser(str(study[key]))
    return arguments
