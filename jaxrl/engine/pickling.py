"""Sending the user's agents and environments to workers that have neither their files nor their definitions.

This is only for a cluster's own connections. Nothing pickled is ever saved.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl.core.errors import InputError
from jaxrl.core.hashing import is_library
from jaxrl.core.structs import register_pytree


def _is_users_module(name: str, module: object) -> bool:
    if not inspect.ismodule(module) or module.__name__ != name or is_library(module):
        return False
    # Packages are also installed outside this environment's own folders, as by pip's --user.
    return "-packages" not in (getattr(module, "__file__", None) or "")


@contextlib.contextmanager
def _users_modules_by_value() -> Iterator[None]:
    """By itself, cloudpickle sends the code of `__main__` alone, and only the names of what other modules define."""
    import cloudpickle

    already = cloudpickle.list_registry_pickle_by_value()
    modules: list[types.ModuleType] = [
        module for name, module in sys.modules.copy().items() if name not in already and _is_users_module(name, module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _registration(kind: type) -> Callable[[], object]:
    """What makes a pytree class known to a worker's JAX. JAX does not tell how it was registered here."""
    if hasattr(kind, "tree_unflatten"):
        return functools.partial(jax.tree_util.register_pytree_node_class, kind)
    if not dataclasses.is_dataclass(kind) or "__slots__" in vars(kind):
        raise TypeError(f"the pytree class {kind.__name__} must be a dataclass without slots, or have tree_unflatten")
    # With each field holding its own name, the leaves are the names of the children.
    names = [spec.name for spec in dataclasses.fields(kind)]
    example: object = object.__new__(kind)
    vars(example).update(zip(names, names, strict=True))
    traced_names = tuple(jax.tree.leaves(example))
    static_names = tuple(name for name in names if name not in traced_names)
    return functools.partial(register_pytree, kind, traced_names, static_names)


def dumps(value: object) -> bytes:
    """A class that is sent by value arrives unknown to JAX, so the way to register each pytree class follows it."""
    import cloudpickle

    nodes = {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, thing: object) -> Any:
            reduced = super().reducer_override(thing)
            if reduced is NotImplemented or not isinstance(thing, type):
                return reduced
            # JAX knows any named tuple.
            if jax.tree_util.is_tree_node(thing) and not issubclass(thing, tuple):
                nodes[thing] = _registration(thing)
            return reduced

    file = io.BytesIO()
    pickler = Pickler(file)
    try:
        with _users_modules_by_value():
            pickler.dump(value)
            pickler.dump(nodes.copy())
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"The agent or the environment cannot be sent to the cluster: {error}.") from None
    return file.getvalue()


def loads(pickled: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    try:
        value = unpickler.load()
        nodes = unpickler.load()
    except ModuleNotFoundError as error:
        raise InputError(f"A worker of the cluster lacks the package {error.name}. Install it there.") from None
    for kind, register in nodes.items():
        if not jax.tree_util.is_tree_node(kind):
            register()
    return value
