"""Explaining the commonest mistake in a user's own JAX code."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxrl.core.errors import InputError

_TRACING_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _is_the_users(file: Path) -> bool:
    is_library = "site-packages" in file.parts or file.name == "contextlib.py"
    is_ours = Path(__file__).parents[1] in file.parents
    return not (is_library or is_ours)


@contextlib.contextmanager
def explaining_tracers() -> Iterator[None]:
    """Turn JAX's errors about traced values into advice."""
    try:
        yield
    except (*_TRACING_ERRORS, TypeError) as error:
        if not isinstance(error, _TRACING_ERRORS) and "Shapes must be" not in str(error):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_users(Path(frame.filename))]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise InputError(
            f"Python needed the value of a traced array{where}. Use jnp.where in place of if, "
            "and jnp in place of NumPy. "
            "Declare a field that sets a shape with jaxrl.static()."
        ) from error
