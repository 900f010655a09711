"""Numbers that change with a count. Wherever a schedule is allowed, a number is a constant one."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core import fields, scheduled_fields
from jaxrl.core.schedule import LARGEST_COUNT
from jaxrl.core.schedule import Schedule as Schedule
from jaxrl.core.structs import struct

Rate = float | Schedule


@struct
class Harmonic(Schedule, name="harmonic"):
    """α(n) = initial · h / (h − 1 + n). The book's 60 / (59 + n) has h = 60, and h = 1 takes the sample mean."""

    halving: float = fields.real(60.0, "h, the uses after which the value has halved.", 1)
    initial: float = fields.real(1.0, "The value at first use.")

    def at(self, count: Any) -> Array:
        return self.initial * self.halving / (self.halving - 1 + count)

    @property
    def ends(self) -> tuple[Any, ...]:
        return self.initial, self.at(float(LARGEST_COUNT))


@struct
class _Transition(Schedule):
    """It goes from one value towards another, and never beyond."""

    initial: float = fields.real(1.0, "The value at first use.")
    final: float = fields.real(0.0, "The value in the end.")

    @property
    def ends(self) -> tuple[Any, ...]:
        return self.initial, self.final


@struct
class Ramp(_Transition, name="ramp"):
    """A straight line from `initial` to `final`, and level after that."""

    duration: float = fields.real(10_000.0, "The uses that the ramp takes.", 1)

    def at(self, count: Array) -> Array:
        remaining = jnp.maximum(1 - (count - 1) / self.duration, 0)
        return self.final + (self.initial - self.final) * remaining


@struct
class Exponential(_Transition, name="exponential"):
    """x(n) = final + (initial − final) · dⁿ⁻¹: each use multiplies what is left of the way by d."""

    decay: float = fields.real(0.999, "d. The way that is left halves in about 0.7 / (1 − d) uses.", 0, 1)

    def at(self, count: Array) -> Array:
        remaining = jnp.where(count > 1, jnp.exp((count - 1) * jnp.log(self.decay)), 1)
        return self.final + (self.initial - self.final) * remaining


@struct
class Step(_Transition, name="step"):
    """`initial` for the first `after` uses, and `final` from then on."""

    after: int = fields.whole(1000, "The uses before the change.")

    def at(self, count: Array) -> Array:
        return jnp.where(count <= self.after, self.initial, self.final)


@struct
class OptaxSchedule(Schedule, holds_function=True):
    """Any function of a count that starts at 0, as Optax's schedules are. It is held between any `bounds`."""

    function: Callable[[Array], ArrayLike] = fields.data(static=True)
    bounds: tuple[float, float] | None = fields.data(None, static=True)

    def at(self, count: Array) -> Array:
        value = jnp.asarray(self.function(count - 1))
        return value if self.bounds is None else jnp.clip(value, *self.bounds)


NAMES = Schedule.named
_LEAST_ABOVE_ZERO = 1e-12


@dataclasses.dataclass(frozen=True)
class _Rates(fields.Part):
    """Numbers, schedules by name or as objects, and Optax's schedules.

    Attributes:
        usual: stands in for a default of 0 or 1 that the field does not allow, in a schedule that is given by name.
        rises_from: if given, such a schedule goes from here up to 1, and not down from 1.
    """

    usual: float = 1.0
    rises_from: float | None = None

    def accept(self, name: str, value: Any) -> Any:
        assert self.number is not None
        if scheduled_fields.is_function(value):
            # Many are written for one budget and leave the range only after it, so they are held and not refused.
            return OptaxSchedule(value, (_LEAST_ABOVE_ZERO if self.number.above_low else 0.0, self.number.high))
        if isinstance(value, str):
            defaults = {"initial": _Transition.initial, "final": _Transition.final}
            ends = {end: self.usual for end in defaults if not scheduled_fields.is_within(self.number, defaults[end])}
            if self.rises_from is not None:
                ends = {"initial": self.rises_from, "final": 1.0}
            value = scheduled_fields.from_text(name, value, self.number, ends)
        if isinstance(value, Harmonic | _Transition):
            scheduled_fields.check_range(name, value, self.number)
        return super().accept(name, value)


def rate(
    default: Rate | None,
    meaning: str,
    high: float = math.inf,
    *,
    above_zero: bool = False,
    rises_from: float | None = None,
) -> Any:
    """Declare a field that is a number or a schedule, from 0 to `high`. Read it with `value_at`."""
    allowed = fields.Number(0, high, above_low=above_zero)
    usual = default if isinstance(default, int | float) else min(high, 1.0)
    return fields.field(default, meaning, _Rates(NAMES, "at", allowed, usual, rises_from))


def is_scheduled(rate: Rate) -> bool:
    return not isinstance(rate, numbers.Real | np.ndarray | Array)


def value_at(rate: Any, count: ArrayLike | None) -> Array:
    """The rate on its `count`-th use, from 1."""
    return rate.at(count) if is_scheduled(rate) else rate


def saturating_increment(count: Array, by: ArrayLike = 1) -> Array:
    """A count that stops at 2³¹ − 1 rather than wrapping, so schedules stay monotone."""
    return jnp.minimum(count, LARGEST_COUNT - by) + by
