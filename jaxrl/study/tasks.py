"""Which configurations face the same task, so that their scores can be compared.

A task is an environment with its fields, apart from those that only guide learning: the discount, and shaping.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys, paths
from jaxrl.core.batches import distinct
from jaxrl.core.paths import Path
from jaxrl.core.structs import Constant
from jaxrl.envs.shaping import Shaped, unshaped
from jaxrl.study.encoding import Absent, name_of
from jaxrl.study.space import Configuration, SearchSpace


@dataclasses.dataclass(frozen=True)
class Tasks:
    """`numbers` gives each configuration's task, from 0 in order of appearance. `axes` are the fields that set it."""

    numbers: np.ndarray
    axes: tuple[str, ...]

    @property
    def count(self) -> int:
        return int(self.numbers.max()) + 1

    def rows(self) -> list[np.ndarray]:
        """Each task's configurations."""
        return np.split(np.argsort(self.numbers, kind="stable"), np.cumsum(np.bincount(self.numbers))[:-1])


def numbered(columns: list[np.ndarray], count: int) -> np.ndarray:
    """Equal rows get equal numbers, from 0 in order of appearance."""
    numbers = np.zeros(count, np.int64)
    for column in columns:
        codes = np.unique(column, return_inverse=True)[1]
        _, firsts, found = np.unique(numbers * count + codes, return_index=True, return_inverse=True)
        numbers = np.argsort(np.argsort(firsts))[found]
    return numbers


def codes(values: list[Hashable]) -> np.ndarray:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values])


def _fields(node: Any) -> Mapping[str, Any]:
    if isinstance(node, Absent):
        return node.fields
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {spec.name: getattr(node, spec.name) for spec in dataclasses.fields(node)}
    return {}


def _settings(node: Any, prefix: Path, guides: bool = False) -> Iterator[tuple[Path, bool]]:
    """The path of each field that can be swept, and whether it only guides learning."""
    hidden = {spec.name for spec in dataclasses.fields(node) if not spec.repr} if _fields(node) else set()
    for name, value in _fields(node).items():
        if name not in hidden:
            only_guides = guides or name == "discount" or (isinstance(node, Shaped) and name != "env")
            yield (*prefix, name), only_guides
            yield from _settings(value, (*prefix, name), only_guides)


def _content(value: Any) -> Hashable:
    """Equal for values that set the same task."""
    value = unshaped(value)
    if isinstance(value, np.ndarray | jax.Array):
        return Constant(keys.as_numbers(value))
    if fields := _fields(value):
        name = value.name if isinstance(value, Absent) else name_of(type(value))
        return name, *(_content(each) for field, each in fields.items() if field != "discount")
    if isinstance(value, dict):
        return frozenset((key, _content(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_content, value))
    try:
        hash(value)
    except TypeError:
        return tuple(map(_content, value)) if isinstance(value, tuple) else id(value)
    return value


def find(base: Configuration, space: SearchSpace, code_of: Callable[[Any], Hashable] = lambda env: None) -> Tasks:
    """`code_of` tells apart environments whose classes have one name."""
    count = int(np.prod(space.shape))
    places = np.indices(space.shape).reshape(len(space.axes), count)
    values = {name: each for axis in space.axes for name, each in axis.columns.items()}
    place_of = {name: along for axis, along in zip(space.axes, places, strict=True) for name in axis.columns}
    envs, env_of = values.get("env", [base.env]), place_of.get("env", np.zeros(count, int))
    columns = {}
    if "env" in values:
        different, which = distinct(envs)
        columns["env"] = codes([(_content(env), code_of(unshaped(env))) for env in different])[which][env_of]
    settings = [dict(_settings(env, ("env",))) for env in envs]
    # Components come first, since a later field may be one of theirs.
    for name in sorted(values.keys() - {"env", "agent"}, key=lambda name: (not _fields(values[name][0]), name)):
        found = [paths.matches(list(each), name) for each in settings]
        for each, matches in zip(settings, found, strict=True):
            for value in values[name] if matches and _fields(values[name][0]) else []:
                each.update(_settings(value, matches[0], each[matches[0]]))
        sets_task = np.array([bool(at) and not each[at[0]] for each, at in zip(settings, found, strict=True)])
        if sets_task.any():
            columns[name] = np.where(sets_task[env_of], codes(list(map(_content, values[name])))[place_of[name]], -1)
    return Tasks(numbered(list(columns.values()), count), tuple(name for name in space.names if name in columns))
