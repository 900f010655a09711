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

# JAX caches the traces of jitted helpers and of loops' bodies, which would hide a change in what they read. This is
# part of the cache's key, so a new value makes JAX trace them again.
_tracing_round = jax.make_user_context()
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-f]+")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def hash_of_computation(function: Callable[..., Any], *arguments: Any) -> str:
    """The arguments count by their shapes and static fields, and not by their values."""
    with _tracing_round(object()):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    output_names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]
    return hash_of([jaxpr, output_names])


def hash_of(value: Any, with_python: bool = False) -> str:
    """Of data and jaxprs, in any containers. It is the same in every process.

    `with_python` takes in the user's functions and classes too, with the globals that they name.
    """
    hasher = hashlib.sha256()
    for token in _Serialiser(with_python).tokens(value):
        hasher.update(token if isinstance(token, bytes) else token.encode(errors="backslashreplace"))
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def is_library(value: Any) -> bool:
    """Whether a module, a class or a function is installed, rather than the user's own."""
    module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return False
    if module.__name__.split(".")[0] == "jaxrl":
        return True
    file = getattr(module, "__file__", None)
    return not file or file.startswith(_LIBRARY_FOLDERS)  # A built-in module has no file.


@dataclasses.dataclass
class _Serialiser:
    """Turns a value into a stream of tokens to hash.

    Attributes:
        with_python: whether to include the code of the user's functions and classes.
        visited: the objects met so far, by id, to stop at cycles. Holding them keeps their ids from being reused.
    """

    with_python: bool = False
    visited: dict[int, Any] = dataclasses.field(default_factory=dict)

    def tokens(self, value: Any) -> Iterator[str | bytes]:
        yield type(value).__name__
        if value is None or isinstance(value, bool | int | float | str | bytes):
            yield repr(value)
        elif isinstance(value, jax.core.Tracer):
            yield str(value.aval)
        elif hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type):
            array = np.asarray(keys.as_numbers(value))
            yield from (str(array.dtype), str(array.shape), array.tobytes())
        elif hasattr(getattr(value, "jaxpr", value), "eqns"):
            yield from self._jaxpr_tokens(value)
        elif (parts := self._parts(value)) is not None:
            yield str(len(parts))
            for part in parts:
                yield from self.tokens(part)
        elif not callable(value):
            yield _MEMORY_ADDRESS.sub("", repr(value))

    def _jaxpr_tokens(self, closed: Any) -> Iterator[str | bytes]:
        """Of a jaxpr, closed or not. Its variables are numbered in order of appearance."""
        jaxpr = getattr(closed, "jaxpr", closed)
        variable_numbers: dict[Any, int] = {}

        def value_or_number(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return atom.val
            return variable_numbers.setdefault(atom, len(variable_numbers))

        def describe(atoms: list[Any]) -> list[Any]:
            return [[str(atom.aval), value_or_number(atom)] for atom in atoms]

        yield from self.tokens([list(getattr(closed, "consts", ())), describe([*jaxpr.constvars, *jaxpr.invars])])
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            # A callback with no result only prints or logs, so it does not change what is computed.
            if not equation.outvars and (name.startswith("debug_") or "callback" in name):
                continue
            yield from self.tokens([name, describe([*equation.invars, *equation.outvars])])
            # A callback's Python function is not traced, so its code has to be hashed instead.
            yield from _Serialiser(with_python="callback" in name).tokens(sorted(equation.params.items()))
        yield from self.tokens(describe(jaxpr.outvars))

    def _parts(self, value: Any) -> list[Any] | None:
        """What a container or an object is made of, or None if it cannot be taken apart."""
        if self.with_python and id(value) in self.visited:
            return []
        self.visited[id(value)] = value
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
        return _function_parts(value)
    if isinstance(value, type) and not is_library(value):
        members = [member for name, member in vars(value).items() if name == "__call__" or not name.startswith("__")]
        return [value.__bases__, members]
    if not (inspect.ismodule(value) or isinstance(value, type) or is_library(type(value))):
        return [type(value), getattr(value, "__dict__", None)]
    return [value.__name__] if hasattr(value, "__name__") else None


def _function_parts(function: types.FunctionType) -> list[Any]:
    closure = list(_closure_values(function))
    if is_library(function):
        # A library's decorator may hold one of the user's functions.
        return [function.__qualname__, [value for value in closure if callable(value)]]
    global_values = _referenced_globals(function)
    data_files = _data_file_digests(function, [*global_values, *closure])
    return [function.__code__, closure, function.__defaults__, function.__kwdefaults__, global_values, data_files]


def _closure_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _data_file_digests(function: types.FunctionType, values: list[Any]) -> list[bytes]:
    """A hash of each data file named in its constants or in `values`, from the current folder or from its own."""
    code = function.__code__
    names = [value for value in (*code.co_consts, *values) if isinstance(value, str | Path)]
    paths = [os.path.join(folder, name) for name in names for folder in ("", os.path.dirname(code.co_filename))]
    digests = set()
    for path in filter(os.path.isfile, paths):
        if not path.endswith(".py"):
            with open(path, "rb") as file:
                digests.add(hashlib.file_digest(file, "sha256").digest())
    return sorted(digests)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it loads, and all of its names, those of attributes among them."""
    instructions = dis.get_instructions(code)
    loaded = [instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = list(code.co_names)
    for inner_loaded, inner_names in map(_names_in, filter(inspect.iscode, code.co_consts)):
        loaded += inner_loaded
        names += inner_names
    return loaded, names


def _referenced_globals(function: types.FunctionType) -> list[Any]:
    """The globals that it loads, and what it names in those that are the user's modules."""
    loaded, names = _names_in(function.__code__)
    values = [function.__globals__[name] for name in loaded if name in function.__globals__]
    user_modules = [value for value in values if inspect.ismodule(value) and not is_library(value)]
    for module in user_modules:
        values += [vars(module)[name] for name in names if name in vars(module)]
    return values
