"""Sending the user's agents and environments to workers that have neither their files nor their definitions.

This is only for a cluster's own connections. Nothing pickled is ever saved.
"""

import contextlib
import inspect
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax

from jaxrl.core.errors import InputError
from jaxrl.core.hashing import is_library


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


def dumps(value: object) -> bytes:
    """A class that is sent by value arrives unknown to JAX, so the way to flatten each pytree class follows it."""
    import cloudpickle

    # JAX has no public way to ask how a class was registered.
    from jax._src.tree_util import _registry

    nodes = {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, thing: object) -> Any:
            reduced = super().reducer_override(thing)
            if reduced is not NotImplemented and isinstance(thing, type) and thing in _registry:
                nodes[thing] = _registry[thing].to_iter, _registry[thing].from_iter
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
    for kind, (flatten, unflatten) in nodes.items():
        if not jax.tree_util.is_tree_node(kind):
            jax.tree_util.register_pytree_node(kind, flatten, unflatten)
    return value
