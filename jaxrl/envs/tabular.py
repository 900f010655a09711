"""Any finite decision problem, from its transitions."""

import collections
import dataclasses
from collections.abc import Callable, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete, all_if_none, as_label
from jaxrl.core.structs import is_traced, struct
from jaxrl.envs.matrices import columns_of
from jaxrl.envs.packing import Rows, Starts, pack
from jaxrl.interface.environment import Environment


@struct
class Tabular(Environment):
    """A finite problem given by its transitions. Make one with `from_rows` or `from_arrays`."""

    model: MDP = fields.data()
    starts: Starts = fields.data()
    observation_space: Discrete = fields.data(static=True)
    action_space: Discrete = fields.data(static=True)
    start: str | None = fields.static(None, "The state to start in, in place of the table's.", fields.Text())
    discount: float = fields.discount(1.0)
    time_limit: int = fields.time_limit(1000)

    @classmethod
    def from_rows(
        cls,
        state: Any,
        action: Any,
        next_state: Any,
        probability: Any,
        reward: Any,
        terminated: Any = False,
        *,
        states: Sequence[str] | int | None = None,
        actions: Sequence[str] | int | None = None,
        start_probabilities: Any = None,
        place: Callable[[int], str] = "Row {}".format,
        **settings: Any,
    ) -> "Tabular":
        """From columns of equal length, in which states and actions are numbers from 0.

        A state with no rows is terminal, and an action that a state does not list is unavailable there.

        Args:
            states, actions: their labels, or how many there are.
            start_probabilities: [state]. By default episodes start in the first row's state.
            place: how an error names a row.
        """
        rows = Rows.checked(state, action, next_state, probability, reward, terminated, place)
        state_space = _space(states, max(rows.state.max(), rows.next_state.max()), "state")
        action_space = _space(actions, rows.action.max(), "action")
        model = pack(rows, state_space, action_space, start_probabilities, place)
        available = all_if_none(np.array(model.available[: state_space.size]))
        if not available.all():
            action_space = Discrete(action_space.size, action_space.names, available)
        return cls(model, Starts.of(model.start), state_space, action_space, **settings)

    @classmethod
    def from_arrays(cls, transitions: Any, rewards: Any, **options: Any) -> "Tabular":
        """From pymdptoolbox's layout, dense or sparse. `options` are those of `from_rows`.

        Args:
            transitions: P, a [state, next state] matrix for each action. A row of zeros is an unavailable action.
            rewards: R, as [state], [state, action], or a [state, next state] matrix for each action. A reward of −∞
                makes its action unavailable.
        """
        columns, (states, actions) = columns_of(transitions, rewards)
        options = {"states": states, "actions": actions} | options
        return cls.from_rows(*columns, place=lambda row: f"P[{columns[1][row]}], row {columns[0][row]}", **options)

    def __check_init__(self) -> None:
        if self.start is not None:
            state = self.observation_space.index(self.start, "start")
            if not is_traced(self.model) and not np.any(self.model.probabilities[state] > 0):
                raise InputError(f"start={self.start} is a terminal state: it has no actions.")

    def mdp(self) -> MDP:
        model = jax.tree.map(jnp.asarray, self.model)
        start = model.start
        if self.start is not None:
            start = jnp.zeros_like(start).at[self.observation_space.index(self.start, "start")].set(1)
        return dataclasses.replace(model, start=start, discount=self.discount)

    def reset(self, key: Array) -> Array:
        if self.start is not None:
            return jnp.int32(self.observation_space.index(self.start, "start"))
        return self.starts.sample(key)

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        model = self.mdp()

        def draw(key: Array, state: Array, action: Array | int) -> Outcome:
            entry = state, action, Categorical(model.probabilities[state, action]).sample(key)
            return Outcome(model.successors[entry], model.rewards[entry], model.terminated[entry])

        outcome = draw(key, state, action)
        # An action with very many outcomes leads to them through inner states, which no agent sees.
        for level in range(model.depth):
            is_inner = outcome.state >= self.observation_space.size
            onward = draw(jax.random.fold_in(key, level), outcome.state, 0)
            outcome = optax.tree.where(is_inner, onward, outcome)
        return outcome

    def observe(self, state: Array) -> Array:
        return state


def _space(given: Sequence[str] | int | None, highest: Any, kind: str) -> Discrete:
    if given is None:
        return Discrete(highest + 1)
    if isinstance(given, Sized) and not (isinstance(given, np.ndarray | Array) and given.ndim == 0):
        space = Discrete(len(given), tuple(map(as_label, given)))
        if len(set(space.labels)) < space.size:
            repeated = collections.Counter(space.labels).most_common(1)[0][0]
            raise InputError(f"Two {kind}s have the label {repeated!r}.")
    else:
        space = Discrete(fields.Number(1, whole=True).accept(f"{kind}s", given))
    if highest >= space.size:
        raise InputError(f"There is a {kind} numbered {highest}, but only {space.size} {kind}s.")
    return space
