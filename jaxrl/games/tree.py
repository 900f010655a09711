"""Every position of a small game, found by playing every move."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import distinct_rows
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.structs import as_arrays, is_traced
from jaxrl.games import inspection
from jaxrl.games.observation_table import ObservationIndex, as_words
from jaxrl.interface.episodes import cast_like
from jaxrl.interface.game import Game

MOST_POSITIONS = 100_000
MOST_MOVES = 200
_BLOCK = 1024


class Unsolvable(InputError):
    """The game has no exact answers, for the reason given."""


class Level(NamedTuple):
    """The positions after a certain number of moves. Arrays are [position] or [position, action].

    Attributes:
        payoffs: what each move pays to player 0.
        children: its successor in the next level. If it has none, the number of positions there.
        rows: each position's row in the tree's `index` of observations.
        information_sets: numbers, within this level, that are equal for positions that their player cannot tell apart.
    """

    players: np.ndarray
    legal: np.ndarray
    payoffs: np.ndarray
    children: np.ndarray
    rows: np.ndarray
    information_sets: np.ndarray

    @property
    def signs(self) -> np.ndarray:
        """1 where player 0 is to move, and −1 elsewhere."""
        return 1 - 2 * self.players


@dataclasses.dataclass(frozen=True, eq=False)
class GameTree:
    """It is static, and compares by content. With perfect information, paths that reach one state are joined.

    Attributes:
        start: the probability of each position of the first level.
        states: those of all the positions, level after level.
    """

    levels: tuple[Level, ...]
    start: np.ndarray
    states: Any
    index: ObservationIndex
    hides_information: bool

    @functools.cached_property
    def _content(self) -> str:
        return hash_of(jax.tree.leaves((self.levels, self.start, self.states, self.index, self.hides_information)))

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GameTree) and self._content == other._content

    def by_level(self, array: Any) -> list[Any]:
        """From [position, ...], over all the positions."""
        ends = np.cumsum([len(level.players) for level in self.levels]).tolist()
        return [array[first:end] for first, end in zip([0, *ends], ends, strict=False)]

    @functools.cached_property
    def whole(self) -> Level:
        """The levels, end to end."""
        return Level(*map(np.concatenate, zip(*self.levels, strict=True)))

    @functools.cached_property
    def onward_moves(self) -> list[tuple[np.ndarray, ...]]:
        """For each level but the last, the positions and the actions of the moves that do not end the game."""
        return [np.nonzero(level.children < len(after.players)) for level, after in itertools.pairwise(self.levels)]

    def require_observations_to_show_the_player(self, user: str) -> None:
        """A policy gets only an observation. With perfect information, that is enough whoever is to move."""
        pairs = np.unique([self.whole.rows, self.whole.players], axis=1)
        if self.hides_information and pairs.shape[1] > len(self.index.hashes):
            raise InputError(f"{user} needs observe() to show which player is to move. Add that to the observation.")


def tree_of(game: Game) -> GameTree:
    """Raises `Unsolvable` if the game is not a small one."""
    if is_traced(game):
        raise Unsolvable(f"{game.class_name} cannot be solved under jit or vmap.")
    tree = _tree_or_reason(game)
    if isinstance(tree, str):
        raise Unsolvable(f"{game.class_name} cannot be solved exactly: {tree}.")
    return tree


@cleared_with_programs
@functools.lru_cache(maxsize=64)
def _tree_or_reason(game: Game) -> GameTree | str:
    """The reason is returned and not raised, so that the cache keeps it."""
    try:
        with jax.core.eval_context():
            return _enumerated(game)
    except Unsolvable as reason:
        return str(reason)


class _Expansion(NamedTuple):
    """Of positions, [position], and of each action there, [position, action]."""

    players: Any
    words: Any
    legal: Any
    successors: Any
    rewards: Any
    terminated: Any


@jax.jit
def _expand_block(game: Game, states: Any) -> _Expansion:
    def expand(state: Any) -> _Expansion:
        def move(action: Array) -> tuple[Any, Array, Array]:
            successor, reward, terminated = game.step(jax.random.key(0), state, action)
            return cast_like(state, successor, "step", "reset"), jnp.asarray(reward), jnp.asarray(terminated, bool)

        player = jnp.asarray(game.player(state), jnp.int32)
        moves = jax.vmap(move)(jnp.arange(game.moves.size, dtype=jnp.int32))
        return _Expansion(player, as_words(game.observe(state)), game.legal(state), *moves)

    return jax.vmap(expand)(states)


def _expand(game: Game, states: Any, count: int) -> _Expansion:
    """In blocks of one size, so that one program serves every level."""
    blocks = []
    for first in range(0, count, _BLOCK):
        rows = np.minimum(first + np.arange(_BLOCK), count - 1)
        blocks.append(_expand_block(game, _take(states, rows)))
    return _take(_joined(blocks), slice(count))


def _take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree)


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _first_level(game: Game) -> tuple[Any, np.ndarray]:
    if (listed := game.starts()) is not None:
        states, probabilities = listed
        return as_arrays(states), np.asarray(probabilities, float)
    if inspection.has_random_start(game):
        raise Unsolvable("reset() draws random numbers, and there is no starts() to list its results")
    return _take(as_arrays(game.reset(jax.random.key(0))), None), np.ones(1)


def _enumerated(game: Game) -> GameTree:
    too_large = Unsolvable(f"it has over {MOST_POSITIONS:,} positions")
    if game.is_too_large_to_solve:
        raise too_large
    if inspection.has_random_steps(game):
        raise Unsolvable("step() draws random numbers. Make all the draws in reset(), and list them in starts()")
    hides_information = inspection.hides_information(game)
    states, start = _first_level(game)
    count = len(start)
    all_states = []
    words: list[np.ndarray] = []
    levels: list[tuple[np.ndarray, ...]] = []
    while count:
        if count + sum(len(each) for each in words) > MOST_POSITIONS:
            raise too_large
        if len(levels) == game.time_limit:
            raise Unsolvable(f"a game can reach its time_limit of {len(levels)} moves, and step() has not ended it")
        if len(levels) == MOST_MOVES:
            raise Unsolvable(f"a game can go on for more than {MOST_MOVES} moves")
        expansion = _expand(game, states, count)
        if not expansion.legal.any(axis=1).all():
            raise Unsolvable("legal() allows no move in some state that is not terminal")
        all_states.append(states)
        words.append(expansion.words)
        goes_on = expansion.legal & ~expansion.terminated
        states = _take(expansion.successors, goes_on)
        kept = numbers = np.arange(goes_on.sum())
        if len(kept) and not hides_information:
            kept, numbers = distinct_rows(jax.tree.leaves(states), len(kept))
        states = _take(states, kept)
        count = len(kept)
        children = np.full(goes_on.shape, count, np.int32)
        children[goes_on] = numbers
        payoffs = np.where(expansion.legal, expansion.rewards, 0) * (1.0 - 2 * expansion.players[:, None])
        levels.append((expansion.players, expansion.legal, payoffs, children))

    index, rows = ObservationIndex.of(np.concatenate(words))
    rows_by_level = np.split(rows.astype(np.int32), np.cumsum(list(map(len, words)))[:-1])
    complete = []
    for (players, legal, payoffs, children), rows in zip(levels, rows_by_level, strict=True):
        _, information_sets = np.unique(2 * rows + players, return_inverse=True)
        complete.append(Level(players, legal, payoffs, children, rows, information_sets.astype(np.int32)))
    tree = GameTree(tuple(complete), start, _joined(all_states), index, hides_information)
    if hides_information:
        _require_perfect_recall(tree)
    return tree


def sequences(tree: GameTree) -> tuple[np.ndarray, np.ndarray]:
    """With hidden information: each position's information set, and the last move of each player before it.

    They are [position] and [position, player]. A move's number is 1 + information set · actions + action, or 0.
    """
    information_sets = np.unique(2 * tree.whole.rows + tree.whole.players, return_inverse=True)[1]
    last_moves = [np.zeros((len(tree.start), 2), int)]
    by_level = zip(tree.levels, tree.onward_moves, tree.by_level(information_sets), strict=False)
    for level, (positions, actions), sets in by_level:
        inherited = last_moves[-1][positions]
        move = 1 + sets[positions] * level.legal.shape[1] + actions
        inherited[np.arange(len(positions)), level.players[positions]] = move
        last_moves.append(inherited)
    return information_sets, np.concatenate(last_moves)


def _require_perfect_recall(tree: GameTree) -> None:
    """Best responses and CFR need all the positions of an information set to share their player's past, and a level."""
    information_sets, last_moves = sequences(tree)
    own_last_moves = last_moves[np.arange(len(last_moves)), tree.whole.players]
    depths = np.repeat(np.arange(len(tree.levels)), [len(level.players) for level in tree.levels])
    if np.unique([information_sets, own_last_moves, depths], axis=1).shape[1] > information_sets.max() + 1:
        raise Unsolvable(
            "it hides information, so observe() must show all that the player has seen and done, "
            "and how many moves have been made"
        )
