"""Finding and setting fields by name in nested dataclasses."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jaxrl.core.errors import InputError, unknown
from jaxrl.core.fields import declaration
from jaxrl.core.schedule import Schedule
from jaxrl.core.scheduled_fields import accept_in_environment, is_environment

Path = tuple[str, ...]
T = TypeVar("T")


def walk(tree: Any, prefix: Path = ()) -> Iterator[tuple[Path, dataclasses.Field[Any], Any]]:
    """Every field at any depth, with its path and value. One left out of the `repr` is data, not a setting."""
    for spec in filter(lambda spec: spec.repr, dataclasses.fields(tree)):
        path = (*prefix, spec.name)
        value = getattr(tree, spec.name)
        yield path, spec, value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from walk(value, path)


def matches(paths: list[Path], name: str) -> list[Path]:
    """The paths that `name` may mean: itself, or those that end in its last part and hold the rest in order."""
    parts = tuple(name.split("."))
    if parts in paths:
        return [parts]

    def holds(path: Path) -> bool:
        remaining = iter(path)
        return path[-1] == parts[-1] and all(part in remaining for part in parts)

    return [path for path in paths if holds(path)]


def resolve(tree: Any, name: str) -> Path:
    """The one field that a bare name or dotted path means."""
    paths = [path for path, _, _ in walk(tree)]
    found = matches(paths, name)
    if len(found) > 1:
        raise InputError(f"{name!r} is ambiguous. Use one of: {', '.join(map('.'.join, found))}.")
    if not found:
        names = (".".join(path) if "." in name else path[-1] for path in paths)
        raise unknown("field", name, dict.fromkeys(names))
    return found[0]


def with_field(tree: T, path: Path, value: Any, in_environment: bool = False) -> T:
    """A copy of `tree` with one field changed. The value is checked, but not yet how it goes with the other fields.

    In an environment, the value may be a schedule.
    """
    node: Any = tree
    name = path[0]
    spec = node.__dataclass_fields__[name]
    in_environment = (in_environment or is_environment(node)) and not isinstance(node, Schedule)
    if len(path) > 1:
        accepted = with_field(getattr(node, name), path[1:], value, in_environment)
    elif in_environment:
        accepted = accept_in_environment(spec, value, getattr(node, name))
    else:
        accepted = declaration(spec).accept(name, value)
    changed = copy.copy(tree)
    object.__setattr__(changed, name, accepted)
    return changed


def checked(tree: T, changed: Collection[Path]) -> T:
    """`tree`, in which each object that holds a changed field has been through its constructor, inner ones first."""
    if not any(changed):
        return tree
    node: Any = tree
    names = dict.fromkeys(path[0] for path in changed if path)
    parts = {name: checked(getattr(node, name), below(name, changed)) for name in names}
    return dataclasses.replace(node, **parts)


def below(name: str, paths: Collection[Path]) -> tuple[Path, ...]:
    """The rest of each path that begins with `name`."""
    return tuple(path[1:] for path in paths if path[:1] == (name,))


def assign(tree: T, path: Path, value: Any) -> T:
    """A checked copy of `tree` with one field changed."""
    return checked(with_field(tree, path, value), [path])


def in_order_of_setting(tree: Any, values: Mapping[str, Sequence[Any]]) -> list[str]:
    """The names, with any that may choose a component before those of that component's fields."""
    paths = [path for path, _, _ in walk(tree)] if len(values) > 1 else []

    def rank(name: str) -> tuple[bool, float, int]:
        is_numbers = all(isinstance(value, numbers.Real) for value in values[name])
        depth = min(map(len, matches(paths, name)), default=math.inf)
        return (True, 0, 0) if is_numbers else (False, depth, name.count("."))

    return sorted(values, key=rank)


def configure(tree: T, settings: Mapping[str, Any]) -> T:
    """A copy of `tree` with fields set by name. They are checked together, so their order does not matter."""
    changed = []
    for name in in_order_of_setting(tree, {name: [value] for name, value in settings.items()}):
        changed.append(resolve(tree, name))
        tree = with_field(tree, changed[-1], settings[name])
    return checked(tree, changed)
