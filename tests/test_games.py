"""Exact answers for games, and games as environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_games import Endless, Gamble, Nim, Pennies

import jaxrl as rl
from jaxrl.games import inspection

KEY = jax.random.key(0)
SMALL = {"environments": 16, "rollout": 8, "minibatches": 4}


@pytest.mark.parametrize(
    ("game", "value"),
    [("tic-tac-toe", 0), ("kuhn", -1 / 18), ("leduc", -0.085606424078), (Nim(8), -1), (Nim(9), 1), (Pennies, -0.75)],
    ids=str,
)
def test_the_value_of_a_small_game(game, value):
    assert rl.solve(game).start_value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize(
    ("game", "plain", "plus"),
    [
        ("kuhn", [0.458333333, 0.270833333, 0.068698794], [0.458333333, 0.263888889, 0.032687091]),
        ("leduc", [2.373611111, 2.061319444, 0.888578983], [2.373611111, 2.057916667, 0.610438902]),
    ],
)
@pytest.mark.slow
def test_cfr_has_open_spiels_exploitability(game, plain, plus):
    study = rl.sweep("cfr", game, {"plus": [False, True]}, seeds=1, steps=1000, reports=[1, 2, 10, 1000])
    curves = study.curves["exploitability"][:, 0]
    np.testing.assert_allclose(curves[:, :3], [plain, plus], rtol=1e-5)
    assert curves[1, -1] < 0.0005


@pytest.mark.slow
def test_a_random_policys_exact_scores():
    study = rl.sweep("random", "tic-tac-toe", {"opponent": ["random", "perfect"]}, seeds=1, steps=10, reports=1)
    assert study.summary["exploitability"] == pytest.approx((0.9947916667 + 0.9248677249) / 2)
    assert study.summary["return"][0] == pytest.approx(0, abs=1e-6)
    # Each opponent sets a task of its own.
    assert study.summary["best"].all()
    played = rl.match("tic-tac-toe", ["random", "perfect"], games=2000, opening_moves=0).summary
    assert played["mean_result_low"][0] < study.summary["return"][1] < played["mean_result_high"][0]


@pytest.mark.slow
def test_perfect_poker_wins_what_an_equilibrium_must():
    study = rl.sweep("cfr", rl.env("leduc", opponent="perfect"), seeds=1, steps=1000, reports=1)
    assert -0.0005 < study.summary["return"][0] < 1e-6


def test_hidden_information_is_found_without_being_declared():
    games = Nim, Pennies, Gamble
    assert [inspection.hides_information(rl.env(game).game) for game in games] == [False, True, False]


@pytest.mark.parametrize(
    "agent",
    [
        rl.agent("q-learning"),
        rl.agent("dqn", width=16, batch_size=32, epsilon=0.5, target_period=100),
        rl.agent("ppo", width=16, rollout=32, learning_rate=0.01, entropy_bonus=0.1),
        rl.agent("sarsa"),
        rl.agent("td-gammon", **SMALL),
        rl.agent("samuel", depth=1, **SMALL),
        rl.agent("alphazero", simulations=4, width=16, batch_size=32, capacity=1024, **SMALL),
        rl.agent("alphazero", search="puct", simulations=8, width=16, batch_size=32, capacity=1024, **SMALL),
    ],
    ids=lambda agent: type(agent).__name__,
)
@pytest.mark.slow
def test_nim_is_learned_by_self_play(agent):
    study = rl.sweep(agent, Nim, seeds=2, steps=20_000, reports=2)
    assert np.all(study.curves["exploitability"][..., -1] < (0.1 if isinstance(agent, rl.agents.PPO) else 1e-6))
    assert np.isnan(study.curves["online_return"]).all()


def test_q_learning_in_self_play_finds_the_minimax_values():
    run = rl.train(KEY, "q-learning", Nim, steps=20_000)
    stones = np.arange(1, 11)
    values = run.policy.utility(stones, legal=np.arange(1, 4)[None] <= stones[:, None])
    np.testing.assert_allclose(values, np.where(stones % 4, 1, -1), atol=1e-3)


def test_against_a_fixed_opponent_the_best_response_is_learned():
    # From 4 stones the best that can be done is to take 1, and hope that one of the three replies is not the win.
    study = rl.sweep("q-learning", rl.env(Nim(4), self_play=False), seeds=2, steps=20_000, reports=2)
    assert study.summary["return"][0] == pytest.approx((1 / 3 + 1) / 2)
    assert np.isfinite(study.curves["online_return"]).all()


def test_a_game_that_ends_before_the_learner_moves_still_counts():
    study = rl.sweep("random", rl.env(Gamble, opponent="random"), seeds=16, steps=10, reports=1)
    assert study.summary["return_low"][0] < 0 < study.summary["return_high"][0]


def test_a_learner_who_never_gets_a_move_has_made_no_illegal_one():
    run = rl.train(KEY, "q-learning", rl.env(Nim(1), self_play=False), steps=2000, reports=1)
    assert not run.diverged
    assert run.returns[0] == pytest.approx(0, abs=0.1)


@pytest.mark.slow
def test_the_time_limit_counts_the_moves_of_both_players():
    # The first player wins 1 − 2 + 3.
    study = rl.sweep("random", Endless, seeds=16, steps=10, reports=1, evaluation_episodes=1)
    assert set(study.scores.ravel()) == {-2, 2}
    assert study.summary["truncated_episodes"] == 1
    assert set(rl.match(Endless, ["random", "random"], opening_moves=0).results[0, 1].ravel()) == {-2, 2}
    with pytest.raises(rl.InputError, match="fewer opening_moves"):
        rl.match(Endless, ["random", "random"], opening_moves=3)
    with pytest.raises(rl.InputError, match="time_limit"):
        rl.solve(Endless)


@pytest.mark.parametrize("agent", ["cfr", "q-learning"])
@pytest.mark.slow
def test_a_study_of_the_users_game_loads_with_its_game(agent, tmp_path):
    rl.sweep(agent, Pennies, seeds=1, steps=100, reports=1, out=tmp_path)
    assert rl.load(tmp_path).best().env == rl.env(Pennies)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve connect-four", "over 100,000 positions"),
        ("sweep alphazero kuhn --steps 10000", "hides part"),
        ("sweep alphazero backgammon --steps 10000", "random numbers"),
        ("sweep td-gammon cartpole --steps 10000", "needs a game"),
        ("sweep td-gammon tic-tac-toe self_play=false --steps 10000", "only by self-play"),
        ("sweep samuel tic-tac-toe --steps 10000", "features"),
        ("sweep ppo kuhn approximator=gru --steps 10000", "self_play=false"),
        ("sweep q-learning kuhn --steps 100 --objective reward_rate", "nothing of strength"),
        ("sweep q-learning 4x3 --steps 100 --objective exploitability", "can be solved"),
        ("sweep q-learning shaped:kuhn --steps 100", "not a game"),
        ("match kuhn minimax random", "hides part"),
        ("match kuhn random", "from 2 to"),
        ("match 4x3 random random", "not a game"),
        ("match checkers minimax:0 random", "depth"),
        ("match checkers minmax random", "Did you mean 'minimax'"),
    ],
)
def test_what_cannot_work_is_refused(jaxrl, command, message):
    assert message in jaxrl(command, status=2)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"player": lambda self, state: state[1] + 1}, "0 or 1"),
        ({"legal": lambda self, state: jnp.arange(1, 4) < state[0]}, "allowed no action"),
        ({"hides_information": False, "observe": lambda self, state: state[1]}, "hides"),
        ({"step": lambda self, *args: rl.Outcome(*Nim.step(self, *args), score=0.0)}, "cannot give score"),
        ({"starts": lambda self: ((jnp.array([3]), jnp.array([0])), [1.0])}, "starts"),
    ],
)
def test_check_env_finds_a_games_faults(members, message):
    with pytest.raises(rl.InputError, match=message):
        rl.check_env(rl.struct(type("Faulty", (Nim,), members)))


@pytest.mark.slow
def test_a_policy_that_can_move_illegally_has_diverged():
    @rl.struct
    class TakesThree(rl.agents.Random):
        def policy(self, state, obs):
            return 2

    study = rl.sweep(TakesThree, Nim, seeds=1, steps=10, reports=1)
    assert study.diverged.all()
    with pytest.raises(rl.InputError, match="illegal move"):
        rl.match(Nim, [study.run().policy, "random"])


@pytest.mark.slow
def test_cfr_is_ranked_by_exploitability(tmp_path):
    options = {"seeds": 1, "steps": 10, "reports": 1}
    for out in None, tmp_path:
        study = rl.sweep("cfr", "kuhn", {"plus": [False, True]}, out=out, **options)
        assert study.summary["return"][0] > study.summary["return"][1]
        assert study.summary["best"].tolist() == [False, True]
    assert rl.sweep("cfr", "kuhn", objective="return", **options).objective == "return"
    assert rl.sweep(["cfr", "random"], "kuhn", **options).objective is None


@rl.struct
class Counted(Endless):
    metrics = (rl.Metric("move"),)
    time_limit = 4
    hides_information = False

    def step(self, key, state, action):
        return rl.Outcome(*super().step(key, state, action), metrics={"move": (state[1] + 1) ** 2})


@pytest.mark.slow
def test_a_games_metrics_are_of_the_learners_moves():
    options = {"seeds": 16, "steps": 4, "reports": 1}
    assert set(rl.sweep("random", Counted, **options).curves["move"].ravel()) == {7.5}
    # In the first seat the mean is of 1 and 9, and in the second of 4 and 16. Each run has two games.
    assert set(rl.sweep("random", rl.env(Counted, self_play=False), **options).curves["move"].ravel()) == {5, 7.5, 10}


@pytest.mark.slow
def test_a_change_to_an_opponents_code_is_noticed(tmp_path):
    side = {"guess": 0}

    @rl.struct
    class Fixed(rl.agents.Random):
        def policy(self, state, obs):
            return side["guess"]

    policy = rl.train(KEY, Fixed, Pennies, steps=10).policy
    env = rl.env(Pennies, opponent=policy)

    def stakes():
        return set(np.abs(rl.match(Pennies, [policy, policy]).results[0, 1]).ravel())

    rl.sweep("random", env, seeds=1, steps=10, reports=1, out=tmp_path)
    assert stakes() == {3}
    side["guess"] = 1
    assert stakes() == {1}
    with pytest.raises(rl.InputError, match="has changed"):
        rl.sweep("random", env, seeds=1, steps=10, reports=1, out=tmp_path)
