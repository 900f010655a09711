"""Search spaces, and the configurations that they hold."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import paths
from jaxrl.core.errors import InputError
from jaxrl.core.paths import Path
from jaxrl.core.structs import struct

MOST_CONFIGURATIONS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Axis:
    """One dimension of a study. Each position sets every field in `columns`."""

    name: str
    columns: Mapping[str, list[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """Every combination of one position on each axis, with the last axis changing fastest."""

    axes: tuple[Axis, ...] = ()

    def __post_init__(self) -> None:
        for name in self.names:
            if self.names.count(name) > 1:
                raise InputError(f"{name} is given twice.")
        if len({axis.name for axis in self.axes}) < len(self.axes):
            raise InputError("A study can have one sample. Put all the sampled fields in it.")
        if math.prod(self.shape) > MOST_CONFIGURATIONS:
            raise InputError(f"A study may have {MOST_CONFIGURATIONS:,} configurations, not {math.prod(self.shape):,}.")

    @classmethod
    def of(cls, axes: "SearchSpace | Mapping[str, Any] | None") -> "SearchSpace":
        if isinstance(axes, SearchSpace):
            return axes
        if not isinstance(axes, Mapping | None):
            raise InputError(f"Give the fields to sweep as a mapping from name to values, not {axes!r}.")
        return cls(tuple(Axis(name, {name: listed(name, values)}) for name, values in (axes or {}).items()))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def names(self) -> list[str]:
        return [name for axis in self.axes for name in axis.columns]

    def columns(self) -> dict[str, list[Any]]:
        """Each field's value in each configuration."""
        positions = np.indices(self.shape).reshape(len(self.axes), math.prod(self.shape)).tolist()
        return {
            name: [values[position] for position in along]
            for axis, along in zip(self.axes, positions, strict=True)
            for name, values in axis.columns.items()
        }

    def __mul__(self, other: "SearchSpace | Mapping[str, Any]") -> "SearchSpace":
        return SearchSpace(self.axes + SearchSpace.of(other).axes)

    def _changed(self, change: Callable[[int, str, list[Any]], list[Any]]) -> "SearchSpace":
        numbered = enumerate(self.axes)
        return SearchSpace(
            tuple(
                Axis(axis.name, {name: change(at, name, each) for name, each in axis.columns.items()})
                for at, axis in numbered
            )
        )

    def only(self, position: int) -> "SearchSpace":
        """The space of one configuration."""
        places = np.unravel_index(position, self.shape) if self.axes else ()
        return self._changed(lambda axis, _, values: [values[places[axis]]])

    def converted(self, converters: Mapping[str, Callable[[Any], Any]]) -> "SearchSpace":
        return self._changed(
            lambda _, name, values: list(map(converters[name], values)) if name in converters else values
        )

    def labelled(self) -> "SearchSpace":
        """The same space, with each value as a number or a text."""
        return self._changed(lambda _, __, values: _labels(values))


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        values = np.asarray(values).tolist()
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]
    if not items:
        raise InputError(f"{name} has no values to sweep.")
    return [value.item() if isinstance(value, np.generic) else value for value in items]


def label_of(value: Any) -> Any:
    """A number or a text."""
    return value if isinstance(value, numbers.Real) else str(value) if isinstance(value, str) else describe(value)


def _labels(values: list[Any]) -> list[Any]:
    labels = list(map(label_of, values))
    pairs = zip(labels, values, strict=True)
    objects = list({id(value): label for label, value in pairs if not isinstance(value, numbers.Real | str)}.values())
    if len(set(objects)) == len(objects):
        return labels
    return [f"{label} #{position + 1}" for position, label in enumerate(labels)]


def describe(value: Any) -> str:
    """A short text for a value. A component shows the fields that differ from its defaults."""
    if not dataclasses.is_dataclass(value) or "__str__" in vars(type(value)):
        return getattr(value, "__name__", None) or " ".join(str(value).split())
    changed = [
        f"{spec.name}={text}"
        for spec in dataclasses.fields(value)
        if spec.repr and (text := describe(getattr(value, spec.name))) != describe(spec.default)
    ]
    return f"{type(value).__name__}({', '.join(changed)})"


@struct
class Configuration:
    """The root of field names: `env.length` and `agent.learning_rate` start here."""

    agent: Any
    env: Any

    def agent_has(self, name: str) -> bool:
        return bool(paths.matches([path for path, _, _ in paths.walk(self.agent, ("agent",))], name))


def configurations(base: Configuration, space: SearchSpace) -> list[Configuration]:
    """`base` with each configuration's fields set and checked."""
    columns = space.columns()
    # Numbers come last, since they may belong to a component that another field chooses.
    order = sorted(
        columns,
        key=lambda name: (
            all(isinstance(value, numbers.Real) for value in columns[name]),
            name not in ("agent", "env"),
        ),
    )
    resolved: dict[tuple[Any, str], Path] = {}

    def path_of(config: Configuration, name: str) -> Path:
        key = jax.tree.structure(config), name
        if key not in resolved:
            resolved[key] = paths.resolve(config, name)
        return resolved[key]

    # Configurations that differ only in their agents share one environment object, and so one exact solution.
    assigned: dict[tuple[int, Path, int], tuple[Any, Any]] = {}

    def assign(config: Configuration, path: Path, value: Any) -> Configuration:
        part = getattr(config, path[0])
        key = id(part), path, id(value)
        if key not in assigned:
            assigned[key] = part, paths.assign(part, path[1:], value) if path[1:] else value
        return Configuration(**vars(config) | {path[0]: assigned[key][1]})

    result = []
    for position in range(math.prod(space.shape)):
        config, set_by = base, dict[Path, str]()
        for name in order:
            try:
                path = path_of(config, name)
            except InputError as error:
                parts = [each for each in set_by.values() if not isinstance(columns[each][position], numbers.Real)]
                context = ", ".join(f"{part}={describe(columns[part][position])}" for part in parts)
                raise InputError(f"With {context}: {error}" if parts else str(error)) from None
            for earlier, other in set_by.items():
                if earlier[: len(path)] == path:
                    raise InputError(f"{name} would undo {other}: both set {'.'.join(earlier)}.")
            config, set_by[path] = assign(config, path, columns[name][position]), name
        result.append(config)
    return result
