"""Active tabular and linear learners against reference results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from test_agents import KEY, WORLD, after, seen, step
from toys import Counter

import jaxrl as rl
from jaxrl.rules import sampling


def final_losses(agent, **budget):
    return rl.sweep(agent, "4x3", reports=1, **budget).data.policy_loss.values[:, -1]


@pytest.mark.slow
def test_greedy_adp_settles_for_the_lower_route():
    assert np.median(
        final_losses(rl.agent("active-adp", exploration="greedy"), seeds=200, episodes=30)
    ) == pytest.approx(0.235, abs=1e-3)


@pytest.mark.slow
def test_exploratory_adp_is_near_optimal_by_trial_30():
    assert np.mean(final_losses("active-adp", seeds=1000, episodes=30) < 0.05) >= 0.9


@pytest.mark.slow
def test_optimism_is_inside_q_learnings_backup():
    agent = rl.agent("q-learning", exploration="optimistic", halving=60)
    assert np.mean(final_losses(agent, seeds=500, episodes=1000) < 0.05) >= 0.95


@pytest.mark.parametrize("agent", ["active-adp", "bayes", "q-learning", "sarsa", "actor-critic", "reinforce"])
@pytest.mark.slow
def test_defaults_work(agent):
    assert np.median(final_losses(agent, seeds=32, steps=50_000)) < 0.02


@pytest.mark.parametrize(("agent", "expected"), [("sarsa", -26.8), ("q-learning", -50.0)])
@pytest.mark.slow
def test_online_returns_on_the_cliff(agent, expected):
    data = rl.sweep(rl.agent(agent, epsilon=0.1, learning_rate=0.5), "cliff", seeds=500, episodes=500, reports=5).data
    assert data.online_return.sel(episode=500).mean() == pytest.approx(expected, abs=1.5)


def test_actor_critic_balances_the_pole_from_162_boxes():
    study = rl.sweep("actor-critic", "cartpole", seeds=16, steps=500_000)
    assert study.best().state.critic.function.weights.shape == (162, 1) and study.table()["return"][0] >= 450


@pytest.mark.slow
def test_sarsa_takes_the_action_that_it_backed_up():
    agent = rl.agents.Sarsa(learning_rate=1.0, epsilon=1.0)
    state = after(agent, [step(1, action, 10 + action, 5, ended=True) for action in range(4)])
    for key in jax.random.split(KEY, 8):
        later = agent.update(key, state, step(0, 3, 1, 1, discount=0.5))
        assert later.q(seen(0))[3] == 1 + 0.5 * (10 + agent.act(KEY, later, seen(1)))


def test_expected_sarsa_by_hand():
    agent = rl.agents.Sarsa(learning_rate=1.0, epsilon=0.4, expected=True)
    assert after(agent, [step(1, 2, 10, 5, ended=True), step(0, 3, 1, 1, discount=0.5)]).q(seen(0))[3] == pytest.approx(
        1 + 0.5 * 7
    )


def test_double_learning_values_one_copys_choice_by_the_other():
    agent = rl.agents.QLearning(learning_rate=1.0, double=True)
    q = jax.tree.map(lambda weights: weights.at[1].set(jnp.array([9, 2, 0, 0, 1, 7, 0, 0.0])), agent.init(KEY, WORLD))
    rows = {
        tuple(agent.update(key, q, step(0, 0, 0, 1)).estimate(0)[::4].tolist()) for key in jax.random.split(KEY, 10)
    }
    assert rows == {(1, 0), (0, 2)}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rl.exploration.Greedy(), [0, 1, 0, 0]),
        (rl.exploration.Glie(), [1 / 30, 28 / 30, 1 / 30, 0]),
        (rl.exploration.Boltzmann(1 / np.log(2)), [1 / 7, 4 / 7, 2 / 7, 0]),
        (rl.exploration.Optimistic(3, 2), [0.5, 0, 0.5, 0]),
    ],
)
def test_exploration_rules_by_hand(rule, expected):
    choice = rule.choose(jnp.array([0, 2, 1, -jnp.inf]), jnp.array([1, 8, 0, 0]))
    np.testing.assert_allclose(choice.probabilities, expected, atol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 10**6])
@pytest.mark.slow
def test_gamma_draws(count):
    draws = sampling.gamma(KEY, jnp.array([0] + [count] * 20_000))
    assert draws[0] == 0 and stats.kstest(draws[1:], stats.gamma(count).cdf).pvalue > 1e-3


@pytest.mark.parametrize("agent", ["active-adp", "bayes", "q-learning", "sarsa", "actor-critic", "reinforce", "random"])
@pytest.mark.slow
def test_unavailable_actions_are_never_taken(agent):
    # Action 0, which an argmax of zeros would pick, is missing in state 0. Every reward is negative.
    env = rl.envs.Tabular.from_rows([0, 0, 1, 1], [1, 2, 0, 2], [1, 2, 2, 0], 1, [-1, -5, -1, -1])
    row = rl.sweep(agent, env, seeds=2, steps=5000).table().iloc[0]
    assert row.diverged == 0 and (agent == "random" or row.policy_loss < 0.05)


@pytest.mark.slow
def test_a_model_that_runs_out_of_room_is_flagged():
    assert rl.train(KEY, rl.agent("active-adp", outcomes=1), WORLD, steps=500).diverged
    assert not rl.train(KEY, rl.agent("active-adp", outcomes=1), Counter(), steps=500).diverged


@pytest.mark.slow
def test_adp_state_grows_linearly_and_learns_a_larger_world():
    def size(side):
        state = jax.eval_shape(rl.agents.ActiveADP().init, KEY, rl.envs.GridWorld(side, side))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert size(32) < 4.01 * size(16)
    assert rl.sweep("active-adp", "cliff", seeds=2, steps=5000).table().policy_loss[0] < 1e-6


def test_tiles_generalise_to_neighbours_only():
    function = rl.approximators.Tiles().init(KEY, rl.Box((0, 0), (1, 1)), 1).add_gradient(jnp.array([0.5, 0.5]), 0, 1.0)
    near, further, far = (function(jnp.array([x, 0.5]))[0] for x in (0.5, 0.6, 0.8))
    assert near == 1 and 0.4 < further < 0.8 and far == 0


@pytest.mark.parametrize("agent", ["active-adp", "bayes"])
@pytest.mark.slow
def test_defaults_explore_where_utilities_are_large(agent):
    assert rl.sweep(agent, "forest", seeds=8, steps=5000).table().policy_loss[0] < 1e-6


def test_the_upper_confidence_bound_by_hand():
    def probabilities(confidence, visits):
        rule = rl.exploration.UpperConfidenceBound(confidence)
        return rule.choose(jnp.array([1, 0, -jnp.inf]), jnp.array(visits)).probabilities.tolist()

    # On the sixth visit the bounds are 1 + c √(ln 6 / 4) and c √(ln 6), which cross at c = 1.494.
    assert [probabilities(1.49, [4, 1, 0]), probabilities(1.5, [4, 1, 0])] == [[1, 0, 0], [0, 1, 0]]
    assert probabilities(0, [4, 0, 0]) == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("q-learning", {"epsilon": "step(1, 0, 100)"}),
        ("q-learning", {"epsilon": lambda steps: jnp.where(steps < 100, 2.0, -1.0)}),
        ("sarsa", {"temperature": "step(1e6, 0.001, 100)", "exploration": "softmax"}),
        ("active-adp", {"exploration": "epsilon-greedy", "epsilon": "step(1, 0, 100)"}),
    ],
)
@pytest.mark.slow
def test_exploration_follows_a_schedule_of_steps(name, settings):
    bandit = rl.env("bandit", means=[0, 1], noise=0)
    data = rl.sweep(rl.agent(name, **settings), bandit, seeds=400, steps=102, reports=102).data
    np.testing.assert_allclose(data.optimal_action.mean("seed")[-4:], [0.5, 0.5, 1, 1], atol=0.08)


@pytest.mark.slow
def test_bayes_measures_the_rewards_noise():
    agent = rl.agent("bayes", period=3).prepare(WORLD)
    steps = [step(0, 1, reward, 1, ended=True) for reward in (1, 2, 6)]
    rollout = jax.tree.map(lambda *leaves: jnp.stack(leaves)[:, None], *steps)
    assert agent.update(KEY, agent.init(KEY, WORLD), rollout).squared_deviations.data[0, 1] == 4 + 1 + 9
