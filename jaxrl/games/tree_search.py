"""Monte Carlo tree search from one position, guided by a policy and a value, by PUCT or by Gumbel's rule."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.games.batching import largest_in_batch

# From Danihelka and others (2022): c_visit, c_scale for a stretched Q, and the most actions that the root tries.
_VISIT_OFFSET = 50
_VALUE_SCALE = 0.1
_MOST_CONSIDERED = 16
_NO_NODE = -1


class Node(NamedTuple):
    """A state as the network sees it. `logits` are −∞ for illegal actions, and `value` is to the player to move."""

    state: Any
    logits: Array
    value: Array


class Edge(NamedTuple):
    """A move is worth `reward` + `weight` · V(successor). The weight is negative if the other player moves next."""

    reward: Array
    weight: Array


class Statistics(NamedTuple):
    """What is known at one node: the network's outputs, and each action's visits and total return, [action]."""

    logits: Array
    value: Array
    visits: Array
    totals: Array

    @property
    def q(self) -> Array:
        """0 for an action that has not been tried."""
        return self.totals / jnp.maximum(self.visits, 1)


class Result(NamedTuple):
    """The move to play, and the improved policy to learn from, [action]."""

    action: Array
    policy: Array
    root: Statistics


class Rule(Protocol):
    """How a search chooses actions."""

    def at_root(self, root: Statistics, simulation: Array) -> Array: ...

    def below_root(self, node: Statistics) -> Array: ...

    def result(self, root: Statistics) -> Result: ...


def _argmax(scores: Array) -> Array:
    """As `jnp.argmax`, which XLA does not vectorise on a CPU."""
    return jnp.min(jnp.where(scores == scores.max(), np.arange(len(scores), dtype=np.int32), len(scores) - 1))


class Puct(NamedTuple):
    """AlphaZero's rule (Silver and others, 2018): argmaxₐ Q(a) + c · P(a) · √N / (1 + N(a)).

    `root_prior` replaces P at the root. `noise` is Gumbel noise, with which the move is drawn in proportion to its
    visits, or zeros to take the most visited.
    """

    exploration: Any
    root_prior: Array
    noise: Array

    def _choose(self, node: Statistics, prior: Array) -> Array:
        bonus = self.exploration * prior * jnp.sqrt(1 + node.visits.sum()) / (1 + node.visits)
        # An action that has not been tried is taken to be worth what its node is.
        q = jnp.where(node.visits > 0, node.q, node.value)
        return _argmax(jnp.where(node.logits > -jnp.inf, q + bonus, -jnp.inf))

    def at_root(self, root: Statistics, simulation: Array) -> Array:
        return self._choose(root, self.root_prior)

    def below_root(self, node: Statistics) -> Array:
        return self._choose(node, jax.nn.softmax(node.logits))

    def result(self, root: Statistics) -> Result:
        return Result(_argmax(jnp.log(root.visits) + self.noise), root.visits / root.visits.sum(), root)


class Gumbel(NamedTuple):
    """Sequential halving over actions drawn without replacement (Danihelka and others, 2022).

    It improves on the network's policy however few the simulations. `noise` is Gumbel noise, or zeros.

    Q is divided by `value_range`, as in the paper's board games. With None it is stretched to a fixed range at each
    node, as in its Atari games, which limits how far a search can overrule the network.
    """

    noise: Array
    simulations: int
    value_range: float | None = None

    def _best_with(self, visits: Array, root: Statistics) -> Array:
        """Of the actions that have been visited so many times."""
        scores = self.noise + root.logits - root.logits.max() + self._scaled_q(root)
        return _argmax(jnp.where(root.visits == visits, scores, -jnp.inf))

    def at_root(self, root: Statistics, simulation: Array) -> Array:
        most = min(_MOST_CONSIDERED, len(root.logits))
        schedules = jnp.array([_halving_schedule(count, self.simulations) for count in range(most + 1)], float)
        considered = jnp.minimum(jnp.sum(root.logits > -jnp.inf), most)
        return self._best_with(schedules[considered, simulation], root)

    def below_root(self, node: Statistics) -> Array:
        """The action whose share of the visits is furthest below its probability under the improved policy."""
        shortfalls = self._improved_policy(node) - node.visits / (1 + node.visits.sum())
        return _argmax(jnp.where(node.logits > -jnp.inf, shortfalls, -jnp.inf))

    def result(self, root: Statistics) -> Result:
        return Result(self._best_with(root.visits.max(), root), self._improved_policy(root), root)

    def _improved_policy(self, node: Statistics) -> Array:
        return jax.nn.softmax(node.logits + self._scaled_q(node))

    def _scaled_q(self, node: Statistics) -> Array:
        """σ(Q)"""
        q = _completed_q(node)
        weight = _VISIT_OFFSET + node.visits.max()
        if self.value_range is not None:
            return weight * q / self.value_range
        return weight * _VALUE_SCALE * (q - q.min()) / jnp.maximum(q.max() - q.min(), 1e-8)


def _completed_q(node: Statistics) -> Array:
    """An action that has not been tried gets a mix of the node's value and the others' Q."""
    is_tried = node.visits > 0
    tiny = jnp.finfo(node.logits.dtype).tiny
    prior = jnp.where(is_tried, jnp.maximum(jax.nn.softmax(node.logits), tiny), 0)
    mean_q = jnp.sum(prior * node.q) / jnp.maximum(prior.sum(), tiny)
    visits = node.visits.sum()
    return jnp.where(is_tried, node.q, (node.value + visits * mean_q) / (1 + visits))


def _halving_schedule(actions: int, simulations: int) -> list[int]:
    """For each simulation, how many visits the action that it tries has had before."""
    if actions <= 1:
        return list(range(simulations))
    phases = math.ceil(math.log2(actions))
    schedule: list[int] = []
    visits = 0
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * actions))):
            schedule += [visits] * actions
            visits += 1
        actions = max(2, actions // 2)
    return schedule[:simulations]


class _Tree(NamedTuple):
    """Arrays are [node, ...]. Simulation i adds node i + 1.

    Attributes:
        edges, parents, actions: how each node is reached.
        children: [node, action].
        choices: the action that the next simulation will take at each node. It is worked out when the node changes, so
            that a descent has only to follow it.
    """

    states: Any
    statistics: Statistics
    edges: Edge
    parents: Array
    actions: Array
    children: Array
    choices: Array


def search(rule: Rule, root: Node, expand: Callable[[Any, Array], tuple[Node, Edge]], simulations: int) -> Result:
    """`expand(state, action)` makes a move. Where that ends the game, its edge has the weight 0."""

    def as_row(node: Node, edge: Edge, parent: Array, action: Array) -> _Tree:
        statistics = Statistics(node.logits, node.value, jnp.zeros_like(node.logits), jnp.zeros_like(node.logits))
        no_children = jnp.full(len(node.logits), _NO_NODE, jnp.int32)
        return _Tree(node.state, statistics, edge, parent, action, no_children, rule.below_root(statistics))

    def simulate(simulation: Array, tree: _Tree) -> _Tree:
        parent, action, depth = _descend(tree, rule.at_root(_at(tree.statistics, 0), simulation))
        node, edge = expand(_at(tree.states, parent), action)
        leaf = (simulation + 1).astype(jnp.int32)
        tree = _with_row(tree, leaf, as_row(node, edge, parent, action))
        # Nothing past the end of a game affects the values before it, so no later descent needs to go there.
        child = jnp.where(edge.weight == 0, _NO_NODE, leaf)
        tree = tree._replace(children=tree.children.at[parent, action].set(child, mode="promise_in_bounds"))
        return _back_up(rule, tree, leaf, node.value, depth)

    zero = jnp.zeros_like(root.value)
    first_row = as_row(root, Edge(zero, zero), jnp.int32(_NO_NODE), jnp.int32(0))
    tree = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (simulations + 1, *jnp.shape(leaf))), first_row)
    return rule.result(_at(lax.fori_loop(0, simulations, simulate, tree).statistics, 0))


def _with_row(tree: _Tree, index: Array, row: _Tree) -> _Tree:
    """A new node has no visits and no children, as its row already says. To write those would make XLA copy them."""
    written = jax.tree.map(lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0), tree, row)
    statistics = written.statistics._replace(visits=tree.statistics.visits, totals=tree.statistics.totals)
    return written._replace(statistics=statistics, children=tree.children)


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda rows: rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree)


def _descend(tree: _Tree, root_action: Array) -> tuple[Array, Array, Array]:
    """The first move on the chosen path that is not in the tree: its node, its action, and the length of the path."""

    def go_down(place: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, node, depth = place
        action = _at(tree.choices, node)
        return node, action, _at(tree.children, (node, action)), depth + 1

    start: tuple[Array, ...] = jnp.int32(0), root_action, _at(tree.children, (0, root_action)), jnp.int32(1)
    node, action, _, depth = lax.while_loop(lambda place: place[2] != _NO_NODE, go_down, start)
    return node, action, depth


def _back_up(rule: Rule, tree: _Tree, leaf: Array, leaf_value: Array, depth: Array) -> _Tree:
    """Add the leaf's value to each move on the path to it."""

    def go_up(level: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        visits, totals, choices, child, value = carry
        is_on_path = level < depth
        edge, parent, action = _at((tree.edges, tree.parents, tree.actions), child)
        parent = jnp.maximum(parent, 0)
        value = edge.reward + edge.weight * value
        node = _at(tree.statistics._replace(visits=visits, totals=totals), parent)
        is_taken = is_on_path & (np.arange(len(node.visits)) == action)
        node = node._replace(visits=node.visits + is_taken, totals=node.totals + jnp.where(is_taken, value, 0))
        rows = node.visits, node.totals, rule.below_root(node)
        updated = (
            array.at[parent].set(row, mode="promise_in_bounds", wrap_negative_indices=False)
            for array, row in zip((visits, totals, choices), rows, strict=True)
        )
        return *updated, parent, value

    first = tree.statistics.visits, tree.statistics.totals, tree.choices, leaf, leaf_value
    visits, totals, choices, *_ = lax.fori_loop(0, largest_in_batch(depth), go_up, first)
    return tree._replace(statistics=tree.statistics._replace(visits=visits, totals=totals), choices=choices)
