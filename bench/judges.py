"""Other programs as judges: gnubg-nn of the rules of backgammon, and pubeval and BitBully of play.

gnubg-nn is under the GPL and BitBully under the AGPL, so only these benchmarks use them.
"""

import functools
from typing import Any

import jax
import numpy as np

import jaxrl as rl
from jaxrl.games import backgammon

# The mover's checkers and the other player's, each [25].
Board = tuple[tuple[int, ...], tuple[int, ...]]


def as_board(own: Any, other: Any) -> Board:
    return tuple(own.tolist()), tuple(other.tolist())


def their_plays(board: Board, dice: Any) -> set[Board]:
    import gnubg_nn

    own, other = map(list, board)
    keys = gnubg_nn.moves([other, own], *map(int, dice))
    return {tuple(map(tuple, gnubg_nn.board_from_position_key(key)[::-1])) for key in keys} or {board}  # type: ignore[misc]


def _pubeval_play(board: Board, dice: Any) -> Board:
    import gnubg_nn

    plays = their_plays(board, dice)
    if len(plays) == 1:
        return plays.pop()
    own, other = map(list, board)
    moves = gnubg_nn.pub_best_move([other, own], *map(int, dice))
    # It gives pairs of points from 1, or one flat list of places from 0.
    for source, target in np.reshape(moves, (-1, 2)) - isinstance(moves[0], tuple):
        own[source] -= 1
        if target >= 0:
            own[target] += 1
            other[24] += other[23 - target]
            other[23 - target] = 0
    play = tuple(own), tuple(other)
    assert play in plays
    return play


def against_pubeval(policy: rl.Policy, games: int) -> np.ndarray:
    """The points won in each game, half of them in each seat."""
    game = rl.games.Backgammon()
    choose = rl.player("backgammon", policy)

    @jax.jit
    def play_turn(own: Any, other: Any, dice: Any) -> Any:
        def move(state: Any) -> Any:
            key = jax.random.key(0)
            return game.step(key, state, choose(key, state)).state

        first = backgammon.State.before_turn(own, other, dice)
        return jax.lax.while_loop(lambda state: state.player == 0, move, first)

    rng = np.random.default_rng(0)
    start = game.reset(jax.random.key(0))
    points = []
    for number in range(games):
        board = as_board(start.own, start.other)
        is_our_turn = number % 2 == 0
        dice = rng.permutation(6)[:2] + 1
        while sum(board[1]):
            if is_our_turn:
                after = play_turn(*map(np.array, board), dice)
                board = as_board(after.own, after.other)
            else:
                board = _pubeval_play(board, dice)[::-1]
            is_our_turn = not is_our_turn
            dice = rng.integers(1, 7, 2)
        is_gammon = sum(board[0]) == 15
        lost = 1 + is_gammon + (is_gammon and any(board[0][18:]))
        points.append(-lost if is_our_turn else lost)
    return np.array(points)


@functools.cache
def _solved_positions(count: int = 2000) -> tuple[Any, np.ndarray]:
    """From games in which every fourth move is random, and the rest perfect: states, and which moves keep the value."""
    import bitbully

    solver = bitbully.BitBully()
    game = rl.games.ConnectFour()
    step = jax.jit(game.step)
    key = jax.random.key(0)
    rng = np.random.default_rng(0)
    states: list[Any] = []
    good_moves = []
    while len(states) < count:
        state, board, has_ended = game.reset(key), bitbully.Board(), False
        while not has_ended:
            scores = solver.score_all_moves(board)
            results = np.array([np.sign(scores.get(column, np.nan)) for column in range(7)])
            if np.nanmin(results) < np.nanmax(results):
                states.append(state)
                good_moves.append(results == np.nanmax(results))
            column = int(rng.choice(list(scores))) if rng.random() < 0.25 else max(scores, key=scores.get)
            board.play(column)
            state, _, has_ended = step(key, state, column)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states), np.array(good_moves)


def connect_four_mistakes(who: Any) -> float:
    """The percentage of moves that lose value against perfect play, in positions where some move does."""
    states, good_moves = _solved_positions()
    keys = jax.random.split(jax.random.key(0), len(good_moves))
    moves = np.asarray(jax.vmap(rl.player("connect-four", who))(keys, states))
    return 100 * float(np.mean(~good_moves[np.arange(len(moves)), moves]))
