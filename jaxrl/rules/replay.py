"""Experience replay: a ring of recent transitions, written in place."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Transition
from jaxrl.core.structs import as_arrays, shapes_of, struct
from jaxrl.core.training_only import Buffer, TrainingOnly
from jaxrl.rules import sampling
from jaxrl.rules.sum_tree import SumTree


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """How a transition is stored: the leaves of each type side by side in one row, so that a sample is few gathers."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, example: Transition) -> "RowLayout":
        leaves, structure = jax.tree.flatten(shapes_of(as_arrays(example)))
        return cls(structure, tuple(leaves))

    def pack(self, step: Transition) -> dict[str, Array]:
        """A row for each type, by the type's name."""
        values, structure = jax.tree.flatten(step)
        if structure != self.structure or [jnp.shape(value) for value in values] != [
            leaf.shape for leaf in self.leaves
        ]:
            raise InputError(
                f"This replay buffer was made for transitions like {jax.tree.unflatten(self.structure, self.leaves)}, "
                f"not {shapes_of(step)}. Give its example the same memory and extras."
            )
        pieces: dict[str, list[Array]] = {}
        for value, leaf in zip(values, self.leaves, strict=True):
            pieces.setdefault(leaf.dtype.name, []).append(jnp.ravel(value).astype(leaf.dtype))
        return {name: jnp.concatenate(of_one_type) for name, of_one_type in pieces.items()}

    def unpack(self, rows: dict[str, Array]) -> Transition:
        starts = dict.fromkeys(rows, 0)
        values = []
        for leaf in self.leaves:
            start = starts[leaf.dtype.name]
            end = starts[leaf.dtype.name] = start + math.prod(leaf.shape)
            values.append(rows[leaf.dtype.name][start:end].reshape(leaf.shape))
        return jax.tree.unflatten(self.structure, values)


class Priorities(NamedTuple):
    """A new transition gets the `highest` priority so far, so that it is soon drawn."""

    tree: SumTree
    highest: Array


@struct
class Replay:
    """The most recent transitions of several environments. Each leaf is stored in its own type.

    Attributes:
        rows: for each type, an array [time, environment, entry].
        written: the time at which the next transitions go.
        filled: how many times hold data.
        priorities: of each place, time · environments + environment, if it is prioritised.
    """

    rows: Buffer
    written: Array
    filled: Array
    layout: RowLayout = fields.static(None)
    priorities: TrainingOnly | None = None

    @classmethod
    def empty(cls, example: Transition, capacity: int, environments: int = 1, prioritised: bool = False) -> "Replay":
        """With room for `capacity` transitions like `example`, rounded down to a multiple of `environments`."""
        if capacity < environments:
            raise InputError(f"capacity must be at least environments, {environments}, not {capacity}.")
        layout = RowLayout.of(example)
        shape = capacity // environments, environments
        rows = {name: jnp.zeros((*shape, len(row)), row.dtype) for name, row in layout.pack(example).items()}
        zero = jnp.zeros((), jnp.int32)
        priorities = TrainingOnly(Priorities(SumTree.of_zeros(capacity), jnp.ones(()))) if prioritised else None
        return cls(Buffer(rows), zero, zero, layout, priorities)

    @property
    def _times_and_environments(self) -> tuple[int, int]:
        return jax.tree.leaves(self.rows)[0].shape[:2]

    @property
    def capacity(self) -> int:
        return math.prod(self._times_and_environments)

    @property
    def size(self) -> Array:
        """The transitions that it holds."""
        _, environments = self._times_and_environments
        return self.filled * environments

    def is_warm(self, step_number: Array, warm_up: ArrayLike) -> Array:
        """Whether learning may begin. A run that was resumed without its buffer has to fill it again."""
        return (step_number > warm_up) & (self.size >= jnp.minimum(warm_up, self.capacity))

    def add(self, steps: Transition) -> "Replay":
        """`steps` is a rollout, [time, environment], or with one environment a single transition."""
        times, environments = self._times_and_environments
        if jnp.ndim(steps.reward) == 0:
            steps = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None, None], steps)
        count = len(steps.reward)
        if steps.reward.shape[1:] != (environments,) or count > times:
            raise InputError(
                f"This replay buffer takes [time, environment] of at most [{times}, {environments}], "
                f"not {list(steps.reward.shape)}."
            )
        places = (self.written + jnp.arange(count, dtype=jnp.int32)) % times
        rows = jax.tree.map(
            lambda rows, new: rows.at[places].set(new, unique_indices=True, mode="promise_in_bounds"),
            self.rows.data,
            jax.vmap(jax.vmap(self.layout.pack))(steps),
        )
        written = (self.written + count) % times
        filled = jnp.minimum(self.filled + count, times)
        added = Replay(Buffer(rows), written, filled, self.layout, self.priorities)
        if self.priorities is None:
            return added
        new_places = jnp.ravel(places[:, None] * environments + jnp.arange(environments, dtype=jnp.int32)[None])
        return added.with_priorities(new_places, jnp.full(len(new_places), self.priorities.data.highest))

    def with_priorities(self, places: Array, priorities: Array) -> "Replay":
        assert self.priorities is not None
        tree, highest = self.priorities.data
        changed = Priorities(tree.with_weights(places, priorities), jnp.maximum(highest, priorities.max()))
        return dataclasses.replace(self, priorities=TrainingOnly(changed))

    def sample(self, key: Array, count: int, lookahead: int = 1) -> Transition:
        """`count` uniformly drawn transitions, each extended by up to `lookahead` − 1 that followed in its episode."""
        _, environments = self._times_and_environments
        age, environment = jnp.divmod(sampling.integers_below(key, count, self.size), environments)
        return self._transitions(age, environment, lookahead)

    def sample_by_priority(self, key: Array, count: int, lookahead: int = 1) -> tuple[Transition, Array, Array]:
        """As `sample`, in proportion to priority. Also their places, and how many times likelier each was for that."""
        assert self.priorities is not None
        times, environments = self._times_and_environments
        tree = self.priorities.data.tree
        places = tree.sample(key, count)
        time, environment = jnp.divmod(places, environments)
        batch = self._transitions((self.written - 1 - time) % times, environment, lookahead)
        return batch, places, tree.weights(places) / tree.total * self.size

    def _transitions(self, age: Array, environment: Array, lookahead: int) -> Transition:
        times, _ = self._times_and_environments
        # A study keeps NumPy arrays.
        stored = as_arrays(self.rows.data)

        def later_by(offset: int) -> Transition:
            time = (self.written - 1 - age + offset) % times
            rows = {name: array.at[time, environment].get(mode="promise_in_bounds") for name, array in stored.items()}
            # Without the barrier, a GPU fetches the rows again for each use.
            return jax.vmap(self.layout.unpack)(lax.optimization_barrier(rows))

        batch = later_by(0)
        for offset in range(1, lookahead):
            step = later_by(offset)
            extended = batch._replace(
                reward=batch.reward + batch.discount * step.reward,
                next_obs=step.next_obs,
                discount=batch.discount * step.discount,
                terminated=step.terminated,
                truncated=step.truncated,
            )
            can_extend = ~batch.ended & (offset <= age)
            batch = jax.vmap(optax.tree.where)(can_extend, extended, batch)
        return batch
