"""The games' rules, against published counts and against OpenSpiel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl
from jaxrl.games import backgammon, minimax
from jaxrl.games.tree import tree_of
from jaxrl.interface.game import Position

KEY = jax.random.key(0)
BLOCK = 4096


def take(states, rows):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], states)


def joined(trees):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


@functools.partial(jax.jit, static_argnums=0)
def move_block(game, states, actions):
    successors, rewards, terminated = jax.vmap(game.step, (None, 0, 0))(KEY, states, actions)
    moves_again = jax.vmap(game.player)(successors) == jax.vmap(game.player)(states)
    return successors, jax.vmap(game.legal)(successors) & ~terminated[:, None], moves_again, rewards, terminated


def moved(game, states, actions):
    blocks = [np.resize(np.arange(len(actions))[first:], BLOCK) for first in range(0, len(actions), BLOCK)]
    return take(joined([move_block(game, take(states, rows), actions[rows]) for rows in blocks]), slice(len(actions)))


def after_whole_turn(game, states, legal):
    """Every way to play it."""
    finished = []
    while legal.any():
        rows, actions = np.nonzero(legal)
        states, legal, moves_again, _, terminated = moved(game, take(states, rows), actions)
        goes_on = moves_again & ~terminated
        finished.append(take((states, legal), ~goes_on))
        legal = legal & goes_on[:, None]
    return joined(finished)


def alone(game, state):
    return take((state, game.legal(state)), None)


@pytest.mark.parametrize(
    ("game", "counts"),
    [
        (rl.games.ConnectFour(), [7, 49, 343, 2401, 16807, 117649, 823536]),
        (rl.games.Checkers(), [7, 49, 302, 1469, 7361, 36768, 179740, 845931]),
    ],
    ids=["connect-four", "checkers"],
)
@pytest.mark.slow
def test_the_number_of_ways_to_play_the_first_turns(game, counts):
    states, legal = alone(game, game.reset(KEY))
    for count in counts:
        states, legal = after_whole_turn(game, states, legal)
        assert len(legal) == count


@pytest.mark.slow
def test_connect_fours_positions_by_move():
    game = rl.games.ConnectFour()
    states, legal = alone(game, game.reset(KEY))
    counts = []
    for _ in range(9):
        states, legal = after_whole_turn(game, states, legal)
        own, other = (side.left.astype(np.uint64) << 32 | side.right for side in states)
        # In a column of n discs this sum is from 2ⁿ − 1 to 2ⁿ⁺¹ − 2, so it tells positions apart.
        _, firsts = np.unique(2 * own + other, return_index=True)
        states, legal = take((states, legal), firsts)
        counts.append((len(legal), int(np.sum(~legal.any(axis=1)))))
    assert counts[5:] == [(16422, 0), (54859, 728), (184275, 1892), (558186, 19412)]


def test_the_trees_of_the_small_games():
    sizes = [len(level.players) for level in tree_of(rl.games.TicTacToe()).levels]
    assert sizes[:5] == [1, 9, 72, 252, 756]
    assert sum(sizes) == 5478 - 958
    assert len(tree_of(rl.games.Kuhn()).index.hashes) == 12
    assert len(tree_of(rl.games.Leduc()).index.hashes) == 288


def side(points):
    return np.bincount(np.array(list(points)) - 1, list(points.values()), 25).astype(np.int8)


def plays(own, other, dice):
    game = rl.games.Backgammon()
    states, _ = after_whole_turn(game, *alone(game, backgammon.State.before_turn(own, other, np.array(dice))))
    return {(tuple(mover), tuple(opponent)) for mover, opponent in zip(states.other, states.own, strict=True)}


@pytest.mark.slow
def test_backgammons_opening_plays():
    expected = {
        11: 42, 21: 15, 22: 75, 31: 16, 32: 17, 33: 73, 41: 14, 42: 18, 43: 17, 44: 52, 51: 8, 52: 8, 53: 9, 54: 9,
        55: 4, 61: 10, 62: 14, 63: 14, 64: 14, 65: 7, 66: 11,
    }  # fmt: skip
    start = side({24: 2, 13: 5, 8: 3, 6: 5})
    assert {roll: len(plays(start, start, divmod(roll, 10))) for roll in expected} == expected


@pytest.mark.parametrize(
    ("own", "other", "dice", "results"),
    [
        ({24: 1, 8: 1, 1: 13}, {11: 2, 5: 2, 6: 11}, (6, 4), [{1: 13, 4: 1, 18: 1}]),
        ({24: 1, 1: 14}, {12: 2, 5: 13}, (6, 5), [{1: 14, 18: 1}]),
        ({25: 1, 13: 14}, {6: 2, 5: 2, 13: 11}, (6, 5), [{13: 14, 25: 1}]),
        ({25: 2, 13: 13}, {6: 2, 13: 13}, (6, 5), [{13: 13, 20: 1, 25: 1}]),
        ({6: 1, 2: 2}, {6: 15}, (4, 3), [{2: 2}]),
        ({8: 1, 3: 1}, {6: 15}, (6, 2), [{3: 1}, {1: 1, 2: 1}]),
        ({6: 1, 5: 2}, {24: 2, 6: 13}, (6, 1), [{5: 2}, {4: 1, 5: 1}]),
        ({24: 1, 1: 14}, {13: 2, 6: 13}, (4, 4), [{1: 14, 16: 1}]),
    ],
    ids=["both dice", "larger die", "closed", "one enters", "overshoot", "come home", "small die first", "part double"],
)
def test_backgammons_rules_on_the_dice(own, other, dice, results):
    assert {mover for mover, _ in plays(side(own), side(other), dice)} == {tuple(side(each)) for each in results}


@pytest.mark.parametrize(
    ("loser", "points"),
    [({6: 14}, 1), ({6: 14, 18: 1}, 2), ({6: 14, 19: 1}, 3), ({6: 14, 25: 1}, 3), ({6: 13, 25: 1}, 1)],
)
def test_backgammons_scoring(loser, points):
    state = backgammon.State.before_turn(side({1: 1}), side(loser), np.array([2, 1]))
    _, reward, terminated = rl.games.Backgammon().step(KEY, state, 0)
    assert (reward, terminated) == (points, True)


@rl.struct
class Weighted:
    weights: jax.Array

    def __call__(self, game, states):
        return jnp.concatenate([states.own, states.other], axis=1) @ self.weights


@pytest.mark.slow
def test_the_search_finds_the_best_of_all_backgammon_plays_however_many():
    rng = np.random.default_rng(0)
    evaluation = Weighted(rng.integers(-99, 99, 50).astype(np.float32))
    scattered = side(dict.fromkeys(range(8, 23), 1))
    cases = [(scattered, side({1: 15}), (1, 1)), (scattered, side({1: 13, 18: 2}), (6, 2))]
    for roll in rng.integers(1, 7, (30, 2)):
        points = rng.permutation(24)
        own = np.bincount(rng.choice([*points[:8], 24], 15), minlength=25)
        cases.append((own, np.bincount(23 - rng.choice(points[8:16], 15), minlength=25), roll))
    assert len(plays(*cases[0])) > 750
    states = jax.vmap(backgammon.State.before_turn)(*map(np.array, zip(*cases, strict=True)))
    game = rl.games.Backgammon()
    search = jax.vmap(lambda state: minimax.action_values(game, evaluation, KEY, Position.of(game, state), 1, 1.0))
    expected = [max(-np.append(other, own) @ evaluation.weights for own, other in plays(*case)) for case in cases]
    np.testing.assert_array_equal(jax.jit(search)(states).max(axis=1), expected)


def checkers_action(text, player):
    """From OpenSpiel's name for a move, such as a3b4."""
    column, row, to_column, to_row = np.array([ord(each) for each in text]) - [97, 49, 97, 49]
    if player:
        column, row, to_column, to_row = 7 - np.array([column, row, to_column, to_row])
    return 32 * (2 * (to_row < row) + (to_column > column)) + 4 * row + column // 2


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("tic-tac-toe", "tic_tac_toe"),
        ("connect-four", "connect_four"),
        ("checkers", "checkers"),
        ("kuhn", "kuhn_poker"),
        ("leduc", "leduc_poker"),
    ],
)
@pytest.mark.slow
def test_random_games_agree_with_open_spiel_move_by_move(name, theirs):
    pyspiel = pytest.importorskip("pyspiel")
    game = rl.env(name).rules
    rng = np.random.default_rng(0)
    others = [pyspiel.load_game(theirs).new_initial_state() for _ in range(2000)]
    states = jax.device_get(jax.vmap(game.reset)(jax.random.split(KEY, len(others))))
    ours_for = functools.cache(checkers_action)
    decks = [[] for _ in others]
    if name == "kuhn":
        decks = states.cards.tolist()
    if name == "leduc":
        decks = [
            [2 * rank + ranks[:place].count(rank) for place, rank in enumerate(ranks)]
            for ranks in states.cards.tolist()
        ]
    legal = np.asarray(jax.vmap(game.legal)(states))
    has_seen_kings = False
    while others:
        actions = []
        players = np.asarray(jax.jit(jax.vmap(game.player))(take(states, np.resize(np.arange(len(others)), 2000))))
        for other, deck, flags, player in zip(others, decks, legal, players, strict=False):
            while other.is_chance_node():
                other.apply_action(deck.pop(0))
            assert other.current_player() == player
            moves = {each: each for each in other.legal_actions()}
            if name == "checkers":
                moves = {ours_for(other.action_to_string(each), player): each for each in moves}
            assert sorted(moves) == np.flatnonzero(flags).tolist()
            actions.append(list(moves)[rng.integers(len(moves))])
            other.apply_action(moves[actions[-1]])
        states, legal, _, rewards, terminated = moved(game, states, np.array(actions))
        assert terminated.tolist() == [other.is_terminal() for other in others]
        assert rewards.tolist() == [other.returns()[player] for other, player in zip(others, players, strict=False)]
        has_seen_kings |= name == "checkers" and bool(states.kings.any())
        others, decks = ([each[row] for row in np.flatnonzero(~terminated)] for each in (others, decks))
        states, legal = take((states, legal), ~terminated)
    assert has_seen_kings == (name == "checkers")


@pytest.mark.slow
def test_gos_rules_come_through_the_bridge():
    pytest.importorskip("pgx")
    game = rl.env("pgx:go_9x9")
    step = jax.jit(game.step)

    def after(moves):
        state = game.reset(KEY)
        for move in moves:
            with jax.numpy_rank_promotion("allow"):
                outcome = step(KEY, state, move)
            state = outcome.state
        return outcome

    ko = [1, 2, 9, 12, 19, 20, 11, 10]
    traps = [([1, 81, 9], 0), ([2, 0, 10, 80, 9], 1), (ko, 11), ([*ko, 80, 79], 11), (ko[:-1], 10)]
    assert [bool(game.legal(after(moves).state)[then]) for moves, then in traps] == [False, False, False, True, True]
    assert [after(moves).score for moves in ([81, 81], [40, 81, 81], [40, 0, 81, 81])] == [-1, 1, -1]
    assert rl.env("pgx:go", size=5) == rl.env("pgx:go_5x5")


@pytest.mark.slow
@pytest.mark.parametrize("name", rl.games.NAMES)
def test_a_game_passes_its_check_and_draws_itself(name):
    assert rl.check_env(name).startswith("It passes")
    game = rl.env(name)
    state = game.reset(KEY)
    assert game.picture(state).caption in state._repr_html_()
    names = np.array(game.rules.move_names(state))[np.asarray(game.legal(state))]
    assert len(set(names)) == len(names)


def test_checkers_moves_have_their_standard_names():
    game = rl.games.Checkers()
    state = game.reset(KEY)
    for expected in "9-13 9-14 10-14 10-15 11-15 11-16 12-16", "21-17 22-17 22-18 23-18 23-19 24-19 24-20":
        legal = np.flatnonzero(game.legal(state))
        assert set(np.array(game.move_names(state))[legal]) == set(expected.split())
        state = game.step(KEY, state, legal[0]).state
