"""Checks of the games' rules that take too long for a test: published move counts, and gnubg-nn's plays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxrl as rl
from bench import judges
from bench.timing import Row
from jaxrl.games import backgammon

_BLOCK = 8192
# The ways to play the first turns. Connect Four's and Othello's are from OpenSpiel, and checkers' from Aart Bik.
_WAYS = {
    "connect-four": [7, 49, 343, 2401, 16807, 117649, 823536, 5673234, 39394572],
    "checkers": [7, 49, 302, 1469, 7361, 36768, 179740, 845931, 3963680, 18391564, 85242128, 388623673],
    "pgx:othello": [4, 12, 56, 244, 1396, 8200, 55092, 390216],
}
# Connect Four's positions after each move, from OEIS A212693.
_POSITIONS = [7, 49, 238, 1120, 4263, 16422, 54859, 184275, 558186, 1662623, 4568683, 12236101]


class _Reached(NamedTuple):
    """Positions, each with the number of the one that it came from, and the number of `ways` that lead to it."""

    states: Any
    has_ended: Any
    origins: Any
    ways: Any

    @classmethod
    def first(cls, states: Any, count: int) -> "_Reached":
        return cls(states, np.zeros(count, bool), np.arange(count, dtype=np.int32), np.ones(count, int))


def _take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree)


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _merged(reached: _Reached) -> _Reached:
    count = len(reached.ways)
    leaves = jax.tree.leaves((reached.origins, reached.states))
    rows = np.concatenate([leaf.reshape(count, -1).view(np.uint8) for leaf in leaves], axis=1)
    _, firsts, numbers = np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return _take(reached, firsts)._replace(ways=np.bincount(numbers, reached.ways).astype(int))


@jax.jit
def _legal(game: rl.Game, states: Any) -> Any:
    return jax.vmap(game.legal)(states)


@jax.jit
def _moved(game: rl.Game, states: Any, actions: Any) -> Any:
    successors, _, has_ended = jax.vmap(game.step, (None, 0, 0))(jax.random.key(0), states, actions)
    moves_again = jax.vmap(game.player)(successors) == jax.vmap(game.player)(states)
    return successors, has_ended, moves_again & ~has_ended


def _in_blocks(function: Any, game: rl.Game, *arguments: Any) -> Iterator[Any]:
    """Of one size, so that they share a program."""
    count = len(jax.tree.leaves(arguments)[0])
    for first in range(0, count, _BLOCK):
        rows = np.minimum(first + np.arange(_BLOCK), count - 1)
        yield _take(function(game, *_take(arguments, rows)), slice(count - first))


def _after_turn(game: rl.Game, reached: _Reached) -> _Reached:
    """By trying every legal move, in every order."""
    finished = []
    reached = _take(reached, ~reached.has_ended)
    while len(reached.ways):
        rows, actions = np.nonzero(np.concatenate(list(_in_blocks(_legal, game, reached.states))))
        before = _take(reached, rows)
        states, has_ended, goes_on = _joined(list(_in_blocks(_moved, game, before.states, actions)))
        after = before._replace(states=states, has_ended=has_ended)
        finished.append(_take(after, ~goes_on))
        reached = _merged(_take(after, goes_on)) if goes_on.any() else _take(after, goes_on)
    return _merged(_joined(finished))


def _turns(name: str, count: int) -> Iterator[_Reached]:
    game = rl.env(name).rules
    reached = _Reached.first(_take(game.reset(jax.random.key(0)), None), 1)
    for _ in range(count):
        reached = _after_turn(game, reached)
        yield reached


def _row(work: str, ours: list[int], published: list[int]) -> Row:
    differing = sum(first != second for first, second in zip(ours, published, strict=True))
    return Row(work, 0, "counts differ", differing, check=f"the last is {ours[-1]:,} and {published[-1]:,}")


def counts() -> Iterator[Row]:
    for name, ways in _WAYS.items():
        ours = [int(reached.ways.sum()) for reached in _turns(name, len(ways))]
        yield _row(f"Ways to play up to {len(ways)} turns of `{name}`", ours, ways)
    ours = [len(reached.ways) for reached in _turns("connect-four", len(_POSITIONS))]
    yield _row(f"Positions after up to {len(_POSITIONS)} moves of `connect-four`", ours, _POSITIONS)


def _our_plays(boards: list[judges.Board], dice: np.ndarray) -> list[set[judges.Board]]:
    own, other = np.swapaxes(boards, 0, 1)
    rows = np.resize(np.arange(len(boards)), _BLOCK)
    states = _take(jax.vmap(backgammon.State.before_turn)(*_take((own, other, dice), rows)), slice(len(boards)))
    reached = _after_turn(rl.games.Backgammon(), _Reached.first(states, len(boards)))
    plays: list[set[judges.Board]] = [set() for _ in boards]
    for origin, mover, opponent in zip(reached.origins, reached.states.other, reached.states.own, strict=True):
        plays[origin].add(judges.as_board(mover, opponent))
    return plays


def backgammon_plays(games: int = 2000) -> Iterator[Row]:
    """At every turn of random games, the set of all legal plays."""
    rng = np.random.default_rng(0)
    start = rl.games.Backgammon().reset(jax.random.key(0))
    boards = [judges.as_board(start.own, start.other)] * games
    turns = differing = most = 0
    while boards:
        dice = rng.integers(1, 7, (len(boards), 2))
        theirs = list(map(judges.their_plays, boards, dice))
        turns += len(boards)
        differing += sum(first != second for first, second in zip(theirs, _our_plays(boards, dice), strict=True))
        most = max(most, *map(len, theirs))
        played = (sorted(plays)[rng.integers(len(plays))] for plays in theirs)
        boards = [(opponent, mover) for mover, opponent in played if sum(mover)]
    check = f"of {turns:,} turns, with up to {most} plays"
    yield Row("Backgammon turns whose plays differ from gnubg-nn's", games, "turns", differing, check=check)
