"""What a study asks of each run, and what comes back."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.engine.budget import Budget

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Procedure:
    """What all runs of a study share."""

    seeds: tuple[int, ...] | range
    budget: Budget
    backend: str = "auto"
    evaluation_episodes: int = 16
    watch: tuple[str, ...] = ()
    keep_buffers: bool = False


def section(arrays: Arrays, name: str) -> Arrays:
    """The arrays called `name/...`, without that prefix.

    The results of some runs are one flat mapping, each array with a first axis over the runs. `curves/...` are
    [run, report], `finals/...` are [run], and `learned/...` are the leaves of the agents' states.
    """
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flattened(tree: Any, name: str) -> Arrays:
    """The leaves as NumPy arrays, each named by its path."""
    return {
        f"{name}/{jax.tree_util.keystr(path)}": np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def restored(like: Any, arrays: Arrays) -> Any:
    """A tree with the structure of `like`, from a section that `flattened` made."""

    def leaf_at(path: Any, leaf: Any) -> Any:
        array: Any = arrays[jax.tree_util.keystr(path)]
        return jax.random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array

    return jax.tree.map_with_path(leaf_at, like)


def blank(like: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """What stands for runs or reports that have no result."""
    return np.full(shape, np.nan if like.dtype.kind == "f" else -1 if name.endswith("diverged_at") else 0, like.dtype)
