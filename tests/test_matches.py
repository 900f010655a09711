"""Matches, ratings, and a person's game at the terminal."""

import io
import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toy_games import Endless, Nim

import jaxrl as rl
from jaxrl.games import ratings


def test_elo_inverts_the_expected_scores():
    true = np.array([-150.0, 0, 50, 100])
    scores = 1 / (1 + 10 ** ((true[None] - true[:, None]) / 400))
    np.testing.assert_allclose(ratings.elo(scores, 10**9), true, atol=1e-3)


@pytest.mark.parametrize("won", [0, 13, 40])
def test_an_interval_of_wins_and_losses_is_clopper_and_pearsons(won):
    columns = ratings.columns({(0, 1): 1.0 * (np.arange(40) < won)}, 2)
    low, high = stats.binomtest(won, 40).proportion_ci()
    np.testing.assert_allclose(columns["score_low"], [low, 1 - high], atol=0.01)
    np.testing.assert_allclose(columns["score_high"], [high, 1 - low], atol=0.01)
    assert np.all((columns["elo_low"] <= columns["elo"]) & (columns["elo"] <= columns["elo_high"]))


@pytest.mark.slow
def test_a_saved_study_is_a_player_and_an_opponent_and_grows(jaxrl, tmp_path):
    folder = tmp_path / "cfr"
    jaxrl(f"sweep cfr kuhn --seeds 1 --steps 100 --out {folder}")
    (grown,) = json.loads(jaxrl(f"sweep cfr kuhn --seeds 2 --steps 300 --out {folder} --json"))
    assert grown["exploitability"] == rl.sweep("cfr", "kuhn", seeds=2, steps=300).summary["exploitability"][0]
    rows = json.loads(jaxrl(f"match kuhn {folder} random --games 4001 --json"))
    assert [(row["player"], row["games"]) for row in rows] == [(str(folder), 4002), ("random", 4002)]
    assert rows[0]["mean_result_low"] < grown["return"] < rows[0]["mean_result_high"]

    other = tmp_path / "other"
    (row,) = json.loads(jaxrl(f"sweep random kuhn opponent={folder} --seeds 1 --steps 10 --out {other} --json"))
    assert row["return"] == pytest.approx(-grown["return"], abs=1e-6)
    assert rl.load(other).run().env.opponent.name == "CFR"
    jaxrl(f"report {folder}")
    assert "Exploitability" in (folder / "report.html").read_text()
    assert "another game" in jaxrl(f"match leduc {folder} random", status=2)


def test_a_person_is_asked_again_after_an_illegal_move(jaxrl, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("10\n1\n1\n5\n" + "\n".join("23456789" * 4)))
    shown = jaxrl("play tic-tac-toe perfect --seed 0")
    assert all(f"'{typed}' is not a legal move" in shown for typed in ("10", "1", "5"))
    assert shown.endswith(("You lose.\n", "It is a draw.\n"))
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "You left" in jaxrl("play kuhn random")


def test_rewards_that_cancel_but_for_rounding_are_a_draw():
    @rl.struct
    class Cancelling(Endless):
        def step(self, key, state, action):
            return (1 - state[0], state[1] + 1), jnp.array([0.1, 0.7, 0.6])[state[1]], False

    assert rl.match(Cancelling, ["random", "random"], games=10, opening_moves=0).summary["draws"].tolist() == [10, 10]


@pytest.mark.slow
def test_a_study_of_several_games_sends_the_run_that_learned_this_one():
    study = rl.sweep("q-learning", Nim, {"stones": [3, 14]}, seeds=1, steps=5000)
    players = {"study": study, "perfect": "perfect"}
    assert rl.match(Nim(14), players, games=20, opening_moves=0).table().score.tolist() == [0.5, 0.5]
    with pytest.raises(rl.InputError, match="2 tasks, and none is this Nim"):
        rl.match(Nim(9), players)
