"""Minimax, tree search, and the agents that learn from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_games import Gamble, Nim, Pennies

import jaxrl as rl
from jaxrl.agents import alphazero
from jaxrl.core.experience import Observation, Transition
from jaxrl.games import tree_search
from jaxrl.rules.returns import backed_up_returns

KEY = jax.random.key(0)
SMALL = {"environments": 16, "rollout": 8, "minibatches": 4}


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


@pytest.mark.slow
def test_a_sweep_of_td_gammon_grows_into_the_whole(tmp_path):
    agent = rl.agent("td-gammon", **SMALL)
    rl.sweep(agent, Nim, {"trace_decay": [0], "width": [8]}, seeds=2, steps=256, reports=2, out=tmp_path)
    axes = {"trace_decay": [0, 0.7], "width": [8, 16]}
    grown = rl.sweep(agent, Nim, axes, seeds=3, steps=512, out=tmp_path)
    whole = rl.sweep(agent, Nim, axes, seeds=3, steps=512, reports=4)
    np.testing.assert_array_equal(grown.curves["loss"], whole.curves["loss"])
    assert rl.match(Nim, [tmp_path, "perfect"], opening_moves=0).summary["score"][0] <= 0.5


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


@pytest.mark.slow
def test_a_game_that_only_the_opponents_late_move_would_end_is_truncated():
    study = rl.sweep("random", rl.env(Bait, opponent="minimax"), seeds=2, steps=10, reports=1)
    assert study.summary["truncated_episodes"] == 1
