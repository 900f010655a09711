"""Exact answers, searches, self-play and matches."""

import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toy_games import Endless, Gamble, Nim, Pennies

import jaxrl as rl
from jaxrl.agents import alphazero
from jaxrl.core.experience import Observation, Transition
from jaxrl.games import inspection, ratings, tree_search
from jaxrl.rules.returns import backed_up_returns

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


@pytest.mark.slow
def test_td_gammon_weighs_the_results_of_chance():
    run = rl.train(KEY, rl.agent("td-gammon", **SMALL), Gamble, steps=128)
    assert rl.player(Gamble, run)(KEY, (0, 0)) == 1
    with pytest.raises(rl.InputError, match="needs a state"):
        run.policy(0, legal=[True, True])


def test_backed_up_returns_by_hand():
    ended = jnp.array([False, True, False, False])
    steps = Transition(None, None, jnp.array([0, 1.0, 0, 0]), None, jnp.array([-1, 0, 1.0, -1]), ended, ended & False)
    returns = backed_up_returns(steps, jnp.array([0.2, 0.4, 0.6, 0.8]), jnp.full(4, 0.5))
    np.testing.assert_allclose(returns, [0.1 - 0.35, 0.7, 0.3 + 0.4, 0.8], rtol=1e-6)


def test_alphazeros_loss_by_hand():
    obs = Observation(None, jnp.array([True, False, True]))
    sample = Transition(obs, None, 1.0, None, None, None, None, jnp.array([0.5, 0, 0.5]))
    loss, _ = alphazero.loss(jnp.array([0, 9, np.log(3), 0.5]), sample)
    assert loss == pytest.approx(0.25 - (np.log(1 / 4) + np.log(3 / 4)) / 2)


@pytest.mark.parametrize(("actions", "simulations"), [(5, 24), (20, 40)])
@pytest.mark.slow
def test_the_gumbel_search_gives_mctxs_visits(actions, simulations):
    mctx = pytest.importorskip("mctx")
    states = 50
    rng = np.random.default_rng(0)
    successors = jnp.array(rng.integers(states, size=(states, actions)))
    rewards, logits = jnp.array(rng.normal(size=(2, states, actions)))
    weights = jnp.array(rng.choice([-1.0, -1, 1, 0], (states, actions)))
    values = jnp.array(rng.normal(size=states))
    roots = jnp.arange(states)

    def their_move(_, key, action, state):
        after = successors[state, action]
        return mctx.RecurrentFnOutput(
            reward=rewards[state, action],
            discount=weights[state, action],
            prior_logits=logits[after],
            value=values[after],
        ), after

    def node(state):
        return tree_search.Node(state, logits[state], values[state])

    def our_move(state, action):
        return node(successors[state, action]), tree_search.Edge(rewards[state, action], weights[state, action])

    with jax.numpy_rank_promotion("allow"):
        root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=roots)
        theirs = mctx.gumbel_muzero_policy(None, KEY, root, their_move, simulations)
    ours = jax.vmap(
        lambda state, noise: tree_search.search(
            tree_search.Gumbel(noise, simulations), node(state), our_move, simulations
        )
    )(roots, theirs.search_tree.extra_data.root_gumbel)
    np.testing.assert_array_equal(ours.root.visits, theirs.search_tree.summary().visit_counts)
    np.testing.assert_array_equal(ours.action, theirs.action)
    np.testing.assert_allclose(ours.policy, theirs.action_weights, atol=1e-4)


@pytest.mark.parametrize(("depth", "stones", "moves"), [(1, 3, {2}), (2, 5, {0}), (2, 9, {0, 1, 2}), (4, 9, {0})])
@pytest.mark.slow
def test_minimax_sees_as_far_as_its_depth(depth, stones, moves):
    choose = rl.player(Nim, f"minimax:{depth}")
    assert set(jax.vmap(choose, (0, None))(jax.random.split(KEY, 64), (stones, 0)).tolist()) == moves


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


@pytest.mark.slow
def test_a_sweep_of_td_gammon_grows_into_the_whole(tmp_path):
    agent = rl.agent("td-gammon", **SMALL)
    rl.sweep(agent, Nim, {"trace_decay": [0], "width": [8]}, seeds=2, steps=256, reports=2, out=tmp_path)
    axes = {"trace_decay": [0, 0.7], "width": [8, 16]}
    grown = rl.sweep(agent, Nim, axes, seeds=3, steps=512, out=tmp_path)
    whole = rl.sweep(agent, Nim, axes, seeds=3, steps=512, reports=4)
    np.testing.assert_array_equal(grown.curves["loss"], whole.curves["loss"])
    assert rl.match(Nim, [tmp_path, "perfect"], opening_moves=0).summary["score"][0] <= 0.5


def test_a_person_is_asked_again_after_an_illegal_move(jaxrl, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("10\n1\n1\n5\n" + "\n".join("23456789" * 4)))
    shown = jaxrl("play tic-tac-toe perfect --seed 0")
    assert all(f"'{typed}' is not a legal move" in shown for typed in ("10", "1", "5"))
    assert shown.endswith(("You lose.\n", "It is a draw.\n"))
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "You left" in jaxrl("play kuhn random")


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


@rl.struct
class Bait(Pennies):
    """To take ½ on the first move costs 1 on the third, if the time limit allows a third."""

    scale: float = 1.0
    time_limit: int = 2

    observation_space = rl.Discrete(8)

    def player(self, state):
        return state[0] % 2

    def step(self, key, state, action):
        moves, has_taken = state
        has_taken = jnp.where(moves == 0, action, has_taken)
        reward = self.scale * has_taken * jnp.select([moves == 0, moves == 2], [0.5, -1.0])
        return (moves + 1, has_taken), reward, moves == 2

    def observe(self, state):
        return 2 * state[0] + state[1]

    def features(self, state):
        return jax.nn.one_hot(self.observe(state), 8)


@pytest.mark.parametrize(("limit", "result"), [(2, 0.5), (3, 0)])
@pytest.mark.slow
def test_minimax_does_not_look_past_the_time_limit(limit, result):
    game = Bait(time_limit=limit)
    assert set(rl.match(game, ["minimax", "random"], opening_moves=0).results[0, 1][0]) == {result}


@pytest.mark.slow
def test_a_game_that_only_the_opponents_late_move_would_end_is_truncated():
    study = rl.sweep("random", rl.env(Bait, opponent="minimax"), seeds=2, steps=10, reports=1)
    assert study.summary["truncated_episodes"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        rl.agent("samuel", depth=1, learning_rate=0.03, **SMALL),
        rl.agent("alphazero", simulations=2, width=16, batch_size=32, capacity=1024, **SMALL),
    ],
    ids=["samuel", "alphazero"],
)
def test_a_search_learns_at_any_scale_of_result_and_within_the_time_limit(agent):
    scales = [0.01, 1, 100]
    study = rl.sweep(agent, Bait(time_limit=3), {"scale": scales}, seeds=2, steps=5000, reports=1)
    np.testing.assert_allclose(study.curves["exploitability"], 0, atol=1e-5)
    np.testing.assert_allclose([study.run(scale=scale).agent.unit for scale in scales], scales, rtol=1e-6)
    run = rl.train(KEY, agent, Bait, steps=5000)
    assert rl.player(Bait, run)(KEY, (0, 0)) == 1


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
