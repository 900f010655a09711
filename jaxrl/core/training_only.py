"""Marks for the parts of an agent's state that its policy does not need. Results drop them unless `keep_buffers`."""

from typing import Any, TypeVar

import jax

from jaxrl.core.structs import struct

Tree = TypeVar("Tree")


@struct
class TrainingOnly:
    """A part that serves only learning, such as an optimiser's moments or a target network."""

    data: Any


@struct
class Buffer:
    """A large part that is written in place, such as the rows of a replay buffer.

    A run that waits for others to end their episodes repeats its update, and the result is thrown away. To save a
    copy, a buffer is not put back then. So repeating an update must write the same values at the same places.
    """

    data: Any


def is_buffer(node: object) -> bool:
    return isinstance(node, Buffer)


def is_marked(node: object) -> bool:
    return isinstance(node, Buffer | TrainingOnly)


def without_training_parts(state: Tree) -> Tree:
    """With None inside each mark."""
    return jax.tree.map(lambda node: type(node)(None) if is_marked(node) else node, state, is_leaf=is_marked)


def without_buffers(state: Tree) -> Tree:
    return jax.tree.map(lambda node: Buffer(None) if is_buffer(node) else node, state, is_leaf=is_buffer)
