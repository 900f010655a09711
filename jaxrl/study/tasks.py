"""Which configurations face the same task, so that their scores can be compared.

A task is an environment with its fields, apart from those that only guide learning: discount, shaping and self-play.
It is the environment that scores the policy, which need not be the one that trains it.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys, paths
from jaxrl.core.batches import distinct
from jaxrl.core.paths import Path
from jaxrl.core.scheduled_fields import kind_named
from jaxrl.core.structs import Constant
from jaxrl.engine import identity
from jaxrl.envs.shaping import Shaped, without_shaping
from jaxrl.games import Contest
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.study.configuration import EVALUATION_ENV, Configuration, sets_evaluation
from jaxrl.study.encoding import Absent, name_of
from jaxrl.study.space import SearchSpace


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
        _, column_codes = np.unique(column, return_inverse=True)
        _, firsts, joint_codes = np.unique(numbers * count + column_codes, return_index=True, return_inverse=True)
        order_of_appearance = np.argsort(np.argsort(firsts))
        numbers = order_of_appearance[joint_codes]
    return numbers


def codes(values: list[Hashable]) -> np.ndarray:
    """Equal values get equal numbers, from 0 in order of appearance."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values])


def fields_of(node: Any) -> Mapping[str, Any]:
    """Empty for anything but a dataclass, or what stands for one in a loaded study."""
    if isinstance(node, Absent):
        return node.fields
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {spec.name: getattr(node, spec.name) for spec in dataclasses.fields(node)}
    return {}


def shown_fields(node: Any) -> Mapping[str, Any]:
    """Without those left out of the `repr`, which are data and not settings."""
    values = fields_of(node)
    hidden = {spec.name for spec in dataclasses.fields(node) if not spec.repr} if values else set()
    return {name: value for name, value in values.items() if name not in hidden}


def _only_guides(node: Any, name: str) -> bool:
    return name == "discount" or (name == "self_play" and isinstance(node, Contest))


def _settings(node: Any, prefix: Path, guides: bool = False) -> Iterator[tuple[Path, bool]]:
    """The path of each field that can be swept, and whether it only guides learning."""
    for name, value in shown_fields(node).items():
        only_guides = guides or _only_guides(node, name) or (isinstance(node, Shaped) and name != "env")
        yield (*prefix, name), only_guides
        yield from _settings(value, (*prefix, name), only_guides)


def content(value: Any) -> Hashable:
    """Equal for values that set the same task."""
    value = without_shaping(value)
    if isinstance(value, np.ndarray | jax.Array):
        return Constant(keys.as_numbers(value))
    if fields := fields_of(value):
        name = value.name if isinstance(value, Absent) else name_of(type(value))
        return name, *(content(each) for field, each in fields.items() if not _only_guides(value, field))
    if isinstance(value, dict):
        return frozenset((key, content(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(content, value))
    try:
        hash(value)
    except TypeError:
        return tuple(map(content, value)) if isinstance(value, tuple) else id(value)
    return value


def find(base: Configuration, space: SearchSpace, with_code: bool = False) -> Tasks:
    """`with_code` tells apart environments whose classes have one name, by tracing them."""
    count = int(np.prod(space.shape))
    indices = np.indices(space.shape).reshape(len(space.axes), count)
    values = {name: column for axis in space.axes for name, column in axis.columns.items()}
    # For each field, the index of its value in each configuration.
    index_of = {name: along for axis, along in zip(space.axes, indices, strict=True) for name in axis.columns}

    # A score comes from the evaluation environment. If that is given whole, no field of the other sets the task.
    env_axis = EVALUATION_ENV if EVALUATION_ENV in values else "env"
    names = values.keys() - {"agent", "env", EVALUATION_ENV}
    if env_axis == EVALUATION_ENV:
        names = set(filter(sets_evaluation, names))
    envs = values.get(env_axis, [base.env])
    env_index = index_of.get(env_axis, np.zeros(count, int))

    columns = {}
    if env_axis in values:
        different, which = distinct(envs)
        columns[env_axis] = codes([(content(env), with_code and _code_hash(env)) for env in different])[which][
            env_index
        ]
    setting_task = [_names_that_set_the_task(env, {name: values[name] for name in names}) for env in envs]
    for name in sorted(set().union(*setting_task)):
        sets_task = np.array([name in of_env for of_env in setting_task])[env_index]
        columns[name] = np.where(sets_task, codes(list(map(content, values[name])))[index_of[name]], -1)
    return Tasks(numbered(list(columns.values()), count), tuple(name for name in space.names if name in columns))


def _code_hash(env: EnvironmentLike) -> str | None:
    return identity.of_environment(as_environment(env).unshaped)


def _with_schedule_for_name(value: Any) -> Any:
    """A schedule brings fields of its own. Its kind says which, so the numbers in the text do not matter."""
    kind = kind_named(value)
    return value if kind is None else kind()


def _names_that_set_the_task(env: EnvironmentLike, values: Mapping[str, list[Any]]) -> set[str]:
    """Of the swept fields with these values."""
    only_guides = dict(_settings(env, ("env",)))
    values = {name: list(map(_with_schedule_for_name, column)) for name, column in values.items()}
    name_by_path: dict[Path, str] = {}

    def order(name: str) -> tuple[bool, bool, str]:
        """A component comes before its own fields, and an evaluation's setting replaces that of the training."""
        return sets_evaluation(name), not fields_of(values[name][0]), name

    for name in sorted(values, key=order):
        env_name = "env" + name.removeprefix(EVALUATION_ENV) if sets_evaluation(name) else name
        if matches := paths.matches(list(only_guides), env_name):
            path = matches[0]
            name_by_path[path] = name
            for value in values[name]:
                only_guides.update(_settings(value, path, only_guides[path]))
    return {name for path, name in name_by_path.items() if not only_guides[path]}
