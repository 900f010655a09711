"""Starting from a learned state or a given value, and differentiating through training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from prototypes.sac import SAC, Reach
from test_conformance import CASES, experiment_of
from toys import Forever

import jaxrl as rl

KEY = jax.random.key(0)


def test_training_goes_on_from_a_learned_state():
    agent = rl.agent("td", policy=[0], learning_rate=0.5)
    first = rl.train(KEY, agent, Forever, steps=3)
    for start in first, first.state, rl.sweep(agent, Forever, seeds=1, steps=3).run():
        later = rl.train(KEY, agent, Forever, steps=4, start_from=start)
        assert later.policy.utility(0) == pytest.approx(10 * (1 - 0.95**7))
    with pytest.raises(rl.InputError, match="other observations"):
        rl.train(KEY, "td", "4x3", steps=4, start_from=first)
    with pytest.raises(rl.InputError, match="not a state of this QLearning"):
        rl.train(KEY, "q-learning", Forever, steps=4, start_from=first)


@pytest.mark.parametrize("name", ["q-learning", "sarsa", "td", "direct"])
def test_a_schedule_and_a_constant_rate_can_follow_each_other(name):
    env = rl.env("4x3")

    def shapes():
        scheduled = rl.train(KEY, name, env, steps=1)
        constant = rl.train(KEY, rl.agent(name, learning_rate=0.1), env, steps=1, start_from=scheduled)
        return scheduled.state, rl.train(KEY, name, env, steps=1, start_from=constant).state

    first, last = jax.eval_shape(shapes)
    assert first == last


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_agent_gets_back_the_parts_that_results_drop(name):
    agent, env = CASES[name]
    steps = 2 * experiment_of(agent, env).agent.collection.steps_per_update

    def resumed():
        first = rl.train(KEY, agent, env, steps=steps)
        return rl.train(KEY, agent, env, steps=steps, start_from=first, keep_buffers=True).state

    fresh = jax.eval_shape(lambda: rl.train(KEY, agent, env, steps=steps, keep_buffers=True).state)
    assert jax.eval_shape(resumed) == fresh


@pytest.mark.slow
def test_dqn_without_its_buffers_resumes_from_its_own_values():
    agent = rl.agent("dqn", approximator="table", warm_up=50, learning_rate=0.05, target_period=100, lookahead=1)
    first = rl.train(KEY, agent, Forever, steps=20_000)
    later = rl.train(KEY, rl.agent(agent, target_period=10**6), Forever, steps=2000, start_from=first)
    assert later.policy.utility(0) == pytest.approx(10, abs=0.2)


def test_a_dropped_target_network_is_not_replaced_by_a_random_one():
    def resumed(keep_buffers):
        first = rl.train(KEY, SAC, Reach, steps=1, keep_buffers=keep_buffers)
        return rl.train(KEY, SAC, Reach, steps=1, start_from=first)

    jax.eval_shape(lambda: resumed(keep_buffers=True))
    with pytest.raises(rl.InputError, match="keep_buffers=True, or override resume"):
        jax.eval_shape(lambda: resumed(keep_buffers=False))


def test_illegal_actions_leave_the_derivative_of_a_softmax_finite():
    def chance(temperature):
        return rl.exploration.Boltzmann(temperature).choose(jnp.array([0, -jnp.inf, 1]), None).probabilities[0]

    assert jax.grad(chance)(1.0) == pytest.approx(np.e / (1 + np.e) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "derivative"), [("td", jax.grad), ("active-adp", jax.jacfwd)])
def test_derivatives_with_respect_to_the_environment(name, derivative):
    # With no slip the optimal path has four steps before the one that leaves.
    def utility(reward):
        return rl.train(KEY, name, rl.env("4x3", slip=0.0, step_reward=reward), steps=3000).policy.utility(0)

    assert derivative(utility)(-0.04) == pytest.approx(4, abs=1e-3)


def test_gradients_by_hand():
    # After n steps from U₀, U = r / (1 − γ) + (U₀ − r / (1 − γ)) (1 − α (1 − γ))ⁿ.
    def exact(rate, reward, start):
        return 10 * reward + (start - 10 * reward) * (1 - 0.1 * rate) ** 25

    def learned(rate, reward, start):
        agent = rl.agent("td", policy=[0], learning_rate=rate, initial_value=start)
        return rl.train(KEY, agent, Forever(reward), steps=25, reports=4).policy.utility(0)

    point = 0.3, 2.0, 1.0
    np.testing.assert_allclose(jax.grad(learned, (0, 1, 2))(*point), jax.grad(exact, (0, 1, 2))(*point), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_gradients_through_deep_agents_match_finite_differences(name):
    settings = {"rollout": 8} if name == "ppo" else {"warm_up": 10, "capacity": 100, "batch_size": 8}

    @jax.jit
    def learned(rate):
        agent = rl.agent(name, learning_rate=rate, width=4, activation="tanh", **settings)
        return rl.train(KEY, agent, Forever, steps=160, reports=2).policy.utility(0)

    with jax.enable_x64():
        difference = float(learned(1e-3 + 1e-8) - learned(1e-3 - 1e-8)) / 2e-8
        assert jax.grad(learned)(1e-3) == pytest.approx(difference, rel=1e-4) and abs(difference) > 1


@pytest.mark.parametrize("approximator", ["table", "linear", "tiles"])
@pytest.mark.parametrize("name", ["q-learning", "sarsa", "td", "direct", "actor-critic"])
def test_initial_value_is_the_estimate_everywhere(name, approximator):
    env = rl.env("4x3")
    agent = rl.agent(name, approximator=approximator, initial_value=2.5).prepare(env)
    policy = rl.Policy.of(agent, agent.init(KEY, env), env)
    np.testing.assert_allclose(policy.utility(jnp.arange(11)), 2.5, rtol=1e-6)


def test_a_network_has_no_initial_value():
    with pytest.raises(rl.InputError, match="not a network"):
        rl.train(KEY, rl.agent("q-learning", approximator="mlp", initial_value=1.0), "4x3", steps=1)
