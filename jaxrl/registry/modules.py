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
    """Run a file afresh as a module. It imports the modules beside it, even if others of their names are loaded."""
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
    """Write no .pyc files. Python would reuse one after an edit in the same second that kept the file's size."""
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous


def _could_come_from(folder: Path, name: str) -> bool:
    """Whether a loaded module is the user's, and the folder has a file or a package of its top-level name."""
    top_level = name.partition(".")[0]
    if top_level in ("__main__", "jaxrl") or is_library(sys.modules[name]):
        return False
    return (folder / f"{top_level}.py").is_file() or (folder / top_level).is_dir()


def _was_loaded_from(folder: Path, name: str) -> bool:
    file = getattr(sys.modules[name], "__file__", None) or "/"
    return Path(file).is_relative_to(folder)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put the folder first on the import path, and keep its modules apart from those of the same names elsewhere.

    Two folders may each have a `helpers.py`. So any that is loaded already is hidden for the while, and afterwards
    this folder's is renamed in `sys.modules`, where a file in another folder will not find it.
    """
    clashing = [
        name for name in list(sys.modules) if _could_come_from(folder, name) and not _was_loaded_from(folder, name)
    ]
    hidden = {name: sys.modules.pop(name) for name in clashing}
    loaded_before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        # The folder stays at the end of the path, because the user's code may import from it later, inside a method.
        _add_to_path(folder)
        imported_here = [name for name in sys.modules.keys() - loaded_before if _could_come_from(folder, name)]
        for name in imported_here:
            sys.modules[FILE_MODULE + name] = sys.modules.pop(name)
        sys.modules.update(hidden)
