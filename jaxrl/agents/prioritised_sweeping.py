"""Prioritised sweeping: planning that works backwards from the values that have changed (Moore and Atkeson, 1993).

A pair is a state and an action, numbered state · actions + action. An entry of the model is a pair and one of its
outcomes, numbered alike.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.agents.action_values import ActionValues
from jaxrl.agents.model import Model
from jaxrl.core.arrays import divmod_of_natural
from jaxrl.core.experience import Observation, Transition
from jaxrl.rules.exploration import Exploration
from jaxrl.rules.priority_queue import PriorityQueue

_END = -1


class Predecessors(NamedTuple):
    """For each state, a linked list of the model's entries that lead to it.

    `following` has the next entry after each entry, and then the first entry of each state.
    """

    following: Array

    @classmethod
    def empty(cls, model: Model) -> "Predecessors":
        return cls(jnp.full(model.counts.size + len(model.counts), _END, jnp.int32))

    def first(self, state: Array) -> Array:
        return self.following[self._head(state)]

    def with_entry(self, entry: Array, state: Array) -> "Predecessors":
        return Predecessors(self.following.at[entry].set(self.first(state)).at[self._head(state)].set(entry))

    def without_entry(self, entry: Array, state: Array) -> "Predecessors":
        def comes_earlier(place: Array) -> Array:
            return (self.following[place] != entry) & (self.following[place] != _END)

        before = lax.while_loop(comes_earlier, lambda place: self.following[place], self._head(state))
        return Predecessors(self.following.at[before].set(self.following[entry]))

    def _head(self, state: Array) -> Array:
        return (len(self.following) - 1 - state).astype(jnp.int32)


class Sweeping(NamedTuple):
    """What prioritised sweeping keeps beside Q and the model.

    Attributes:
        queue: the pairs that wait for a backup.
        utilities: maxₐ Q(s, a), as it was last passed on to the predecessors of s, [state].
    """

    queue: PriorityQueue
    predecessors: Predecessors
    utilities: Array

    @classmethod
    def start(cls, q: ActionValues, model: Model, rule: Exploration) -> "Sweeping":
        states, actions, _ = model.counts.shape
        utilities = jax.vmap(lambda state: _utility(q, model.observation(q.actions, state), rule))(jnp.arange(states))
        return cls(PriorityQueue.empty(states * actions), Predecessors.empty(model), utilities)

    def linked(self, before: Model, step: Transition, outcome: Array) -> "Sweeping":
        """With the step's entry among the predecessors of its successor. `before` is the model without that step."""
        _, actions, outcomes = before.counts.shape
        place = step.obs.value, step.action, outcome
        entry = ((step.obs.value * actions + step.action) * outcomes + outcome).astype(jnp.int32)
        old_successor = before.successors[place]
        was_in_use = before.counts[place] > 0

        def link(lists: Predecessors) -> Predecessors:
            lists = lax.cond(
                was_in_use, lambda lists: lists.without_entry(entry, old_successor), lambda lists: lists, lists
            )
            return lists.with_entry(entry, step.next_obs.value)

        is_new = ~was_in_use | (old_successor != step.next_obs.value)
        return self._replace(predecessors=lax.cond(is_new, link, lambda lists: lists, self.predecessors))

    def queued(
        self, q: ActionValues, step: Transition, error: Array, rule: Exploration, threshold: float
    ) -> "Sweeping":
        """With the pair of a real step in the queue, by the size of its TD error. `q` has learned from that step."""
        # Optimism can wear off with no error at all.
        change = _utility(q, step.obs, rule) - self.utilities[step.obs.value]
        pair = step.obs.value * q.actions.size + step.action
        return self._replace(queue=_pushed(self.queue, pair, jnp.maximum(jnp.abs(error), jnp.abs(change)), threshold))


def _utility(q: ActionValues, obs: Observation, rule: Exploration) -> Array:
    return q.raised_if_optimistic(rule, obs).max()


def _pushed(queue: PriorityQueue, pair: Array, priority: Array, threshold: float) -> PriorityQueue:
    return queue.push(pair.astype(jnp.int32), jnp.where(priority > threshold, priority, 0))


class _Carry(NamedTuple):
    backups: Array
    q: ActionValues
    queue: PriorityQueue
    utilities: Array


def sweep(
    q: ActionValues, model: Model, sweeping: Sweeping, rule: Exploration, *, backups: int, threshold: float
) -> tuple[ActionValues, Sweeping]:
    """Up to so many times, back up the first pair in the queue, and queue each predecessor by its own error.

    Q(s, a) ← Σ P(s′ | s, a) · (R + γ maxₐ′ Q(s′, a′))
    """
    _, actions, outcomes = model.counts.shape
    predecessors = sweeping.predecessors

    def split(pair: Array) -> tuple[Observation, Array]:
        state, action = divmod_of_natural(pair, actions)
        return model.observation(q.actions, state), action

    def error_of(pair: Array, q: ActionValues, utilities: Array) -> Array:
        s, a = split(pair)
        return model.rows((s.value, a)).action_values(utilities) - q.value(s, a)

    def has_work(carry: _Carry) -> Array:
        return (carry.backups < backups) & ~carry.queue.is_empty

    def back_up(carry: _Carry) -> _Carry:
        pair, queue = carry.queue.pop()
        s, a = split(pair)
        q = carry.q.add(s, a, error_of(pair, carry.q, carry.utilities))
        utility = _utility(q, s, rule)
        first_entry = jnp.where(utility == carry.utilities[s.value], _END, predecessors.first(s.value))
        utilities = carry.utilities.at[s.value].set(utility)

        def queue_predecessor(carry: tuple[Array, PriorityQueue]) -> tuple[Array, PriorityQueue]:
            entry, queue = carry
            earlier_pair, _ = divmod_of_natural(entry, outcomes)
            priority = jnp.abs(error_of(earlier_pair, q, utilities))
            return predecessors.following[entry], _pushed(queue, earlier_pair, priority, threshold)

        _, queue = lax.while_loop(lambda carry: carry[0] != _END, queue_predecessor, (first_entry, queue))
        return _Carry(carry.backups + 1, q, queue, utilities)

    last = lax.while_loop(has_work, back_up, _Carry(jnp.zeros((), jnp.int32), q, sweeping.queue, sweeping.utilities))
    return last.q, Sweeping(last.queue, predecessors, last.utilities)
