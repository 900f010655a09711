"""The sets that observations and actions come from. Spaces are static and hashable."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrl.core import fields
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.structs import Constant

# Libraries write an open end as the largest float32.
_LARGEST_BOUND = 1e30


def as_label(name: Any) -> str:
    """A tuple stands for a grid's cell."""
    return f"({','.join(map(str, name))})" if isinstance(name, tuple) else str(name)


@dataclasses.dataclass(frozen=True, init=False)
class Discrete:
    """The integers 0 to `size` − 1.

    Attributes:
        names: a label for each; without them the labels are the numbers.
        available: for actions, a fixed mask of the legal ones: [state, action], or [action] for all states alike.
        coordinates: for states, their positions, as [state, axis].
    """

    size: int
    names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    available: Constant | None = None
    coordinates: Constant | None = None

    def __init__(
        self, size: int, names: Sequence[str] | None = None, available: Any = None, coordinates: Any = None
    ) -> None:
        if isinstance(size, jax.core.Tracer):
            raise InputError("The size of a space sets shapes, so declare the field that gives it with jaxrl.static().")
        size = fields.Number(1, whole=True).accept("A space's size", size)
        if not isinstance(coordinates, Constant | None):
            coordinates = Constant(np.asarray(coordinates, np.float32))
        _set_fields(
            self,
            size=size,
            names=_checked_names(names, size),
            available=_checked_mask(available, size),
            coordinates=coordinates,
        )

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

    def fixed_mask(self, obs: Any) -> Array | None:
        """The row of `available` for an observation, [action], or None if there is no mask."""
        if self.available is None:
            return None
        return self.available[obs if self.available.array.ndim == 2 else ...]

    def allowed(self, obs: Any) -> Array:
        """Which actions the fixed mask allows on seeing `obs`, [action]."""
        mask = self.fixed_mask(obs)
        return jnp.ones(self.size, bool) if mask is None else mask

    def encode(self, value: Array, rescale: bool = False) -> Array:
        """As a network's input: one-hot."""
        return jax.nn.one_hot(value, self.size)

    def clip_and_check(self, action: Array, legal: Array | None) -> tuple[Array, Array]:
        """The action to apply, and whether it was a legal one."""
        if jnp.shape(action) != () or not jnp.issubdtype(jnp.result_type(action), jnp.integer):
            raise InputError(f"An action must be one integer below {self.size}, not {described(action)}.")
        applied = jnp.clip(action, 0, self.size - 1).astype(jnp.int32)
        in_range = applied == action
        return applied, in_range if legal is None else in_range & legal[applied]


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """Arrays of one shape and type, with a lower and an upper bound for each entry. Bounds may be infinite.

    `Box(low, high)` has the shape of its bounds, and `Box(0, 255, shape=(84, 84, 3), dtype=np.uint8)` holds images.
    Entries are floats, unless `dtype` is given or the bounds are arrays of booleans or of 8- or 16-bit integers.

    Attributes:
        low, high: the bounds, flattened.
        usual: a finite box in which observations usually lie, for scaling features. By default the bounds.
        cuts: for each entry, the points that divide it into intervals worth telling apart.
        dimensions: the shape, or None for a vector.
        type_name: NumPy's name for the entries' type, or None for JAX's default float.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    usual: "Box | None" = dataclasses.field(default=None, repr=False)
    cuts: tuple[tuple[float, ...], ...] | None = dataclasses.field(default=None, repr=False)
    dimensions: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
    type_name: str | None = dataclasses.field(default=None, repr=False)

    def __init__(
        self,
        low: Any,
        high: Any,
        names: Sequence[str] | None = None,
        usual: "Box | None" = None,
        cuts: tuple[tuple[float, ...], ...] | None = None,
        *,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if names is not None and not all(isinstance(name, str) for name in names):
            raise InputError(f"A box's names must be text, not {names}. Give a shape as shape={names}.")
        lows, highs = _broadcast_bounds(low, high, shape)
        _set_fields(
            self,
            low=tuple(lows.ravel().tolist()),
            high=tuple(highs.ravel().tolist()),
            names=_checked_names(names, lows.size),
            usual=usual,
            cuts=cuts,
            dimensions=None if lows.ndim == 1 else lows.shape,
            type_name=_type_name(dtype, low, high),
        )

    @classmethod
    def unbounded(cls, shape: int | Sequence[int]) -> "Box":
        return cls(-math.inf, math.inf, shape=shape)

    def __hash__(self) -> int:
        # An image's bounds would be hashed at every call of a compiled function.
        return hash((self.shape, self.type_name, self.low[:1], self.high[:1]))

    def __repr__(self) -> str:
        if self.is_float_vector:
            return f"Box(low={self.low}, high={self.high})"
        return f"Box({min(self.low):g}, {max(self.high):g}, shape={self.shape}, dtype={self.dtype})"

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.low)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,) if self.dimensions is None else self.dimensions

    @property
    def dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(jnp.dtype(self.type_name or float))

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_float_vector(self) -> bool:
        return self.is_float and self.dimensions is None

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{entry}" for entry in range(self.size))

    @property
    def example(self) -> Array:
        return jnp.zeros(self.shape, self.dtype)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high`, in the box's shape."""
        return np.reshape(self.low, self.shape), np.reshape(self.high, self.shape)

    @property
    def centre_and_half_width(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each entry's usual range, or 0 and 1 where it has none."""
        if self.usual is not None:
            return self.usual.centre_and_half_width
        low, high = self.bounds
        is_bounded = self.has_finite_range & (low < high)
        low = np.where(is_bounded, low, -1)
        high = np.where(is_bounded, high, 1)
        return (low + high) / 2, (high - low) / 2

    @property
    def has_finite_range(self) -> np.ndarray:
        """A flag for each entry."""
        low, high = self.bounds
        return np.maximum(np.abs(low), np.abs(high)) < _LARGEST_BOUND

    def normalise(self, value: Array) -> Array:
        """Map each entry's usual range on to −1 to 1."""
        centre, half_width = self.centre_and_half_width
        return (value - jnp.asarray(centre)) * jnp.asarray(1 / half_width)

    def encode(self, value: Array, rescale: bool = False) -> Array:
        """As a network's input: floats. Whole numbers, such as an image's 0 to 255, are always normalised."""
        if rescale or jnp.issubdtype(self.dtype, jnp.integer):
            return self.normalise(value)
        return jnp.asarray(value, float)

    def clip_and_check(self, action: Array, legal: Array | None = None) -> tuple[Array, Array]:
        """The action to apply, held to the bounds, and whether it was a legal one."""
        if jnp.shape(action) != self.shape:
            wanted = f"a vector of {self.size} numbers" if self.dimensions is None else f"of shape {self.shape}"
            raise InputError(f"An action must be {wanted}, not {described(action)}.")
        low, high = self.bounds
        return jnp.clip(action, jnp.asarray(low), jnp.asarray(high)), jnp.all(jnp.isfinite(action))


@dataclasses.dataclass(frozen=True, init=False)
class Dict(Mapping[str, "Space"]):
    """Observations that are dicts, with a space for each key. An environment may give a plain dict in its place."""

    spaces: tuple[tuple[str, "Space"], ...]

    def __init__(self, spaces: Mapping[str, Any]) -> None:
        if not spaces or not all(isinstance(key, str) for key in spaces):
            raise InputError("A dict of spaces needs at least one key, and its keys must be text.")
        # JAX orders a dict's entries by key too.
        _set_fields(self, spaces=tuple((key, as_space(spaces[key], repr(key))) for key in sorted(spaces)))

    def __getitem__(self, key: str) -> "Space":
        return dict(self.spaces)[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self.spaces)

    def __len__(self) -> int:
        return len(self.spaces)

    @property
    def size(self) -> int:
        """The number of entries in an encoded observation."""
        return sum(space.size for space in self.values())

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"{key}.{label}" for key, space in self.spaces for label in space.labels)

    @property
    def example(self) -> dict[str, Any]:
        return {key: space.example for key, space in self.spaces}

    def encode(self, value: Mapping[str, Any], rescale: bool = False) -> dict[str, Any]:
        """As a network's input: a dict of arrays of floats."""
        return {key: space.encode(value[key], rescale) for key, space in self.spaces}


Space = Discrete | Box | Dict
ActionSpace = Discrete | Box


def as_space(given: object, name: str) -> Space:
    if isinstance(given, Space):
        return given
    if isinstance(given, Mapping):
        return Dict(given)
    raise InputError(f"{name} must be a jaxrl.Discrete, a jaxrl.Box or a dict of them, not {given!r}.")


def leaf_spaces(space: Space) -> list[Discrete | Box]:
    """In the order of an observation's leaves."""
    if isinstance(space, Dict):
        return [leaf for part in space.values() for leaf in leaf_spaces(part)]
    return [space]


def as_vector(space: Space, value: Any, rescale: bool) -> Array:
    """An observation's encoded entries, end to end, [space.size]."""
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(space.encode(value, rescale))])


def conformed(space: Space, value: Any, name: str = "observe()") -> Any:
    """An observation as arrays of its space's types. Raises `InputError` if it has another form."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or value.keys() != space.keys():
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise InputError(f"{name} must give a dict with the keys {list(space)}, not {found}.")
        return {key: conformed(part, value[key], f"For {key!r}, {name}") for key, part in space.items()}
    if isinstance(value, Mapping):
        raise InputError(f"{name} gives a dict, so its observation_space must be a dict of spaces.")
    array = jnp.asarray(value)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if isinstance(space, Discrete):
        if array.shape != () or is_float:
            raise InputError(f"{name} must give one integer, not {described(array)}.")
        return array if jnp.issubdtype(array.dtype, jnp.signedinteger) else array.astype(jnp.int32)
    if array.shape != space.shape or (is_float and not space.is_float):
        raise InputError(f"{name} must give {space.dtype} of shape {space.shape}, not {described(array)}.")
    return array if space.type_name is None else array.astype(space.dtype)


def is_representable(space: Space, observed: Any) -> Array | bool:
    """Whether what `observe` gave survives use as an index, which would be clamped, or a cast, which would wrap."""
    if isinstance(space, Dict):
        return functools.reduce(operator.and_, (is_representable(part, observed[key]) for key, part in space.items()))
    array = jnp.asarray(observed)
    if isinstance(space, Discrete):
        return (array >= 0) & (array < space.size)
    if space.is_float or array.dtype == space.dtype:
        return True
    return jnp.all(array.astype(space.dtype) == array)


def have_same_meaning(first: Space, second: Space) -> bool:
    """Whether values of one stand for the same things in the other. Bounds and masks may differ."""
    if type(first) is not type(second) or first.labels != second.labels:
        return False
    forms = (jax.tree.map(described, space.example) for space in (first, second))
    return next(forms) == next(forms)


def discrete(space: Space, user: str, what: str = "actions") -> Discrete:
    """`space`, after checking that it is discrete, as `user` needs."""
    if not isinstance(space, Discrete):
        kind = "dicts" if isinstance(space, Dict) else "continuous"
        raise InputError(f"{user} needs discrete {what}, and this environment's are {kind}.")
    return space


def described(array: Any) -> str:
    return f"{jnp.result_type(array)} of shape {jnp.shape(array)}"


def _set_fields(space: object, **values: Any) -> None:
    """For the constructor of a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(space, name, value)


def _checked_names(names: Sequence[str] | None, size: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if len(names := tuple(names)) != size:
        raise InputError(f"A space of size {size:,} needs as many names, not {len(names):,}.")
    return names


def _checked_mask(available: Any, actions: int) -> Constant | None:
    if isinstance(available, Constant | None):
        return available
    if isinstance(available, jax.core.Tracer):
        raise InputError("available must be a NumPy array. For a mask that depends on fields, write legal(state).")
    mask = np.asarray(available)
    if mask.ndim not in (1, 2) or mask.shape[-1] != actions or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"available must be booleans of shape [state, {actions}] or [{actions}], "
            f"not {mask.dtype} of shape {mask.shape}."
        )
    if not mask.any():
        raise InputError("available allows no action at all.")
    return Constant(all_if_none(mask.astype(bool)))


def has_fixed_mask(actions: ActionSpace) -> TypeGuard[Discrete]:
    return isinstance(actions, Discrete) and actions.available is not None


def all_if_none(legal: Any) -> Any:
    """A mask, [..., action], that allows every action where it allowed none, which is in terminal states.

    Learners take a maximum over the actions there too, before the discount of 0 removes it, and 0 · −∞ is NaN.
    """
    return legal | ~legal.any(axis=-1, keepdims=True)


def _broadcast_bounds(low: Any, high: Any, shape: int | Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        if shape is None:
            shape = np.broadcast_shapes(np.shape(low), np.shape(high)) or (1,)
        lows = np.broadcast_to(np.asarray(low, float), shape)
        highs = np.broadcast_to(np.asarray(high, float), shape)
    except ValueError:
        raise InputError(f"A box needs a low ≤ high for each entry of its shape, not {low} and {high}.") from None
    if not np.all(lows <= highs):
        raise InputError(f"A box needs a low ≤ high for each entry, not {low} and {high}.")
    return lows, highs


def _type_name(dtype: DTypeLike | None, low: Any, high: Any) -> str | None:
    if dtype is None:
        # Nobody writes bounds in a narrow integer type by accident, but Python's integers often stand for floats.
        of_bounds = np.result_type(np.asarray(low), np.asarray(high))
        is_narrow = of_bounds.kind in "biu" and of_bounds.itemsize <= 2
        return of_bounds.name if is_narrow else None
    name = jnp.dtype(dtype).name
    return None if name in ("float32", "float64") else name
