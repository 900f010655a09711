"""Agents and environments as JSON and arrays, and back without running any code.

Reading never imports a module and never calls a constructor. A class is found only if the program has already
imported it, and a function only if the caller hands it over. Anything else becomes an `Absent`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.structs import Constant
from jaxrl.engine.results import Arrays


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for a class or a function of the user's that is not at hand."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        raise InputError(
            f"This needs {self.name}, which is not stored. Pass it to load, as in load(folder, using=[...])."
        )


def _is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").split(".")[0] == "jaxrl"


def _name(thing: Any) -> str:
    """Our own classes go by their bare names, so that moving one between modules breaks no stored study."""
    thing = thing if hasattr(thing, "__qualname__") else type(thing)
    return thing.__qualname__ if _is_ours(thing) else f"{thing.__module__}.{thing.__qualname__}"


@functools.cache
def _digest(thing: Any) -> str | None:
    """Tells an edited class or function of the user's from the one that was stored."""
    if _is_ours(thing):
        return None
    members = (
        [member for member in vars(thing).values() if inspect.isfunction(member)]
        if isinstance(thing, type)
        else [thing]
    )
    texts = []
    for member in members:
        with contextlib.suppress(OSError, TypeError):
            texts.append(
                ""
                if _is_ours(member) or member.__code__.co_filename.endswith("structs.py")
                else inspect.getsource(member)
            )
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def encode(value: Any, arrays: Arrays, within: tuple[Any, ...] = ()) -> Any:
    """JSON for a value. Its arrays are added to `arrays`, each under a digest of its content."""
    inner = functools.partial(encode, arrays=arrays, within=within)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, float):
        return {"float": str(value)}
    if isinstance(value, Constant):
        return {"constant": inner(value.array)}
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:24]
        arrays[name] = array
        return {"array": name}
    kind = type(value)
    if dataclasses.is_dataclass(kind) or _is_named_tuple(kind):
        names = [spec.name for spec in dataclasses.fields(value)] if dataclasses.is_dataclass(kind) else value._fields
        source = {"source": digest} if (digest := _digest(kind)) else {}  # type: ignore[arg-type]
        return {"type": _name(kind), **source, "fields": {name: inner(getattr(value, name)) for name in names}}
    if isinstance(value, list | tuple):
        return {"tuple": list(map(inner, value))} if isinstance(value, tuple) else list(map(inner, value))
    if isinstance(value, dict):
        return {"pairs": [[inner(key), inner(each)] for key, each in value.items()]}
    described: dict[str, Any] = {"function": _name(value)}
    if inspect.isfunction(value) and not _is_ours(value) and value not in within:
        held = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
        described |= {"source": _digest(value), "holds": encode(held, arrays, (*within, value))}
    elif isinstance(value, functools.partial):
        described["holds"] = inner([value.func, value.args, value.keywords])
    return described


def _classes() -> dict[str, type]:
    """Ours, by name. No setting is made of a kernel's classes, and one of those is also called Table."""
    found = {}
    for name, module in list(sys.modules.items()):
        for thing in list(vars(module).values()) if name.split(".")[0] == "jaxrl" else ():
            if isinstance(thing, type) and _is_ours(thing) and not thing.__module__.startswith("jaxrl.kernels"):
                found[_name(thing)] = thing
    return found


def decode(encoded: Any, arrays: Arrays, using: Iterable[Any] = ()) -> Any:
    given, ours = {_name(thing): thing for thing in using}, _classes()

    def class_named(name: str) -> Any:
        module, _, last = name.rpartition(".")
        kind = given.get(name) or ours.get(name) or getattr(sys.modules.get(module), "__dict__", {}).get(last)
        if not isinstance(kind, type) or not (name in given or name in ours or _is_pytree(kind)):
            return None
        return kind if dataclasses.is_dataclass(kind) or _is_named_tuple(kind) else None

    def instance(name: str, stored: dict[str, Any]) -> Any:
        if (kind := class_named(name)) is None:
            return Absent(name)
        values = {field: value_of(each) for field, each in stored.items()}
        if _is_named_tuple(kind):
            return tuple.__new__(kind, [values[field] for field in kind._fields])
        made = object.__new__(kind)
        # A field that was added since takes its default.
        for spec in dataclasses.fields(kind):
            object.__setattr__(
                made,
                spec.name,
                values[spec.name] if spec.default is dataclasses.MISSING else values.get(spec.name, spec.default),
            )
        return made

    def value_of(node: Any) -> Any:
        match node:
            case list():
                return list(map(value_of, node))
            case {"type": name, "fields": stored}:
                return instance(name, stored)
            case {"function": name}:
                return given.get(name) or Absent(name)
            case {"tuple": items}:
                return tuple(map(value_of, items))
            case {"pairs": pairs}:
                return dict(map(value_of, pairs))
            case {"array": name}:
                return arrays[name]
            case {"constant": array}:
                return Constant(value_of(array))
            case {"float": text}:
                return float(text)
        return node

    return value_of(encoded)


def _is_pytree(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and jax.tree_util.is_tree_node(kind)
