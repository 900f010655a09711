"""Updates against hand computation, and defaults against what they promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl

KEY = jax.random.key(0)
WORLD = rl.env("4x3")


def seen(state):
    return rl.Observation(jnp.asarray(state))


def step(obs, action, reward, next_obs, discount=1.0, ended=False):
    values = seen(obs), action, float(reward), seen(next_obs), 0.0 if ended else discount, ended, False
    return jax.tree.map(jnp.asarray, rl.Transition(*values))


def after(agent, steps, env=WORLD):
    state = agent.init(KEY, env)
    for each in steps:
        state = agent.update(KEY, state, each)
    return state


def test_q_learning_by_hand():
    q = after(
        rl.agents.QLearning(learning_rate=0.5),
        [step(1, 2, 4, 5, ended=True), step(0, 3, -1, 1, discount=0.9)],
    )
    assert q(seen(1)).tolist() == [0, 0, 2, 0] and q(seen(0)).tolist() == pytest.approx([0, 0, 0, 0.5 * (-1 + 0.9 * 2)])


def test_epsilon_greedy_shares_ties_and_skips_unavailable_actions():
    choice = rl.exploration.EpsilonGreedy(0.3).choose(jnp.array([1, -jnp.inf, 1, 0]), None)
    np.testing.assert_allclose(choice.probabilities, [0.45, 0, 0.45, 0.1], atol=1e-6)
    sampled = jax.vmap(choice.sample)(jax.random.split(KEY, 20_000))
    np.testing.assert_allclose(np.bincount(sampled) / 20_000, [0.45, 0, 0.45, 0.1], atol=0.01)


def test_reinforce_sums_over_every_visited_state():
    agent = rl.agents.Reinforce(learning_rate=0.1, baseline_rate=0.5, normalise=False)
    episode = [step(0, 0, 1, 4, 0.5), step(4, 3, 2, 7, 0.5), step(7, 1, 4, 10, ended=True)]
    assert not after(agent, episode[:2]).actor.parameters.function.weights.any()
    state = after(agent, episode)
    for obs, action, to_go in (0, 0, 3), (4, 3, 4), (7, 1, 4):
        np.testing.assert_allclose(
            state.actor.parameters.function(obs), 0.1 * to_go * (np.eye(4)[action] - 0.25), atol=1e-6
        )
        assert state.baseline.parameters(obs)[0] == pytest.approx(0.5 * to_go)


@pytest.mark.slow
def test_q_learning_defaults_find_the_optimum():
    losses = rl.sweep("q-learning", "4x3", seeds=1024, steps=100_000).data.policy_loss.isel(step=-1)
    assert losses.median() < 0.01 and (losses < 0.05).mean() >= 0.95


@pytest.mark.slow
def test_q_learning_learns_every_action_value():
    q = rl.train(KEY, rl.agents.QLearning(epsilon=1), WORLD, steps=1_000_000).state
    exact = rl.solve(WORLD)
    np.testing.assert_allclose(q.estimate.function.weights[~exact.terminal], exact.q[~exact.terminal], atol=0.06)


@pytest.mark.slow
def test_reinforce_defaults_balance_the_pole():
    assert rl.sweep("reinforce", "cartpole", seeds=64, steps=500_000).table()["return"][0] >= 450


@pytest.mark.slow
def test_td_follows_a_policy_given_in_any_form():
    optimal = rl.solve(WORLD)
    forms = [
        "optimal",
        optimal.policy,
        optimal.policy_by_label(),
        np.eye(4)[optimal.policy],
        jnp.asarray(optimal.policy).__getitem__,
    ]
    table = rl.sweep("td", WORLD, {"policy": forms}, seeds=4, steps=20_000).table()
    assert table.policy_loss.max() < 1e-9 and table.rms_error.max() < 0.08 and np.ptp(table.rms_error) < 1e-6


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([7] * 11, r"from 0 to 3, but in state \(1,1\) it gives 7"),
        ([0] * 5, "must be 11 whole numbers"),
        (np.full((11, 4), 0.3), "sum to 1"),
        ({"(1,1)": "up"}, r"no action for state \(2,1\)"),
        ({"(1,1)": "upp"}, "Did you mean 'up'"),
        ("optimum", "Did you mean 'optimal'"),
    ],
)
def test_a_bad_policy_is_refused(policy, message):
    with pytest.raises(rl.InputError, match=message):
        rl.sweep(rl.agents.TD(policy=policy), WORLD, seeds=1, steps=1)
