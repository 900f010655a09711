"""Policy gradients against exact ones, and control of the helicopter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_agents import step

import jaxrl as rl
from jaxrl.core import keys
from jaxrl.interface.episodes import Actor
from jaxrl.interface.update_keys import Clock, UpdateKeys

KEY = jax.random.key(0)
HOVER = rl.env("hover")


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.slow
def test_reinforces_mean_gradient_is_the_exact_one(baseline):
    beta, world = 1.5, rl.env("4x3")
    preferences = np.random.default_rng(0).normal(0, 0.3, (11, 4)) + np.eye(4)[rl.solve(world).policy]

    def value(preferences):
        return rl.evaluate(
            world, np.exp(beta * preferences) / np.exp(beta * preferences).sum(1, keepdims=True)
        ).start_value

    nudges = 1e-5 * np.eye(44).reshape(44, 11, 4)
    exact = np.reshape([(value(preferences + nudge) - value(preferences - nudge)) / 2e-5 for nudge in nudges], (11, 4))

    @rl.struct
    class Started:
        def init(self, key, space, outputs):
            table = rl.approximators.Table().init(key, space, outputs)
            return dataclasses.replace(table, weights=jnp.asarray(preferences[:, :outputs]))

    agent = rl.agents.Reinforce(1.0, beta=beta, baseline=baseline, normalise=False, approximator=Started())
    runs = jax.vmap(lambda key: rl.train(key, agent, world, episodes=1))(jax.random.split(KEY, 40_000))
    samples = np.asarray(runs.state.actor.parameters.function.weights) - preferences
    assert np.all(np.abs(samples.mean(0) - exact) <= 4 * samples.std(0) / 200 + 1e-6)
    assert np.linalg.norm(samples.mean(0) - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.slow
def test_reinforce_finds_the_short_corridors_stochastic_optimum():
    # Action 1 goes right, except in the second state. The agent cannot tell the states apart.
    corridor = rl.envs.Tabular.from_rows([0, 0, 1, 1, 2, 2], [0, 1] * 3, [0, 1, 2, 0, 1, 3], 1, -1)
    blind = rl.approximators.Linear(lambda obs: jnp.ones(1))
    study = rl.sweep(rl.agents.Reinforce(0.002, approximator=blind), corridor, seeds=32, steps=200_000)
    chances = [study.run(seed=seed).policy.distribution(0).probabilities[1] for seed in range(32)]
    assert np.mean(chances) == pytest.approx(2 - 2**0.5, abs=0.01)
    assert study.table()["return"][0] == pytest.approx(-11.657, abs=0.05)


def share_aloft(act):
    """Over 500 episodes on keys that no training used."""

    def episode(key):
        def step(state, key):
            state, _, lost = HOVER.step(key, state, act(key, HOVER.observe(state)))
            return state, lost

        start_key, *others = jax.random.split(key, 2)
        return ~jax.lax.scan(step, HOVER.reset(start_key), jax.random.split(others[0], HOVER.time_limit))[1].any()

    return jax.vmap(episode)(jax.random.split(jax.random.key(999), 500)).mean()


@pytest.mark.parametrize("agent", ["pegasus", "ppo"])
@pytest.mark.slow
def test_the_helicopter_stays_aloft(agent):
    study = rl.sweep(agent, HOVER, seeds=2, steps=500_000)
    for policy in (study.run(seed=seed).policy for seed in range(2)):
        assert share_aloft(lambda key, obs, policy=policy: policy(obs, jax.random.fold_in(key, 1))) >= 0.95


@pytest.mark.slow
def test_no_constant_control_keeps_it_aloft():
    controls = jnp.stack(jnp.meshgrid(jnp.linspace(-0.2, 0.2, 5), jnp.linspace(-0.1, 0.1, 5)), axis=-1).reshape(-1, 2)
    assert jax.vmap(lambda control: share_aloft(lambda *_: control))(controls).max() < 0.05


def test_still_air_is_an_equilibrium_and_a_step_follows_the_equations():
    calm = rl.env("hover", gust=0)
    np.testing.assert_allclose(calm.step(KEY, jnp.zeros(8), jnp.zeros(2)).state, 0, atol=1e-7)
    rates = calm.step(KEY, jnp.zeros(8).at[2].set(0.5).at[6].set(2), jnp.ones(2)).state[3:6] / 0.05
    np.testing.assert_allclose(rates, [14.8 * np.sin(0.5) + 0.6, 14.8 * np.cos(0.5) - 9.8, 5.3], rtol=1e-5)


@pytest.mark.slow
def test_shared_random_numbers_cut_the_variance_of_a_comparison():
    agent = rl.agents.Pegasus(directions=1, scenarios=400, spread=0.002, horizon=200)
    state = agent.init(keys.key_at(jnp.zeros(2, jnp.uint32), 0, 0, 0), HOVER)

    def play(run):
        update_keys = UpdateKeys(jnp.uint32([0, run]), Clock(jnp.uint32(0), jnp.uint32(0)), keys.unchanged)
        _, played = agent.collection.collect(Actor(agent, state, HOVER), None, update_keys)
        return played.transition, played.episode_score

    steps, scores = play(0)
    ahead, behind = scores[steps.ended.argmax(axis=0), jnp.arange(800)].reshape(2, 400)
    assert np.var(ahead - behind) < 0.2 * np.var(ahead - np.roll(behind, 1))
    np.testing.assert_array_equal(play(1)[1], scores)


def test_continuous_actions_are_held_to_their_bounds_and_nan_marks_the_run():
    @rl.struct
    class Constant:
        level: float = 1.0

        def init(self, key, env):
            return ()

        def act(self, key, state, obs):
            return self.policy(state, obs)

        def update(self, key, state, step):
            return state

        def policy(self, state, obs):
            return jnp.full(2, jnp.sqrt(self.level))

    table = rl.sweep(Constant(), HOVER, {"level": [1, 49, -1]}, seeds=2, steps=100).table()
    assert table["return"][0] == table["return"][1] and table.diverged.tolist() == [0, 0, 2]


def test_two_actor_critic_updates_by_hand():
    agent = rl.agents.ActorCritic(learning_rate=0.1, critic_rate=0.5, trace_decay=0.5, critic_decay=0.25)
    state = agent.init(KEY, rl.envs.Tabular.from_rows([0, 0, 1, 1], [0, 1] * 2, [1, 1, 2, 2], 1, 0))
    # δ = 2, which is also its own recent size. The score of action 1 is (−½, ½).
    state = agent.update(KEY, state, step(0, 1, 2, 1, discount=0.8))
    np.testing.assert_allclose(state.actor.function.weights[0], [-0.05, 0.05], rtol=1e-5)
    np.testing.assert_allclose(state.critic.function.weights[:, 0], [1, 0, 0])
    # δ = −4. The first state's traces have faded by γ λ = 0.4 and γ λ_c = 0.2.
    state = agent.update(KEY, state, step(1, 0, -4, 2, ended=True))
    change = 0.1 * -4 / np.sqrt((0.999 * 4 + 16) / 1.999)
    first = 0.05 + change * 0.4 * 0.5
    np.testing.assert_allclose(
        state.actor.function.weights[:2], [[-first, first], [change / 2, -change / 2]], rtol=1e-4
    )
    np.testing.assert_allclose(state.critic.function.weights[:, 0], [1 + 0.5 * -4 * 0.2, 0.5 * -4, 0], rtol=1e-5)
    assert not np.any(state.actor_trace.function.weights) and not np.any(state.critic_trace.weights)


@pytest.mark.slow
def test_actor_critics_default_rates_suit_a_network():
    with_network = rl.sweep(rl.agent("actor-critic", approximator="mlp"), "cartpole", seeds=4, steps=30_000)
    assert not with_network.data.diverged.any() and with_network.scores.mean() > 200


@pytest.mark.slow
def test_pegasus_learns_a_table_with_its_defaults():
    study = rl.sweep("pegasus", "4x3", seeds=8, steps=200_000, reports=1)
    assert study.summary["return"][0] > 0.7


@rl.struct
class Aim:
    """Each step costs the miss from 0.8 x − 0.4, which a linear policy can hit. An untrained one returns −0.43."""

    length: int = 1
    discount = 0.9
    time_limit = 50
    observation_space = rl.Box(0, 1, shape=1)
    action_space = rl.Box(-1, 1, shape=1)

    def reset(self, key):
        return jax.random.uniform(key, (1,)), 0

    def step(self, key, state, action):
        x, steps = state
        miss = jnp.abs(action + 0.4 - 0.8 * x)[0]
        return (jax.random.uniform(key, (1,)), steps + 1), -miss / self.length, steps + 1 >= self.length

    def observe(self, state):
        return state[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "approximator"), [("actor-critic", None), ("actor-critic", "tiles"), ("reinforce", None)]
)
def test_a_gaussian_policy_keeps_what_it_has_learned_as_it_narrows(name, approximator):
    study = rl.sweep(rl.agent(name, approximator=approximator), Aim, {"length": [1, 20]}, seeds=16, steps=50_000)
    assert study.scores.min() > -0.2


@pytest.mark.slow
@pytest.mark.parametrize(("env", "least"), [("hover", 120), ("cartpole", 400)])
def test_a_linear_actor_critic_learns_with_its_default_rates(env, least):
    study = rl.sweep(rl.agent("actor-critic", approximator="linear"), env, seeds=8, steps=300_000)
    assert not study.diverged.any() and np.median(study.scores) > least


def test_a_steadied_score_shrinks_each_mean_by_its_own_variance():
    policy = rl.approximators.build_policy(None, KEY, rl.Discrete(1), rl.Box(-1, 1, shape=3))
    sigmas = np.exp(-0.7) * np.array([0.1, 1, 2])
    policy = dataclasses.replace(policy, log_std=jnp.log(sigmas))
    action = jnp.array([0.02, -0.3, 0.5])
    plain, steadied = (policy.score(rl.Observation(0), action, steadied=flag) for flag in (False, True))
    np.testing.assert_allclose(plain.function.weights[0], action / sigmas**2, rtol=1e-5)
    np.testing.assert_allclose(steadied.function.weights[0], action / sigmas**2 * np.array([0.01, 1, 1]), rtol=1e-5)
    np.testing.assert_allclose(steadied.log_std, (action / sigmas) ** 2 - 1, rtol=1e-5)
