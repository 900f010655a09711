"""Telling the user's classes and functions from jaxrl's own."""

import dataclasses
import itertools
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl.core.spaces import Box, Dict, Discrete
from jaxrl.core.structs import Constant

# The names of the modules that are loaded from a path begin with this, so that they hide no other module.
FILE_MODULE = "file:"
_DATA = (
    type(None),
    bool,
    int,
    float,
    str,
    np.generic,
    np.ndarray,
    jax.Array,
    jax.core.Tracer,
    Constant,
    Discrete,
    Box,
    Dict,
)


def is_ours(thing: object) -> bool:
    """Of a class or a function."""
    return (getattr(thing, "__module__", None) or "").split(".")[0] == "jaxrl"


def has_user_code(tree: object) -> bool:
    """Whether anything at any depth, static fields included, is neither plain data nor jaxrl's."""
    level = [tree]
    while level:
        # A level at a time and by type, since a large map has millions of cells.
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _DATA)}
        if not all(kind in (tuple, list, dict, types.FunctionType) or is_ours(kind) for kind in kinds):
            return True
        nodes = [node for node in level if type(node) in kinds]
        if types.FunctionType in kinds and not all(is_ours(node) for node in nodes if callable(node)):
            return True
        level = list(itertools.chain.from_iterable(map(_parts, nodes)))
    return False


def _parts(node: Any) -> Iterable[Any]:
    if isinstance(node, tuple | list):
        return node
    if isinstance(node, dict):
        return node.values()
    if dataclasses.is_dataclass(node):
        return [getattr(node, spec.name) for spec in dataclasses.fields(node)]
    return ()
