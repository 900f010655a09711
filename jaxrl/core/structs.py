"""Frozen dataclasses that are pytrees."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxrl.core import changes, display
from jaxrl.core.errors import InputError
from jaxrl.core.fields import IMPLIED_BY_NAME, Number, check_scalar, declaration, is_static
from jaxrl.core.paths import configure, walk
from jaxrl.core.scheduled_fields import accept_in_environment, asks_for_schedule, is_environment

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def struct(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree that compares by content.

    The constructor checks declared fields, then calls `__check_init__()` if the class has one. It also takes the
    fields of components by name, as in `QLearning(epsilon=0.1)`. JAX rebuilds instances without the constructor, so
    no check ever meets a batch or a placeholder.

    Args:
        cls: a class whose annotated attributes are its fields.
    """
    struct_class: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    specs = dataclasses.fields(struct_class)
    traced_names = tuple(spec.name for spec in specs if not is_static(spec))
    static_names = tuple(spec.name for spec in specs if is_static(spec))
    may_change = is_environment(struct_class)
    set_fields = struct_class.__init__

    @functools.wraps(set_fields)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        nested = {name: kwargs.pop(name) for name in list(kwargs) if name not in struct_class.__dataclass_fields__}
        set_fields(self, *args, **kwargs)
        values = vars(self)
        for spec in specs:
            values[spec.name] = _accepted(spec, values[spec.name], may_change)
        if nested:
            values.update(vars(configure(self, nested)))
        if not hasattr(self, "__check_init__"):
            return
        if may_change and changes.changing_fields(self):
            values.update(_check_at_ends(self, static_names))
        else:
            self.__check_init__()

    struct_class.__init__ = initialise
    if is_environment(struct_class) and not hasattr(struct_class, "_repr_html_"):
        struct_class._repr_html_ = settings_html
    struct_class.__eq__ = lambda self, other: type(other) is type(self) and fingerprint(self) == fingerprint(other)
    struct_class.__hash__ = lambda self: hash(fingerprint(self))
    register_pytree(struct_class, traced_names, static_names)
    return struct_class


def register_pytree(cls: type, traced_names: tuple[str, ...], static_names: tuple[str, ...]) -> None:
    """With these attributes as its children and as its static data. JAX rebuilds it without its constructor."""

    def flatten(self: Any) -> tuple[list[Any], Hashable]:
        return [getattr(self, name) for name in traced_names], tuple(getattr(self, name) for name in static_names)

    def flatten_with_keys(self: Any) -> tuple[Iterable[Any], Hashable]:
        children, statics = flatten(self)
        return zip(map(jax.tree_util.GetAttrKey, traced_names), children, strict=True), statics

    def unflatten(statics: Any, children: Iterable[Any]) -> Any:
        self: Any = object.__new__(cls)
        vars(self).update(zip((*static_names, *traced_names), (*statics, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _accepted(spec: dataclasses.Field[Any], value: Any, may_change: bool) -> Any:
    if may_change and asks_for_schedule(value) and isinstance(declaration(spec).domain, Number):
        return accept_in_environment(spec, value, spec.default)
    if "declaration" in spec.metadata:
        value = spec.metadata["declaration"].accept(spec.name, value)
    if spec.name in IMPLIED_BY_NAME:
        check_scalar(spec, value)
    return value


def _check_at_ends(tree: Any, static_names: tuple[str, ...]) -> dict[str, Any]:
    """`__check_init__` needs numbers, so it gets each end of the schedules. Gives the static fields as it left them."""
    statics = []
    for moment in changes.at_ends(tree):
        moment.__check_init__()
        statics.append({name: getattr(moment, name) for name in static_names})
    if any(each != statics[0] for each in statics):
        names = ", ".join(dict.fromkeys(changes.changing_fields(tree)))
        raise InputError(f"The spaces of an environment cannot change during a run, and {names} would change them.")
    return statics[0] if statics else {}


def settings_html(tree: Any) -> str:
    """How a notebook shows an environment: its numbers, with their meanings."""
    columns: dict[str, list[Any]] = {"field": [], "value": [], "meaning": []}
    for path, spec, value in walk(tree):
        if np.isscalar(value):
            columns["field"].append(".".join(path))
            columns["value"].append(value)
            columns["meaning"].append(declaration(spec).meaning)
    return display.table(columns, [type(tree).__name__])


def fingerprint(tree: Any) -> Hashable:
    """A hashable value that is equal for concrete trees of equal structure and contents."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(_content, leaves))


def _content(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    return Constant(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree of the same structure that holds `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Constant:
    """An array that compares by content, so that it can be static and be shared by all runs."""

    def __init__(self, values: Any) -> None:
        array = np.asarray(values)
        self._content = array.tobytes(), array.dtype, array.shape
        self.array = np.frombuffer(self._content[0], array.dtype).reshape(array.shape)

    def __getitem__(self, index: Any) -> jax.Array:
        return jax.numpy.asarray(self.array)[index]

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._content == other._content

    def __repr__(self) -> str:
        return f"Constant(shape={self.array.shape})"


def as_arrays(tree: T) -> T:
    """Leaves as arrays of definite type: Python's numbers are weakly typed, and would change type in a loop."""
    return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)), tree)


def shapes_of(tree: T) -> T:
    """With each leaf's shape and type in its place."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jax.numpy.shape(leaf), jax.numpy.result_type(leaf)), tree)
