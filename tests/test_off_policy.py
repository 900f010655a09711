"""SAC, TD3, PQN, and DQN's quantiles and priorities."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl as rl
from jaxrl.agents import sac, td3
from jaxrl.agents.q_regression import quantile_loss
from jaxrl.core.training_only import TrainingOnly
from jaxrl.rules.replay import Replay
from jaxrl.rules.scales import RewardUnit
from jaxrl.rules.sum_tree import SumTree
from jaxrl.study.configuration import Configuration, configurations
from jaxrl.study.space import SearchSpace

KEY = jax.random.key(0)


@rl.struct
class Affine:
    """Its outputs are `level`, plus `slope` times the action if it is given one."""

    level: jax.Array
    slope: float = 0.0

    def __call__(self, obs):
        return self.level + (self.slope * obs["action"] if isinstance(obs, dict) else 0)

    def on_batch(self, observations):
        return jax.vmap(self)(observations)


def affine(*level, slope=0.0):
    return Affine(jnp.array(level, float), jnp.asarray(slope))


def two_steps():
    """The second terminates."""
    obs = rl.Observation(jnp.zeros((2, 3)))
    ended = jnp.array([False, True])
    return rl.Transition(obs, jnp.zeros((2, 1)), jnp.array([1.0, 2]), obs, jnp.array([0.5, 0]), ended, ended & False)


def with_target_critics(state):
    """3 + 2a is the lower for a below ⅓, and 4 − a above."""
    critics = state.critics._replace(targets=TrainingOnly([affine(3, slope=2.0), affine(4, slope=-1.0)]))
    return dataclasses.replace(state, critics=critics)


def log_density(action, mean, std):
    return stats.norm(mean, std).logpdf(np.arctanh(action)) - np.log(1 - action**2)


def test_the_squashed_gaussians_density_follows_from_a_change_of_variables():
    action, log_probability = sac.squashed_gaussian(jnp.array([0.3, -1, np.log(0.5), np.log(2)]), jnp.array([1.0, 0.2]))
    np.testing.assert_allclose(action, np.tanh([0.8, -0.6]), rtol=1e-6)
    assert log_probability == pytest.approx(log_density(np.tanh([0.8, -0.6]), [0.3, -1], [0.5, 2]).sum(), rel=1e-5)
    _, saturated = sac.squashed_gaussian(jnp.array([50.0, 0]), jnp.zeros(1))
    assert saturated == pytest.approx(stats.norm.logpdf(0) + 100 - np.log(4))


@pytest.mark.slow
def test_sacs_target_and_actor_loss_by_hand():
    agent = rl.agent("sac", capacity=2, width=2)
    state = with_target_critics(agent.init(KEY, rl.env("pendulum")))
    actor = affine(0.3, np.log(0.5))
    state = dataclasses.replace(state, actor=state.actor._replace(parameters=actor))
    noise = jnp.array([[1.0], [-1.0]])
    high, low = actions = np.tanh([0.8, -0.2])
    log_probabilities = log_density(actions, 0.3, 0.5)
    expected = [1 + 0.5 * (4 - high - 0.1 * log_probabilities[0]), 2]
    np.testing.assert_allclose(agent._targets(state, two_steps(), noise, 0.1), expected, rtol=1e-5)

    objective = sac.actor_objective(state.critics.targets.data, 0.1)
    loss, metrics = objective.mean_loss(actor, sac.ActorSample(two_steps().obs, noise))
    assert loss == pytest.approx(np.mean(0.1 * log_probabilities - [4 - high, 3 + 2 * low]), rel=1e-5)
    assert metrics["entropy"] == pytest.approx(-log_probabilities.mean(), rel=1e-5)


def test_td3s_target_and_actor_loss_by_hand():
    agent = rl.agent("td3", capacity=2, width=2, target_noise=0.2, target_noise_clip=0.5)
    state = with_target_critics(agent.init(KEY, rl.env("pendulum")))
    actor = affine(np.arctanh(0.7))
    state = dataclasses.replace(state, target_actor=TrainingOnly(actor))
    # The noise is as drawn, is clipped to −0.5, and takes the action past its bound.
    for noise, next_q in (-1, 4 - 0.5), (-9, 3 + 2 * 0.2), (2, 4 - 1):
        targets = agent._targets(state, two_steps(), jnp.full((2, 1), float(noise)))
        np.testing.assert_allclose(targets, [1 + 0.5 * next_q, 2], rtol=1e-5)
    objective = td3.actor_objective(affine(3, slope=2.0))
    (loss, _), gradient = jax.value_and_grad(objective.mean_loss, has_aux=True)(actor, jnp.zeros((2, 3)))
    assert loss == pytest.approx(-4.4)
    assert gradient.level == pytest.approx(-2 * (1 - 0.7**2), rel=1e-5)


@pytest.mark.slow
def test_pqns_returns_and_loss_by_hand():
    # Q is (1, 4) everywhere. The second step is cut by the time limit, and the third terminates.
    agent = rl.agent("pqn", approximator="table", environments=1, rollout=4, epochs=1, minibatches=1, trace_decay=0.25)
    state = agent.init(KEY, rl.envs.Tabular.from_rows(0, [0, 1], 0, 1, 0))
    q = jax.tree.map(lambda _: jnp.array([[1.0, 4.0]]), state.q.parameters)
    state = dataclasses.replace(state, q=state.q._replace(parameters=q))
    obs = rl.Observation(jnp.zeros(4, int))
    time = jnp.arange(4)
    step = rl.Transition(obs, time % 2, 1.0 + time, obs, jnp.where(time == 2, 0, 0.5), time == 2, time == 1)
    metrics = agent.update(KEY, state, jax.tree.map(lambda leaf: leaf[:, None], step)).metrics
    second = 2 + 0.5 * 4
    returns = np.array([1 + 0.5 * (0.75 * 4 + 0.25 * second), second, 3, 4 + 0.5 * 4])
    assert metrics["loss"] == pytest.approx(np.mean((returns - [1, 4, 1, 4]) ** 2) / 2)


def test_the_quantile_loss_by_hand():
    # τ is ¼ and ¾. The errors are (−1, 3) and (−2, 2).
    assert quantile_loss(jnp.array([1.0, 2]), jnp.array([0.0, 4])) == (0.75 + 0.75 + 0.5 + 1.5) / 4


@rl.struct
class Lottery:
    """Action 0 pays 10 one time in eight, and action 1 always pays 1."""

    discount = 1.0
    time_limit = 1
    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, jnp.where(action == 0, 10.0 * jax.random.bernoulli(key, 1 / 8), 1.0), True

    def observe(self, state):
        return state


def lottery_estimates(**settings):
    rate = rl.schedules.Ramp(0.05, 0, 30_000)
    agent = rl.agent("dqn", approximator="table", learning_rate=rate, epsilon=1.0, lookahead=1, **settings)
    return agent.estimates(rl.train(KEY, agent, Lottery, steps=30_000).state, rl.Observation(0))


def test_quantiles_can_be_read_from_the_numpy_arrays_of_a_study():
    agent = rl.agent("dqn", quantiles=3, width=2, capacity=10)
    state = agent.init(KEY, rl.env("4x3"))
    obs = rl.Observation(1)
    np.testing.assert_allclose(agent.estimates(jax.device_get(state), obs).mean(axis=1), agent.q(state, obs))


@pytest.mark.slow
def test_dqn_learns_the_quantiles_of_the_return():
    np.testing.assert_allclose(lottery_estimates(quantiles=8, dueling=True), [[0] * 7 + [10], [1] * 8], atol=0.05)


@pytest.mark.slow
def test_prioritised_replay_does_not_bias_q_unless_asked_to():
    np.testing.assert_allclose(lottery_estimates(prioritised=True), [1.25, 1], atol=0.1)
    assert lottery_estimates(prioritised=True, importance_exponent=0.0)[0] > 1.8


@pytest.mark.parametrize("size", [1, 9, 100])
@pytest.mark.slow
def test_a_sum_tree_draws_in_proportion_to_the_weights(size):
    weights = np.random.default_rng(size).random(size) * (np.arange(size) % 3 != 1)
    tree = SumTree.of_zeros(size).with_weights(jnp.arange(size), jnp.full(size, 1e9))
    tree = tree.with_weights(jnp.tile(jnp.arange(size), 2), jnp.tile(weights, 2))
    assert tree.total == pytest.approx(weights.sum())
    counts = np.bincount(tree.sample(KEY, 100_000), minlength=size)
    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts / 100_000, weights / weights.sum(), atol=0.004)


@pytest.mark.slow
def test_a_priority_stays_with_its_transition_when_the_buffer_wraps():
    def step(n):
        return rl.Transition(n, 0 * n, 1.0 * n, n + 1, 0.0 * n, n < 0, n < 0)

    replay = Replay.empty(step(jnp.int32(0)), 7, 2, prioritised=True)
    for time in range(4):
        replay = replay.add(step(jnp.array([[0, 1]], jnp.int32) + 2 * time))
        if time == 2:
            replay = replay.with_priorities(jnp.arange(6), jnp.arange(6.0))
    batch, places, oversampling = replay.sample_by_priority(KEY, 200)
    assert set(batch.obs.tolist()) == set(range(2, 8))
    np.testing.assert_array_equal(places, batch.obs % 6)
    # The two new ones have the highest priority so far, 5.
    np.testing.assert_allclose(oversampling, np.minimum(batch.obs, 5) / 24 * 6, rtol=1e-6)


@rl.struct
class Target:
    """One step, which pays most at (12, −0.5), well away from the middle of the range."""

    discount = 1.0
    time_limit = 1
    observation_space = rl.Discrete(1)
    action_space = rl.Box((10, -1), (20, 0.2))

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, -jnp.sum(((action - jnp.array([12, -0.5])) / jnp.array([5, 0.6])) ** 2), True

    def observe(self, state):
        return state


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_best_action_is_found_in_a_lopsided_range_and_saved(name, tmp_path):
    agent = rl.agent(name, width=32, batch_size=32, capacity=2000, warm_up=300, learning_rate=5e-3)
    study = rl.sweep(agent, Target, seeds=1, steps=4000, out=tmp_path)
    action = rl.load(tmp_path, using=[Target]).run().policy(0)
    np.testing.assert_array_equal(action, study.run().policy(0))
    np.testing.assert_allclose((action - np.array([12, -0.5])) / np.array([5, 0.6]), 0, atol=0.12)
    if name == "sac":
        assert study.data.entropy.values[..., -1] == pytest.approx(-2, abs=0.5)


@pytest.mark.parametrize(
    ("name", "settings", "env", "message"),
    [
        ("sac", {}, "cartpole", "needs continuous actions"),
        ("td3", {"capacity": 1}, "pendulum", "capacity must be at least"),
        ("pqn", {}, "pendulum", "discrete"),
        ("pqn", {"minibatches": 5}, "cartpole", "minibatches must divide"),
        ("dqn", {"priority_exponent": 0.5}, "cartpole", "prioritised=true"),
        ("dqn", {"approximator": "gru"}, "cartpole", "ppo or pqn"),
        ("ppo", {"approximator": "gru", "unroll": 5}, "t-maze", "unroll must divide"),
    ],
)
def test_what_cannot_work_is_refused(name, settings, env, message):
    with pytest.raises(rl.InputError, match=message):
        rl.train(KEY, rl.agent(name, **settings), env, steps=2000)


def test_settings_are_checked_together_whatever_their_kinds():
    agent = rl.agent("dqn", prioritised=True, importance_exponent="ramp")
    assert agent.importance_exponent == rl.schedules.Ramp(0.4, 1)
    space = SearchSpace.of({"importance_exponent": ["ramp"], "prioritised": [True]})
    (config,) = configurations(Configuration(rl.agent("dqn"), rl.env("cartpole")), space)
    assert config.agent == agent
    with pytest.raises(rl.InputError, match="prioritised=true"):
        configurations(config, SearchSpace.of({"prioritised": [False]}))


@rl.struct
class ScaledTarget(Target):
    scale: float = 1.0

    def step(self, key, state, action):
        state, reward, terminated = Target.step(self, key, state, action)
        return state, self.scale * (reward + 1), terminated


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_best_action_and_its_value_are_found_at_any_scale_of_reward(name):
    agent = rl.agent(name, width=32, batch_size=32, capacity=2000, warm_up=300, learning_rate=5e-3)
    study = rl.sweep(agent, ScaledTarget, {"scale": [1e-4, 1e4]}, seeds=1, steps=4000)
    for scale in 1e-4, 1e4:
        run = study.run(scale=scale)
        np.testing.assert_allclose((run.policy(0) - np.array([12, -0.5])) / np.array([5, 0.6]), 0, atol=0.12)
        assert run.policy.utility(0) / scale == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("dqn", 3000), ("pqn", 3072), ("bayes", 1000)])
def test_small_rewards_are_learned_as_those_of_size_1_are(name, steps):
    """Powers of two round alike, so the runs take the very same actions."""

    def trained(scale):
        world = rl.env("4x3", exits={(4, 3): scale, (4, 2): -scale}, step_reward=-scale / 32)
        run = rl.train(KEY, name, world, steps=steps)
        return run.policy.utility(np.arange(11)) / scale, run.metrics.get("loss", 0) / scale**2

    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), trained(2.0**-14), trained(1.0))
    if name != "bayes":
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), trained(2.0**14), trained(2.0**7))


def test_a_unit_of_reward_follows_the_rewards_until_learning_begins_and_then_gives_way_slowly():
    def size_after(*rewards_and_flags):
        unit = RewardUnit.start()
        for reward, has_learned in rewards_and_flags:
            unit = unit.add(jnp.array([0, reward]), jnp.array(has_learned))
        return round(float(unit.size), 6)

    assert size_after((0.0, False)) == size_after((-0.01, False), (7.0, False)) == 1
    assert size_after((0.0, True), (-0.01, True)) == size_after((-0.01, False), (1.0, True)) == 0.01
    assert size_after((-200.0, False)) == size_after((1.0, False), (1000.0, True)) == 10
