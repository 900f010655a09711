"""Search spaces: the values that a study gives to fields, and their labels."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError

# The axis over the members in population-based training.
MEMBER_AXIS = "member"
MAX_CONFIGURATIONS = 1_000_000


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
        if math.prod(self.shape) > MAX_CONFIGURATIONS:
            raise InputError(f"A study may have {MAX_CONFIGURATIONS:,} configurations, not {math.prod(self.shape):,}.")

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

    def _map_columns(self, change: Callable[[int, str, list[Any]], list[Any]]) -> "SearchSpace":
        """`change` takes the number of a column's axis, the column's name and its values."""
        axes = []
        for number, axis in enumerate(self.axes):
            columns = {name: change(number, name, values) for name, values in axis.columns.items()}
            axes.append(Axis(axis.name, columns))
        return SearchSpace(tuple(axes))

    def only(self, position: int) -> "SearchSpace":
        """The space of one configuration."""
        places = np.unravel_index(position, self.shape) if self.axes else ()
        return self._map_columns(lambda axis, _, values: [values[places[axis]]])

    def converted(self, converters: Mapping[str, Callable[[Any], Any]]) -> "SearchSpace":
        """With each value of the named fields passed through that field's function."""
        return self._map_columns(
            lambda _, name, values: list(map(converters[name], values)) if name in converters else values
        )

    def labelled(self) -> "SearchSpace":
        """The same space, with each value as a number or a text."""
        return self._map_columns(lambda _, __, values: _labels(values))


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        values = np.asarray(values).tolist()
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]
    if not items:
        raise InputError(f"{name} has no values to sweep.")
    return [value.item() if isinstance(value, np.generic) else value for value in items]


def label_of(value: Any) -> Any:
    """A number or a text."""
    if isinstance(value, numbers.Real):
        return value
    return str(value) if isinstance(value, str) else describe(value)


def _labels(values: list[Any]) -> list[Any]:
    """They are numbered if two different objects would otherwise get the same label."""
    labels = list(map(label_of, values))
    by_object = {
        id(value): label
        for label, value in zip(labels, values, strict=True)
        if not isinstance(value, numbers.Real | str)
    }
    if len(set(by_object.values())) == len(by_object):
        return labels
    return [f"{label} #{position + 1}" for position, label in enumerate(labels)]


def describe(value: Any) -> str:
    """A short text for a value. A component shows the fields that differ from its defaults."""
    if isinstance(value, functools.partial):
        arguments = [*map(describe, value.args), *(f"{key}={describe(each)}" for key, each in value.keywords.items())]
        return f"{describe(value.func)}({', '.join(arguments)})"
    if isinstance(value, type) or not dataclasses.is_dataclass(value) or "__str__" in vars(type(value)):
        return getattr(value, "__name__", None) or " ".join(str(value).split())
    changed = [
        f"{spec.name}={text}"
        for spec in dataclasses.fields(value)
        if spec.repr and (text := describe(getattr(value, spec.name))) != describe(spec.default)
    ]
    return f"{type(value).__name__}({', '.join(changed)})"
