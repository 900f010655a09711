"""A hash of what a function computes, taken from its jaxpr.

Whatever Python did while tracing shows there, however it got in: through a constant, a helper, a base class or a file.
Comments, and code that did not run, do not.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxrl.core import keys
from jaxrl.core.structs import Constant

# JAX keeps the traces of jitted helpers and of loops' bodies. Under a new value of this, it makes them again.
_tracing_round = jax.make_user_context()
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def hash_of_computation(function: Callable[..., Any], *arguments: Any) -> str:
    """The arguments count by their shapes and static fields, and not by their values."""
    with _tracing_round(object()):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return hash_of([jaxpr, [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]])


def hash_of(value: Any, with_python: bool = False) -> str:
    """Of data and jaxprs, in any containers. It is the same in every process.

    `with_python` takes in the user's functions and classes too, with the globals that they name.
    """
    hasher = hashlib.sha256()
    for piece in _Reader(with_python).pieces(value):
        hasher.update(piece if isinstance(piece, bytes) else piece.encode(errors="backslashreplace"))
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def is_library(thing: Any) -> bool:
    """Whether a module, a class or a function is installed, rather than the user's own."""
    module = thing if inspect.ismodule(thing) else sys.modules.get(getattr(thing, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return False
    if module.__name__.split(".")[0] == "jaxrl":
        return True
    return (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)


@dataclasses.dataclass
class _Reader:
    with_python: bool = False
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)

    def pieces(self, value: Any) -> Iterator[str | bytes]:
        yield type(value).__name__
        if value is None or isinstance(value, bool | int | float | str | bytes):
            yield repr(value)
        elif isinstance(value, jax.core.Tracer):
            yield str(value.aval)
        elif hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type):
            array = np.asarray(keys.as_numbers(value))
            yield from (str(array.dtype), str(array.shape), array.tobytes())
        elif hasattr(getattr(value, "jaxpr", value), "eqns"):
            yield from self._jaxpr(value)
        elif (parts := self._parts(value)) is not None:
            yield str(len(parts))
            for part in parts:
                yield from self.pieces(part)
        elif not callable(value):
            yield _ADDRESS.sub("", repr(value))

    def _jaxpr(self, closed: Any) -> Iterator[str | bytes]:
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers: dict[Any, int] = {}

        def atoms(listed: list[Any]) -> list[Any]:
            return [
                [str(atom.aval), atom.val if isinstance(atom, Literal) else numbers.setdefault(atom, len(numbers))]
                for atom in listed
            ]

        yield from self.pieces([list(getattr(closed, "consts", ())), atoms([*jaxpr.constvars, *jaxpr.invars])])
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            # One with no result only prints or logs.
            if not equation.outvars and (name.startswith("debug_") or "callback" in name):
                continue
            yield from self.pieces([name, atoms([*equation.invars, *equation.outvars])])
            # A jaxpr only names what it calls on the host.
            yield from _Reader("callback" in name).pieces(sorted(equation.params.items()))
        yield from self.pieces(atoms(jaxpr.outvars))

    def _parts(self, value: Any) -> list[Any] | None:
        if self.with_python and id(value) in self.seen:
            return []
        self.seen[id(value)] = value
        if isinstance(value, Constant):
            return [value.array]
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(hash_of, value))
        if self.with_python and (parts := _python_parts(value)) is not None:
            return parts
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return [getattr(value, spec.name) for spec in dataclasses.fields(value)]
        return None


def _python_parts(value: Any) -> list[Any] | None:
    """What a function, a class or an object depends on. A library's goes by its name."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if not (inspect.isfunction(value) or inspect.ismodule(value)) and "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.isfunction(value):
        held = list(_closure(value))
        if is_library(value):
            return [value.__qualname__, [each for each in held if callable(each)]]
        named = _globals_of(value)
        return [
            value.__code__,
            held,
            value.__defaults__,
            value.__kwdefaults__,
            named,
            _files_named(value, [*named, *held]),
        ]
    if isinstance(value, type) and not is_library(value):
        members = vars(value).items()
        return [value.__bases__, [each for name, each in members if name == "__call__" or not name.startswith("__")]]
    if not (inspect.ismodule(value) or isinstance(value, type) or is_library(type(value))):
        return [type(value), getattr(value, "__dict__", None)]
    return [value.__name__] if hasattr(value, "__name__") else None


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _files_named(function: types.FunctionType, values: list[Any]) -> list[bytes]:
    """A hash of each data file that it names, from the current folder or from its own."""
    code = function.__code__
    names = [each for each in (*code.co_consts, *values) if isinstance(each, str | Path)]
    paths = [os.path.join(folder, name) for name in names for folder in ("", os.path.dirname(code.co_filename))]
    found = set()
    for path in filter(os.path.isfile, paths):
        if not path.endswith(".py"):
            with open(path, "rb") as file:
                found.add(hashlib.file_digest(file, "sha256").digest())
    return sorted(found)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it loads, and all of its names, those of attributes among them."""
    loaded = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = list(code.co_names)
    for inner_loaded, inner_names in map(_names_in, filter(inspect.iscode, code.co_consts)):
        loaded += inner_loaded
        names += inner_names
    return loaded, names


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The globals that it loads, and what it names in those that are the user's modules."""
    loaded, names = _names_in(function.__code__)
    found = [function.__globals__[name] for name in loaded if name in function.__globals__]
    modules = [each for each in found if inspect.ismodule(each) and not is_library(each)]
    return found + [vars(module)[name] for module in modules for name in names if name in vars(module)]
