"""What a study asks of each run, and what comes back."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.structs import with_leaves
from jaxrl.engine.budget import Budget

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What all runs of a study share. `jaxrl.sweep` says what each means."""

    seeds: tuple[int, ...] | range
    budget: Budget
    backend: str = "auto"
    evaluation_episodes: int = 16
    watch: tuple[str, ...] = ()
    keep_buffers: bool = False


def section(arrays: Arrays, name: str) -> Arrays:
    """The arrays called `name/...`, without that prefix."""
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}


def restored(like: Any, arrays: Iterable[np.ndarray]) -> Any:
    """A tree with the structure and types of `like`, from its leaves as NumPy arrays."""

    def leaf_of(array: Any, leaf: Any) -> Any:
        if keys.is_key(leaf):
            dtype = jax.random.key_dtype(keys.IMPL) if array.shape[-1] == keys.WORDS else leaf.dtype
            return jax.random.wrap_key_data(array, dtype=dtype)
        # NumPy's files keep only the bytes of a type such as bfloat16.
        return np.asarray(array).view(leaf.dtype) if array.dtype.kind == "V" else array

    return with_leaves(like, map(leaf_of, arrays, jax.tree.leaves(like)))


def blank(like: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """What stands for runs or reports that have no result."""
    if like.dtype.kind == "f":
        return np.full(shape, np.nan, like.dtype)
    return np.full(shape, -1, like.dtype) if name.endswith("diverged_at") else np.zeros(shape, like.dtype)
