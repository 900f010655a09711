"""The sets that observations and actions come from. Spaces are static and hashable."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.structs import Constant, struct


def as_label(name: Any) -> str:
    """A tuple stands for a grid's cell."""
    return f"({','.join(map(str, name))})" if isinstance(name, tuple) else str(name)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The integers 0 to `size` − 1.

    Attributes:
        names: a label for each; without them the labels are the numbers.
        available: for actions, whether each may be taken, as [state, action]. None means always.
        coordinates: for states, their positions, as [state, axis].
    """

    size: int
    names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    available: Constant | None = None
    coordinates: Constant | None = None

    def __post_init__(self) -> None:
        if isinstance(self.size, jax.core.Tracer):
            raise InputError("The size of a space sets shapes, so declare the field that gives it with jaxrl.static().")
        object.__setattr__(self, "size", fields.Number(1, whole=True).accept("A space's size", self.size))
        _set_names(self)

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.size)))

    @property
    def example(self) -> Array:
        return jnp.zeros((), jnp.int32)

    def index(self, label: Any, kind: str) -> int:
        """The number of a label. `kind` says what it is, for the error."""
        label = as_label(label)
        if label not in self._numbers:
            raise unknown(kind, label, self.labels)
        return self._numbers[label]

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def __hash__(self) -> int:
        # A million names would be hashed at every call of a compiled function.
        return hash((self.size, self.available))

    def allowed(self, obs: Array) -> Array:
        """Which actions may be taken on seeing `obs`, as [action]."""
        return jnp.ones(self.size, bool) if self.available is None else self.available[obs]

    def clip_and_check(self, action: Array, obs: Array) -> tuple[Array, Array]:
        """The action to apply, and whether it was a legal one."""
        if jnp.shape(action) != () or not jnp.issubdtype(jnp.result_type(action), jnp.integer):
            raise InputError(f"An action must be one integer below {self.size}, not {_described(action)}.")
        applied = jnp.clip(action, 0, self.size - 1).astype(jnp.int32)
        return applied, (applied == action) & (True if self.available is None else self.available[obs, applied])


@dataclasses.dataclass(frozen=True)
class Box:
    """Real vectors, with a lower and an upper bound for each entry. Bounds may be infinite.

    Attributes:
        usual: a finite box in which observations usually lie, for scaling features. By default the bounds.
        cuts: for each entry, the points that divide it into intervals worth telling apart.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    usual: "Box | None" = dataclasses.field(default=None, repr=False)
    cuts: tuple[tuple[float, ...], ...] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in "low", "high":
            object.__setattr__(self, name, tuple(map(float, np.ravel(getattr(self, name)))))
        if len(self.low) != len(self.high) or not np.all(np.less_equal(self.low, self.high)):
            raise InputError(f"A box needs a low ≤ high for each entry, not {self.low} and {self.high}.")
        _set_names(self)

    @classmethod
    def unbounded(cls, size: int) -> "Box":
        return cls((-math.inf,) * size, (math.inf,) * size)

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{entry}" for entry in range(self.size))

    @property
    def example(self) -> Array:
        return jnp.zeros(self.size)

    @property
    def centre_and_reach(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle and half the width of each entry's usual range, or 0 and 1 where it has none."""
        if self.usual is not None:
            return self.usual.centre_and_reach
        # Libraries write an open end as the largest float32.
        bounded = (np.abs([self.low, self.high]).max(axis=0) < 1e30) & np.less(self.low, self.high)
        low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
        return (low + high) / 2, (high - low) / 2

    def normalise(self, value: Array) -> Array:
        """Map each entry's usual range on to −1 to 1."""
        centre, reach = self.centre_and_reach
        return (value - jnp.asarray(centre)) * jnp.asarray(1 / reach)

    def clip_and_check(self, action: Array, obs: Array) -> tuple[Array, Array]:
        """The action to apply, held to the bounds, and whether it was a legal one."""
        if jnp.shape(action) != (self.size,):
            raise InputError(f"An action must be a vector of {self.size} numbers, not {_described(action)}.")
        return jnp.clip(action, jnp.asarray(self.low), jnp.asarray(self.high)), jnp.all(jnp.isfinite(action))


def _set_names(space: "Space") -> None:
    if space.names is None:
        return
    names = tuple(space.names)
    if len(names) != space.size:
        raise InputError(f"A space of size {space.size:,} needs as many names, not {len(names):,}.")
    object.__setattr__(space, "names", names)


def _described(array: Array) -> str:
    return f"{jnp.result_type(array)} of shape {jnp.shape(array)}"


Space = Discrete | Box


@struct
class SpacesOnly:
    """Stands for a stored environment whose class is not at hand. Most policies need no more."""

    observation_space: Space = fields.data(static=True)
    action_space: Space = fields.data(static=True)
    time_limit: int = 1

    @classmethod
    def of(cls, env: Any) -> "SpacesOnly":
        return cls(env.observation_space, env.action_space, int(env.time_limit))

    def missing(self) -> InputError:
        return InputError(
            "This needs the environment's class as it was when the study was saved. Import its module before you load "
            "the study, or to use an edited class, pass it to load, as in load(folder, using=[...])."
        )


def discrete(space: Space, user: str, what: str = "actions") -> Discrete:
    """`space`, after checking that it is discrete, as `user` needs."""
    if not isinstance(space, Discrete):
        raise InputError(f"{user} needs discrete {what}, and this environment's are continuous.")
    return space
