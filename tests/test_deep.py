"""DQN, PPO and their parts."""

import collections
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl as rl
from jaxrl.agents import ppo
from jaxrl.core.batches import Batch
from jaxrl.core.distributions import Gaussian, Softmax
from jaxrl.engine import backends, chunks
from jaxrl.engine.experiment import Experiment
from jaxrl.kernels.descents import Objective
from jaxrl.rules import returns, sampling
from jaxrl.rules.replay import Replay
from jaxrl.rules.scales import Moments

KEY = jax.random.key(0)


def counting(first, times, environments, ends=()):
    """Step n goes from n to n + 1 and pays n."""
    n = np.arange(first, first + times * environments, dtype=np.int32).reshape(times, environments)
    return rl.Transition(n, 0 * n, 1.0 * n, n + 1, 0.5 + 0 * n, n < 0, np.isin(n, ends))


EXAMPLE = jax.tree.map(lambda leaf: leaf[0, 0], counting(0, 1, 1))


@pytest.mark.parametrize(
    ("capacity", "times"), [(c, t) for c, t in itertools.product(range(1, 6), (1, 2, 3)) if t <= c]
)
@pytest.mark.slow
def test_replay_agrees_with_a_deque(capacity, times):
    replay, recent = Replay.empty(EXAMPLE, 2 * capacity, 2), collections.deque(maxlen=2 * capacity)
    added = jax.jit(lambda replay, steps: (new := replay.add(steps), new.sample(KEY, 2000).obs))
    for first in range(0, 7 * 2 * times, 2 * times):
        replay, sampled = added(replay, counting(first, times, 2))
        recent.extend(range(first, first + 2 * times))
        values, counts = np.unique(sampled, return_counts=True)
        assert values.tolist() == list(recent) and counts.min() > 0.75 * 2000 / len(recent)


@pytest.mark.slow
def test_n_step_returns_stop_at_an_episodes_end_and_at_the_newest_step():
    replay = Replay.empty(EXAMPLE, 6)
    batch = replay.add(counting(0, 4, 1)).add(counting(4, 4, 1, ends=[5])).sample(KEY, 200, lookahead=3)
    found = {
        tuple(map(float, row)) for row in zip(batch.obs, batch.reward, batch.next_obs, batch.discount, strict=True)
    }
    assert found == {
        (2, 4.5, 5, 1 / 8),
        (3, 6.25, 6, 1 / 8),
        (4, 6.5, 6, 1 / 4),
        (5, 5, 6, 1 / 2),
        (6, 9.5, 8, 1 / 4),
        (7, 7, 8, 1 / 2),
    }


@pytest.mark.parametrize("quota", [None, np.ones(4, np.int32)], ids=["steps", "episodes"])
@pytest.mark.slow
def test_a_dqn_run_needs_little_beyond_its_buffer_and_networks(quota):
    def needs(capacity):
        alike = Batch.of([Experiment(rl.agent("dqn", capacity=capacity), rl.env("cartpole"))]).take(np.zeros(4, int))
        setups = chunks.training_setups(alike, np.zeros((4, 2), np.uint32), quota)
        carry = chunks.start(setups)
        analysis = backends.compiled(backends.PLAIN, jax.device_put(setups), carry, jax.devices()[0]).memory_analysis()
        assert analysis.alias_size_in_bytes >= sum(leaf.nbytes for leaf in jax.tree.leaves(carry.learned))
        return analysis.temp_size_in_bytes, analysis.alias_size_in_bytes

    (temporary, state), (with_more, _) = needs(rl.agents.DQN().capacity), needs(400_000)
    assert temporary < 0.25 * state and with_more < 1.01 * temporary


@pytest.mark.slow
def test_results_keep_buffers_only_if_asked_and_pausing_changes_nothing():
    agent = rl.agent("dqn", width=8, capacity=100, warm_up=20)
    light, heavy, paused = (
        rl.sweep(agent, "cartpole", seeds=2, episodes=60, reports=reports, keep_buffers=keep).run().state
        for reports, keep in [(1, False), (1, True), (9, True)]
    )
    assert light.replay.rows.data is light.target.data is light.online.moments.data is None
    assert heavy.replay.rows.data["float32"].shape[:2] == (10, 10)
    jax.tree.map(np.testing.assert_array_equal, light.online.parameters, heavy.online.parameters)
    jax.tree.map(np.testing.assert_array_equal, (heavy.online, heavy.target), (paused.online, paused.target))


@pytest.mark.parametrize("options", [{}, {"dueling": True, "double": False}], ids=["double", "dueling"])
@pytest.mark.slow
def test_dqn_learns_the_exact_action_values(options):
    agent = rl.agent(
        "dqn", epsilon=1, lookahead=1, width=32, environments=40, capacity=400_000, target_period=2000, **options
    )
    state, exact = rl.train(KEY, agent, "4x3", steps=400_000).state, rl.solve("4x3")
    q = jax.vmap(lambda obs: agent.q(state, rl.Observation(obs)))(jnp.arange(11))
    np.testing.assert_allclose(q[~exact.terminal], exact.q[~exact.terminal], atol=0.05)


def test_advantages_by_hand():
    # The second step is cut short and the fourth terminates.
    steps = rl.Transition(0, 0, jnp.ones(4), 0, jnp.array([0.5, 0.5, 0.5, 0]), jnp.arange(4) == 3, jnp.arange(4) == 1)
    found = returns.generalised_advantages(steps, jnp.array([1, 2, 3, 4.0]), jnp.array([2, 10, 4, 99.0]), 0.5)
    np.testing.assert_allclose(found, [1 + 0.25 * 4, 4, 0 + 0.25 * -3, -3])


def test_distributions_against_scipy():
    gaussian, reference = Gaussian(jnp.array([1.0, -2]), jnp.log(jnp.array([0.5, 3]))), stats.norm([1, -2], [0.5, 3])
    assert gaussian.log_probability(jnp.zeros(2)) == pytest.approx(reference.logpdf(0).sum())
    assert gaussian.entropy == pytest.approx(reference.entropy().sum())
    np.testing.assert_allclose(jax.vmap(gaussian.sample)(jax.random.split(KEY, 9999)).std(axis=0), [0.5, 3], rtol=0.03)
    softmax = Softmax.of(jnp.log(jnp.array([1.0, 0, 3])))
    assert softmax.entropy == pytest.approx(stats.entropy([1, 3]))
    assert softmax.log_probability(2) == pytest.approx(np.log(0.75))


def test_running_moments():
    data, seen = np.random.default_rng(0).normal(5, 3, (4, 50, 2)) + np.arange(4)[:, None, None], Moments.start(2)
    for batch in data:
        seen = seen.add(jnp.asarray(batch))
    np.testing.assert_allclose([seen.mean, seen.variance], [data.mean(axis=(0, 1)), data.var(axis=(0, 1))], rtol=1e-5)


@pytest.mark.parametrize("length", [3, 5000])
def test_shuffles_are_permutations(length):
    orders = np.asarray(sampling.shuffles(KEY, 60, length))
    assert (np.sort(orders) == np.arange(length)).all() and len(np.unique(orders, axis=0)) == (6 if length == 3 else 60)


@pytest.mark.slow
def test_ppo_defaults_balance_the_pole():
    assert rl.sweep("ppo", "cartpole", seeds=8, steps=200_000).table()["return"][0] >= 475


@pytest.mark.slow
def test_a_linen_module_of_the_users():
    def make(outputs):
        return nn.Sequential([nn.Dense(16), nn.LayerNorm(), nn.gelu, nn.Dense(outputs)])

    agent = rl.agents.PPO(approximator=rl.approximators.Network(make))
    assert rl.sweep(agent, "cartpole", seeds=2, steps=50_000).table()["return"][0] > 100
    with pytest.raises(rl.InputError, match=r"approximators\.Network"):
        rl.agents.PPO(approximator=make(2))
    with pytest.raises(rl.InputError, match=r"must give \[batch, 2\]"):
        rl.sweep(
            rl.agents.DQN(approximator=rl.approximators.Network(lambda _: nn.Dense(7))), "cartpole", seeds=1, steps=10
        )


@pytest.mark.slow
def test_the_mlp_computes_what_flaxs_dense_layers_do():
    function = rl.approximators.MLP(width=50, depth=1).init(KEY, rl.Box.unbounded(200), 3)
    layers = {
        f"layers_{2 * at}": {"kernel": kernel, "bias": bias} for at, (kernel, bias) in enumerate(function.weights)
    }
    module, x = nn.Sequential([nn.Dense(50), nn.tanh, nn.Dense(3)]), jnp.linspace(-1, 1, 200)
    np.testing.assert_allclose(function(x), module.apply({"params": layers}, x), atol=1e-5)
    flax_spread = float(module.init(KEY, x)["params"]["layers_0"]["kernel"].std())
    assert function.weights[0][0].std() == pytest.approx(flax_spread, rel=0.03)


@pytest.mark.slow
def test_without_replay_a_network_forgets():
    agent = rl.agent("dqn", width=32, batch_size=32, learning_rate=1e-3)
    curves = rl.sweep(agent, "cartpole", {"capacity": [30, 200_000]}, seeds=8, steps=200_000).data.online_return
    peaks = curves.max("step").mean("seed")
    without, with_replay = peaks - curves.isel(step=slice(-5, None)).mean(["step", "seed"])
    assert peaks.min() > 400 and without > 100 > with_replay


def test_replay_keeps_whole_numbers_that_a_float_would_round():
    large = np.array([[2**24 + 1, 2**31 - 3]], np.int32)
    steps = rl.Transition(large, large - 2, 0.0 * large, large + 1, 0.0 * large, large < 0, large < 0)
    replay = Replay.empty(EXAMPLE, 6, 2).add(steps)
    batch = replay.sample(KEY, 50, lookahead=2)
    assert set(batch.obs.tolist()) == set(large[0].tolist())
    np.testing.assert_array_equal([batch.action + 2, batch.next_obs - 1], [batch.obs] * 2)


@pytest.mark.slow
def test_ppos_loss_and_its_entropy_bonus_by_hand():
    # π is (¼, ¾). The ratios are 1.5, 0.5, 1.5 and 0.5, and the advantages standardise to 1, 1, −1 and −1.
    table = rl.approximators.Table()
    actor = rl.approximators.build_policy(table, KEY, rl.Discrete(1), rl.Discrete(2))
    actor = jax.tree.map(lambda _: jnp.log(jnp.array([[1.0, 3.0]])), actor)
    before = jnp.log(jnp.array([0.75 / 1.5, 0.25 / 0.5, 0.25 / 1.5, 0.25 / 0.5]))
    advantages = rl.rules.standardised(jnp.array([7.0, 7, 3, 3]))
    batch = ppo.Sample(rl.Observation(jnp.zeros(4, int)), jnp.array([1, 0, 0, 0]), before, advantages, jnp.arange(4.0))
    gain, entropy = (1.2 + 0.5 - 1.5 - 0.8) / 4, 0.25 * np.log(4) + 0.75 * np.log(4 / 3)
    for bonus in 0, 0.5:
        agent = rl.agents.PPO(clip=0.2, entropy_bonus=bonus)
        actor_loss = Objective(agent._distributions, agent._actor_loss).mean_loss
        (loss, metrics), slope = jax.value_and_grad(actor_loss, has_aux=True)(actor, batch)
        assert metrics["entropy"] == pytest.approx(entropy)
        assert metrics["approx_kl"] == pytest.approx(-np.log(0.75) / 2)
        assert loss == pytest.approx(-gain - bonus * entropy, abs=1e-6)
        # Only the second and third are not clipped, and ∂H/∂h₀ = π₀ π₁ log(π₁ / π₀).
        first = -(0.5 - 1.5) * 0.75 / 4 - bonus * 3 / 16 * np.log(3)
        np.testing.assert_allclose(slope.function.weights, [[first, -first]], atol=1e-6)
    critic = jax.tree.map(jnp.ones_like, table.init(KEY, rl.Discrete(1), 1))
    critic_loss, _ = Objective(agent._values, ppo._critic_loss).mean_loss(critic, batch)
    assert critic_loss == pytest.approx((1 + 0 + 1 + 4) / 4 / 2)
