"""Agents and environments as JSON and arrays, and back without running any code.

Reading never imports a module and never calls a constructor. Our own classes are those of `schema`. A class of the
user's is found only if the program has already imported it, and a function only if the caller hands it over. Anything
else becomes an `Absent`.
"""

import collections
import dataclasses
import enum
import functools
import hashlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.core.structs import Constant
from jaxrl.core.user_code import FILE_MODULE, is_ours
from jaxrl.engine.results import Arrays
from jaxrl.study import schema


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for a class, a function or another object of the user's that is not at hand."""

    name: str
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    is_function: bool = False
    content_hash: str | None = None

    def __call__(self, *arguments: Any) -> Any:
        raise self.error()

    def error(self) -> InputError:
        return InputError(
            f"This needs {self.name}, which is not stored. Pass it to load, as in load(folder, using=[...])."
        )


def name_of(thing: Any) -> str:
    """Of a class or a function of the user's. Any other object goes by its class."""
    if isinstance(thing, functools.partial):
        return "functools.partial"
    thing = thing if hasattr(thing, "__qualname__") else type(thing)
    if is_ours(thing):
        return thing.__qualname__
    module = getattr(thing, "__module__", None) or ""
    return f"{module.removeprefix(FILE_MODULE)}.{thing.__qualname__}"


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def attributes_of(kind: type) -> Mapping[str, str] | None:
    """The attribute for each stored field, or None if the class has no fields."""
    if kind in schema.BY_CLASS:
        return schema.BY_CLASS[kind].attributes
    if dataclasses.is_dataclass(kind):
        return {spec.name: spec.name for spec in dataclasses.fields(kind)}
    return {name: name for name in kind._fields} if _is_named_tuple(kind) else None  # type: ignore[attr-defined]


class Encoder:
    """Gives JSON for values, and keeps their arrays in `arrays`, each under a hash of its content."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._functions: dict[str, list[Any]] = collections.defaultdict(list)
        self._classes: dict[type, None] = {}

    @property
    def using(self) -> list[Any]:
        """The user's classes, functions and other objects met so far, as a `Decoder` takes them."""
        return [*self._classes, *(thing for same_name in self._functions.values() for thing in same_name)]

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum):
            self._classes[type(value)] = None
            return {"enum": name_of(type(value)), "member": value.name}
        if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, float):
            return {"float": str(value)}
        if isinstance(value, Constant):
            return {"constant": self(value.array)}
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            return self._array(value)
        if (attributes := attributes_of(type(value))) is not None:
            record = schema.BY_CLASS.get(type(value))
            if record is None:
                self._classes[type(value)] = None
            fields = {stored: getattr(value, attribute) for stored, attribute in attributes.items()}
            omitted = [name for name in record.optional if _is_default(value, attributes[name])] if record else []
            fields = {name: self(field_value) for name, field_value in fields.items() if name not in omitted}
            return {"type": record.name if record else name_of(type(value)), "fields": fields}
        if isinstance(value, list | tuple):
            return {"tuple": list(map(self, value))} if isinstance(value, tuple) else list(map(self, value))
        if isinstance(value, dict):
            return {"pairs": [[self(key), self(each)] for key, each in value.items()]}
        return self._by_name(value)

    def _array(self, value: Any) -> dict[str, Any]:
        if keys.is_key(value):
            return {"key": self(jax.random.key_data(value)), "generator": str(jax.random.key_impl(value))}
        array = np.asarray(value)
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:24]
        self.arrays[name] = array
        # NumPy's files keep only the bytes of a type such as bfloat16.
        return {"array": name} if array.dtype.isbuiltin < 2 else {"array": name, "dtype": array.dtype.name}

    def _by_name(self, value: Any) -> dict[str, Any]:
        """Things that share a name, as lambdas do, are numbered in the order in which they are met."""
        same_name = self._functions[name_of(value)]
        if not any(other is value for other in same_name):
            same_name.append(value)
        number = next(place for place, other in enumerate(same_name) if other is value)
        node: dict[str, Any] = {"function": name_of(value)}
        if not callable(value):
            node = {"object": name_of(value), "hash": hash_of(value)}
        if number:
            node["number"] = number
        return node


class Decoder:
    """`using` holds the user's functions, and any classes that are to be used as they now are."""

    def __init__(self, arrays: Arrays, using: Iterable[Any] = ()) -> None:
        self.arrays = arrays
        self.given: dict[str, list[Any]] = collections.defaultdict(list)
        for thing in using:
            self.given[name_of(thing)].append(thing)

    def __call__(self, node: Any) -> Any:
        match node:
            case list():
                return list(map(self, node))
            case {"type": name, "fields": stored}:
                return self._instance(name, {field: self(each) for field, each in stored.items()})
            case {"function": name} | {"object": name}:
                same_name = self.given[name]
                number = node.get("number", 0)
                absent = Absent(name, is_function="function" in node, content_hash=node.get("hash"))
                return same_name[number] if number < len(same_name) else absent
            case {"enum": name, "member": member}:
                kind = self._imported(name)
                return kind.__members__.get(member, Absent(name)) if isinstance(kind, enum.EnumType) else Absent(name)
            case {"tuple": items}:
                return tuple(map(self, items))
            case {"pairs": pairs}:
                return dict(map(self, pairs))
            case {"array": name, "dtype": dtype}:
                return self.arrays[name].view(dtype)
            case {"array": name}:
                return self.arrays[name]
            case {"key": words, "generator": generator}:
                impl = keys.IMPL if self(words).shape[-1] == keys.WORDS else generator
                return jax.random.wrap_key_data(self(words), impl=impl)
            case {"constant": array}:
                return Constant(self(array))
            case {"float": text}:
                return float(text)
        return node

    def _imported(self, name: str) -> Any:
        if self.given[name]:
            return self.given[name][0]
        module, _, last = name.rpartition(".")
        for module_name in FILE_MODULE + module, module:
            namespace = getattr(sys.modules.get(module_name), "__dict__", {})
            if last in namespace:
                return namespace[last]
        return None

    def _class(self, name: str) -> type | None:
        if name in schema.BY_NAME:
            return schema.BY_NAME[name].kind
        kind = self._imported(name)
        if not isinstance(kind, type) or attributes_of(kind) is None:
            return None
        # A file may not ask for just any class that happens to be imported.
        return kind if self.given[name] or _is_named_tuple(kind) or jax.tree_util.is_tree_node(kind) else None

    def _instance(self, name: str, stored: dict[str, Any]) -> Any:
        if (kind := self._class(name)) is None:
            return Absent(name, stored)
        attributes = attributes_of(kind) or {}
        # A field that was added since takes its default.
        values = _defaults(kind)
        for field in stored.keys() & attributes.keys():
            value = stored[field]
            attribute = attributes[field]
            was_default = isinstance(value, Absent) and value.content_hash == hash_of(values.get(attribute))
            if not was_default:
                values[attribute] = value
        if set(attributes.values()) - values.keys():
            return Absent(name, stored)
        if _is_named_tuple(kind):
            return tuple.__new__(kind, [values[field] for field in kind._fields])  # type: ignore[attr-defined]
        instance: Any = object.__new__(kind)
        for attribute, value in values.items():
            object.__setattr__(instance, attribute, value)
        return instance


def _defaults(kind: Any) -> dict[str, Any]:
    if _is_named_tuple(kind):
        return dict(kind._field_defaults)
    return {spec.name: spec.default for spec in dataclasses.fields(kind) if spec.default is not dataclasses.MISSING}


def _is_default(value: Any, attribute: str) -> bool:
    default = _defaults(type(value))[attribute]
    actual = getattr(value, attribute)
    return actual is default or (type(actual) is type(default) and actual == default)


def contents(value: Any) -> Iterator[Any]:
    """A decoded value and all that is in it, static fields included."""
    yield value
    if isinstance(value, dict):
        parts: Iterable[Any] = value.values()
    elif isinstance(value, Absent):
        parts = ()
    elif (attributes := attributes_of(type(value))) is not None:
        parts = (getattr(value, attribute) for attribute in attributes.values())
    else:
        parts = value if isinstance(value, list | tuple) else ()
    for part in parts:
        yield from contents(part)


def leaf_names(state: Any) -> list[str]:
    """The name under which each leaf of a learned state is stored: its path, in the schema's names."""
    if jax.tree_util.all_leaves([state]):
        return [""]
    record = schema.BY_CLASS.get(type(state))
    stored = {f".{attribute}": f".{name}" for name, attribute in record.attributes.items()} if record else {}
    names = []
    for path, child in jax.tree.leaves_with_path(state, is_leaf=lambda node: node is not state):
        step = jax.tree_util.keystr(path)
        names += [stored.get(step, step) + rest for rest in leaf_names(child)]
    return names
