"""Importing the user's code, by a module's name or by a file's path."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core.errors import InputError
from jaxrl.core.hashing import is_library
from jaxrl.core.user_code import FILE_MODULE


def by_name(name: str) -> types.ModuleType:
    """An installed module, or one in the current folder."""
    _add_to_path(Path.cwd())
    importlib.invalidate_caches()
    try:
        with _without_bytecode():
            return importlib.import_module(name or "?")
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {name!r}: {error}.") from None


def by_path(path: Path) -> types.ModuleType:
    """That one file as it is now, with the modules beside it, whatever was imported before under the same names."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot import {path}: {error.strerror}.") from None
    module = types.ModuleType(FILE_MODULE + path.stem)
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    try:
        with _without_bytecode(), _importing_from(path.resolve().parent):
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {path}: {error}.") from None
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@contextlib.contextmanager
def _without_bytecode() -> Iterator[None]:
    """Python takes cached bytecode for current if the file has the same size, and was changed in the same second."""
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _is_offered(folder: Path, name: str) -> bool:
    """Whether the folder has the top of a module of this name, and that module is the user's."""
    top = name.partition(".")[0]
    if top in ("__main__", "jaxrl") or is_library(sys.modules[name]):
        return False
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _is_in(folder: Path, name: str) -> bool:
    return Path(getattr(sys.modules[name], "__file__", None) or "/").is_relative_to(folder)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder comes first, and what is imported from it is not left for a file in another folder to find."""
    namesakes = [name for name in list(sys.modules) if _is_offered(folder, name) and not _is_in(folder, name)]
    hidden = {name: sys.modules.pop(name) for name in namesakes}
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        # A method may import its neighbour when it is called.
        _add_to_path(folder)
        for name in [name for name in sys.modules.keys() - before if _is_offered(folder, name)]:
            sys.modules[FILE_MODULE + name] = sys.modules.pop(name)
        sys.modules.update(hidden)
