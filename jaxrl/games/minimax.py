"""Depth-limited minimax, in its negamax form, over many positions at once.

Positions differ widely in how many moves they have: a turn of backgammon can be played in 1 way or in 750. So the legal
moves of all the positions are put in one list, which is worked through in blocks. No move is ever left out, and the
work follows the number of legal moves and not of actions.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.games import bits
from jaxrl.games.batching import largest_in_batch, pooled
from jaxrl.interface.game import Game, Position

_MOVES_FOR_EACH_POSITION = 4
_SMALLEST_BLOCK = 16
_LARGEST_BLOCK = 512


class Evaluation(Protocol):
    """A pytree that gives each state's value to the player to move, [batch]."""

    def __call__(self, game: Game, states: Any) -> Array: ...


class _Search(NamedTuple):
    game: Game
    evaluation: Evaluation
    discount: Any


class _Nodes(NamedTuple):
    """Positions, each with the key for any chance in its moves."""

    states: Any
    moves_left: Array
    keys: Array


class _MoveList(NamedTuple):
    """The true entries of flags [position, action], in order, found by counting bits."""

    words: Array
    ends: Array  # the true entries up to the end of each word
    words_per_position: int

    @classmethod
    def of(cls, flags: Array) -> "_MoveList":
        words = [bits.as_word(flags[:, first : first + 32]) for first in range(0, flags.shape[1], 32)]
        in_order = jnp.stack(words, axis=1).ravel()
        return cls(in_order, jnp.cumsum(bits.count(in_order)), len(words))

    @property
    def size(self) -> Array:
        return self.ends[-1]

    def at(self, numbers: Array) -> tuple[Array, Array]:
        """The position and the action of each. A number past the end gives the last move."""
        numbers = jnp.clip(numbers, 0, jnp.maximum(self.size - 1, 0))
        word_numbers = jnp.searchsorted(self.ends[:-1], numbers, side="right", method="scan_unrolled")
        words = _take(self.words, word_numbers)
        rank = numbers - _take(self.ends, word_numbers) + bits.count(words)
        positions, word_in_position = jnp.divmod(word_numbers, self.words_per_position)
        return positions, 32 * word_in_position + bits.place_of_nth(words, rank)


def action_values(
    game: Game, evaluation: Evaluation, key: Array, position: Position, depth: int, discount: Any
) -> Array:
    """Each move's value to the player who makes it, [action], and −∞ for one that is illegal or need not be tried.

        Q(s, a) = r ± γ V(s′),    V(s) = maxₐ Q(s, a)

    The sign is + if the same player moves again. After `depth` moves, V is the evaluation, once the state is settled.
    """
    root = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], _Nodes(*position, key))
    return pooled(functools.partial(_root_values, depth))(_Search(game, evaluation, discount), root)[0]


def _root_values(depth: int, search: _Search, roots: _Nodes) -> Array:
    return _backed_up(search, roots, jax.vmap(search.game.legal)(roots.states), depth, by_action=True)


def _backed_up(search: _Search, nodes: _Nodes, to_try: Array, depth: int, by_action: bool = False) -> Array:
    """The best value of the moves `to_try`, [position], or `by_action` each move's, [position, action]."""
    game = search.game
    moves = _MoveList.of(to_try)
    growth = _MOVES_FOR_EACH_POSITION if depth > 0 else 1
    block_size = min(max(growth * len(to_try), _SMALLEST_BLOCK), _LARGEST_BLOCK)

    def add_block(block: Array, best: Array) -> Array:
        numbers = block * block_size + jnp.arange(block_size, dtype=jnp.int32)
        is_move = numbers < moves.size
        positions, actions = moves.at(numbers)
        states, moves_left, keys = jax.tree.map(lambda leaf: _take(leaf, positions), nodes)
        successors, rewards, terminated = jax.vmap(game.step)(keys, states, actions)
        following = Position(states, moves_left).after_move(successors)
        has_ended = jnp.logical_or(terminated, following.is_out_of_time)
        later = _values(search, _Nodes(*following, keys), is_move & ~has_ended, depth - 1)
        moves_again = jax.vmap(game.player)(successors) == jax.vmap(game.player)(states)
        discounted = jnp.where(jnp.isfinite(later), search.discount * later, later)
        values = rewards + jnp.where(has_ended, 0, jnp.where(moves_again, discounted, -discounted))
        places = (positions, actions) if by_action else positions
        return best.at[places].max(jnp.where(is_move, values, -jnp.inf).astype(best.dtype), mode="drop")

    blocks = largest_in_batch(-(-moves.size // block_size))
    return lax.fori_loop(0, blocks, add_block, jnp.full(to_try.shape if by_action else len(to_try), -jnp.inf, float))


def _values(search: _Search, nodes: _Nodes, is_wanted: Array, depth: int) -> Array:
    """V, [position], where it is wanted. Past the depth of the search, `depth` goes on falling below 0."""
    game = search.game
    if depth > 0:
        return _backed_up(search, nodes, is_wanted[:, None] & jax.vmap(game.legal)(nodes.states), depth)
    estimates = search.evaluation(game, nodes.states)
    if -depth == game.settling_moves:
        return estimates
    goes_on = is_wanted & ~jax.vmap(game.is_settled)(nodes.states)
    to_try = goes_on[:, None] & jax.vmap(game.continuations)(nodes.states)
    return jnp.where(goes_on, _backed_up(search, nodes, to_try, depth), estimates)


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds")
