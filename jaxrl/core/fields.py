"""Field declarations: each field's default, meaning and range, stated once.

Validation, `jaxrl list` and the reference page all read these. A field is traced, and so sweeps with no new
compilation, unless it is declared static.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.core.errors import InputError, unknown

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LARGEST_INT32 = 2**31 - 1


class Domain(Protocol):
    """The values that a field allows. Its `str` completes "must be ..."."""

    def accept(self, name: str, value: Any) -> Any:
        """The value in its stored form. Raises `InputError` if it is not allowed."""


def _python_scalar(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's."""
    return value.item() if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0 else value


def refusal(name: str, domain: object, value: Any) -> InputError:
    return InputError(f"{name} must be {domain}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Number:
    """A finite number from `low` to `high`. With `above_low`, `low` itself is not allowed."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    above_low: bool = False

    def accept(self, name: str, value: Any) -> Any:
        value = _python_scalar(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise refusal(name, self, value)
        number: Any = value
        fits = abs(number) <= (_LARGEST_INT32 if self.whole else _LARGEST_FLOAT32)
        in_range = self.low <= number <= self.high and not (self.above_low and number == self.low)
        if in_range and not fits and self.whole:
            raise InputError(f"{name} must be at most {_LARGEST_INT32:,} in size, not {value!r}.")
        if not (fits and in_range) or (self.whole and number != int(number)):
            raise refusal(name, self, value)
        return int(number) if self.whole else float(number)

    def __str__(self) -> str:
        kind = "a whole number" if self.whole else "a number"
        low = f"{self.low:,.12g}"
        high = f"{self.high:,.12g}"
        if self.high < math.inf:
            return f"{kind} above {low}, up to {high}" if self.above_low else f"{kind} from {low} to {high}"
        if self.low > -math.inf:
            return f"{kind} above {low}" if self.above_low else f"{kind} of {low} or more"
        return kind if self.whole else "a finite number"


@dataclasses.dataclass(frozen=True)
class Flag:
    def accept(self, name: str, value: Any) -> bool:
        if not isinstance(_python_scalar(value), bool):
            raise refusal(name, self, value)
        return bool(value)

    def __str__(self) -> str:
        return "true or false"


@dataclasses.dataclass(frozen=True)
class Text:
    def accept(self, name: str, value: Any) -> str:
        return str(value)

    def __str__(self) -> str:
        return "a label"


@dataclasses.dataclass(frozen=True)
class OneOf:
    names: tuple[str, ...]

    def accept(self, name: str, value: Any) -> str:
        if str(value).lower() not in self.names:
            raise unknown(name, value, self.names)
        return str(value).lower()

    def __str__(self) -> str:
        return f"one of {', '.join(self.names)}"


@dataclasses.dataclass(frozen=True)
class Part:
    """A component, given as an object with the method `needs` or by name, or else a number in `number`."""

    names: Mapping[str, Callable[[], Any]]
    needs: str
    number: Number | None = None

    def accept(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and self.names:
            if value.lower() not in self.names:
                raise unknown(name, value, [*([str(self.number)] if self.number else []), *self.names])
            return self.names[value.lower()]()
        # A JAX array has an attribute `at`, and is still no schedule.
        if hasattr(value, self.needs) and not isinstance(value, type | jax.Array):
            return value
        if self.number is None:
            raise refusal(name, self, value)
        return self.number.accept(name, value)

    def __str__(self) -> str:
        if not self.names:
            return f"an object with a {self.needs} method"
        return f"{self.number}, or {', '.join(self.names)}" if self.number else f"one of {', '.join(self.names)}"


@dataclasses.dataclass(frozen=True)
class Converted:
    """Whatever `convert` takes without a `TypeError` or `ValueError`."""

    description: str
    convert: Callable[[Any], Any]

    def accept(self, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise refusal(name, self, value) from None

    def __str__(self) -> str:
        return self.description


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What a field means and allows. An `optional` one may also be None."""

    meaning: str
    domain: Domain | None
    optional: bool = False

    def accept(self, name: str, value: Any) -> Any:
        unchecked = self.domain is None or (value is None and self.optional)
        if unchecked or isinstance(value, jax.core.Tracer):
            return value
        assert self.domain is not None
        return self.domain.accept(name, value)


def field(
    default: Any = dataclasses.MISSING,
    meaning: str = "",
    domain: Domain | None = None,
    *,
    static: bool = False,
) -> Any:
    """Declare a field. One whose default is None may be None."""
    # `pytree_node` is Flax's name for this mark, so `flax.struct` classes work wherever ours do.
    metadata = {"declaration": Declaration(meaning, domain, default is None), "pytree_node": not static}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def static(default: Any = dataclasses.MISSING, meaning: str = "", domain: Domain | None = None) -> Any:
    """A field that changes a shape or the program: each of its values compiles separately.

    Args:
        default: its value, unless another is given.
        meaning: what `jaxrl list` says of it.
        domain: the values that are allowed, such as `fields.Number(1, whole=True)`.
    """
    return field(default, meaning, domain, static=True)


def data(default: Any = dataclasses.MISSING, domain: Domain | None = None, *, static: bool = False) -> Any:
    """A field that holds tables rather than a setting: it cannot be swept by name, and is not shown."""
    metadata = {"declaration": Declaration("", domain, default is None), "pytree_node": not static}
    return dataclasses.field(default=default, repr=False, metadata=metadata)


def drawn(draw: Callable[[Any, jax.Array], Any], domain: Domain | None = None) -> Any:
    """A field of an environment that each run sets to `draw(env, key)`, unless it is given a value."""
    domain = domain or Converted("an array", lambda given: np.asarray(given) if isinstance(given, list) else given)
    declared = Declaration("By default drawn for each run.", domain, optional=True)
    return dataclasses.field(default=None, metadata={"declaration": declared, "draw": draw})


def drift(name: str, move: Callable[[Any, jax.Array], Any], meaning: str) -> Any:
    """The rate of a drift, by default None. Given one, each step sets the environment's `name` to `move(env, key)`."""
    declared = Declaration(meaning, Number(0), optional=True)
    return dataclasses.field(default=None, metadata={"declaration": declared, "drift": (name, move)})


def real(default: float | None, meaning: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return field(default, meaning, Number(low, high))


def positive(default: float, meaning: str, high: float = math.inf) -> Any:
    return field(default, meaning, Number(0, high, above_low=True))


def whole(default: int, meaning: str, low: int = 0, high: float = math.inf, *, static: bool = False) -> Any:
    return field(default, meaning, Number(low, high, whole=True), static=static)


def flag(default: bool, meaning: str) -> Any:
    return static(default, meaning, Flag())


def discount(default: float) -> Any:
    return real(default, "γ, the weight of the next step's utility.", 0, 1)


def time_limit(default: int, most: int = 10_000_000) -> Any:
    # A policy that never ends is scored over this many steps.
    return whole(default, "Steps after which an episode is cut short.", 1, most)


def is_static(spec: dataclasses.Field[Any]) -> bool:
    return not spec.metadata.get("pytree_node", True)


IMPLIED_BY_NAME = {"discount": discount(1), "time_limit": time_limit(1, _LARGEST_INT32)}
_BY_ANNOTATION: dict[str, Domain] = {"float": Number(), "int": Number(whole=True), "bool": Flag()}


def declaration(spec: dataclasses.Field[Any]) -> Declaration:
    """What was declared for a field, or what its name and annotation imply."""
    declared = spec.metadata.get("declaration", Declaration("", None))
    if declared.domain is not None:
        return declared
    if spec.name in IMPLIED_BY_NAME:
        return IMPLIED_BY_NAME[spec.name].metadata["declaration"]
    annotation = str(getattr(spec.type, "__name__", spec.type))
    return dataclasses.replace(declared, domain=_BY_ANNOTATION.get(annotation))


def check_scalar(spec: dataclasses.Field[Any], value: Any) -> None:
    """Refuse a single number that the field does not allow. A batch of them may be on its way into `vmap`."""
    if not isinstance(value, jax.core.Tracer) and isinstance(_python_scalar(value), numbers.Real | str):
        declaration(spec).accept(spec.name, value)
