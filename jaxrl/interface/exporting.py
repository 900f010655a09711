"""Writing a policy's function as StableHLO, through `jax.export`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.core import files, keys
from jaxrl.core.errors import InputError

_PLATFORMS = "cpu", "cuda", "tpu"
_TRACEBACK_LIMIT = "jax_traceback_in_locations_limit"


def write(function: Callable[..., Any], examples: Sequence[Any], path: str | os.PathLike[str], batched: bool) -> None:
    """`function` takes arguments like `examples`. If `batched`, the file takes any number of them, stacked."""
    target = Path(path).expanduser()
    content = _serialised(function, examples, batched)
    if target.exists() and not (target.is_file() and target.read_bytes() in (b"", content)):
        raise InputError(f"{target} exists and is not this policy, so it is left as it is. Give another name.")
    files.write(target, content)


def _serialised(function: Callable[..., Any], examples: Sequence[Any], batched: bool) -> bytes:
    if any(map(keys.is_key, jax.tree.leaves(examples))):
        raise InputError("This policy cannot be exported, because its memory holds a random key of jaxrl's own kind.")
    batch = jax.export.symbolic_shape("batch") if batched else ()
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*batch, *leaf.shape), leaf.dtype), list(examples))

    def policy(*arguments: Any) -> Any:
        return (jax.vmap(function) if batched else function)(*arguments)

    try:
        # By default a GPU or a TPU rounds the factors of a product, which could change the action.
        with jax.default_matmul_precision("highest"), _without_source_locations():
            exported = jax.export.export(jax.jit(policy), platforms=_PLATFORMS)(*shapes)
    except InputError:
        raise
    except (NotImplementedError, ValueError) as error:
        cause = str(error).splitlines()[0]
        if "callback" in cause:
            cause = "it calls back to Python, as pure_callback and debug.print do."
        raise InputError(f"This policy cannot be exported: {cause}") from error
    try:
        return bytes(exported.serialize())
    except ImportError:
        raise InputError("To export a policy, jax.export needs flatbuffers. Run: pip install flatbuffers") from None


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """They would put the paths of this machine in the file, and make it differ with the line that wrote it."""
    limit = getattr(jax.config, _TRACEBACK_LIMIT)
    jax.config.update(_TRACEBACK_LIMIT, 0)
    try:
        yield
    finally:
        jax.config.update(_TRACEBACK_LIMIT, limit)
