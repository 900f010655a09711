"""A study written as a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from jaxrl.core.errors import InputError, unknown
from jaxrl.interop.reading import read_text
from jaxrl.study import sampling
from jaxrl.study.space import SearchSpace

_OPTIONS = "agent", "env", "seeds", "steps", "episodes", "reports", "backend", "evaluation_episodes", "watch", "out"


def _table(given: Any, name: str, allowed: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{name} must be a table, written as [{name}].")
    table = {key.lower().replace("-", "_"): value for key, value in given.items()}
    if len(table) < len(given):
        raise InputError(f"{name} has a key twice, in different spellings.")
    for key in table.keys() - set(allowed or table):
        raise unknown(f"key in {name}", key, allowed or ())
    return table


def _fields(given: Any, name: str, prefix: str = "") -> dict[str, Any]:
    """TOML reads `env.slip` as a table within a table."""
    found: dict[str, Any] = {}
    for key, value in _table(given, name).items():
        if isinstance(value, dict) and {"low", "high"} & _table(value, key).keys():
            bounds = _table(value, key, ("low", "high", "log", "whole"))
            if name != "sample" or not {"low", "high"} <= bounds.keys():
                raise InputError(f"The range of {key} needs both low and high, and belongs under [sample].")
            value = sampling.Range(**bounds)
        found |= _fields(value, name, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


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
    space = SearchSpace.of(_fields(study.pop("fields", {}), "fields"))
    if "paired" in study:
        space *= sampling.paired(_fields(study.pop("paired"), "paired"))
    if "sample" in study:
        ranges = _fields(study.pop("sample"), "sample")
        options: dict[str, Any] = {name: ranges.pop(name) for name in ("count", "method", "seed") if name in ranges}
        space *= sampling.sample(ranges, options.pop("count", None), **options)

    def located(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(located, name))
        return str(Path(path).parent / name) if isinstance(name, str) and (Path(path).parent / name).is_file() else name

    out = {"out": Path(path).parent / str(study["out"])} if "out" in study else {}
    return study | {"axes": space, "env": located(study["env"])} | out
