"""Recurrent and convolutional networks, and the environments that need them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl as rl
from jaxrl.approximators.recurrent import WithMemory
from jaxrl.envs import lane
from jaxrl.kernels.convolutions import convolution
from jaxrl.rules.epochs import Epochs

KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_sequence_gives_what_its_steps_gave_one_by_one_and_forgets_at_a_reset():
    network = rl.approximators.GRU(width=16)
    function = network.init(KEY, rl.Box.unbounded(2), 3)
    steps = []
    for time, value in enumerate(jax.random.normal(KEY, (5, 2))):
        memory = network.first_memory() if time in (0, 3) else function.next_memory(steps[-1])
        steps.append(WithMemory(value, memory))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *steps)

    def outputs(values):
        return function.on_batch(WithMemory(values, stacked.memory, times=5))

    np.testing.assert_allclose(jax.jit(outputs)(stacked.value), [function(step) for step in steps], atol=1e-6)
    depends = np.abs(jax.jit(jax.jacobian(outputs))(stacked.value)).sum(axis=(1, 3)) > 0
    episode = np.array([0, 0, 0, 1, 1])
    np.testing.assert_array_equal(depends, np.tril(episode[:, None] == episode))


def test_each_epoch_holds_every_step_once_in_whole_sequences():
    rows = Epochs(epochs=2, minibatches=3, rollout=8, environments=3, length=4).shuffled(KEY, jnp.arange(24))
    np.testing.assert_array_equal(np.sort(rows.reshape(2, 24)), [np.arange(24)] * 2)
    np.testing.assert_array_equal(np.diff(rows.reshape(6, 4, 2), axis=1), 3)


@pytest.mark.slow
def test_only_an_agent_with_memory_solves_the_t_maze(tmp_path):
    axes = {"approximator": ["gru", "mlp"], "width": [16]}
    rl.sweep("ppo", rl.env("t-maze", length=5), axes, seeds=2, steps=30_000, evaluation_episodes=400, out=tmp_path)
    study = rl.load(tmp_path)
    with_memory, without = study.table().set_index("approximator")["return"][["gru", "mlp"]]
    assert with_memory > 0.95 and without == pytest.approx(0.5, abs=0.07)
    assert rl.rollout(rl.env("t-maze", length=5), study.best().policy, episodes=200).returns.mean() > 0.95


@pytest.mark.parametrize(("shape", "stride"), [((5, 4), 1), ((6, 7), 2), ((1, 2), 2)])
@pytest.mark.slow
def test_the_cpus_convolution_is_the_usual_one(shape, stride):
    arguments = jax.random.normal(KEY, (2, *shape, 3)), jax.random.normal(KEY, (3, 3, 3, 4))

    def results(convolve):
        def features(images, weights):
            return convolve(images, weights, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

        outputs, pull_back = jax.vjp(features, *arguments)
        return outputs, *pull_back(jnp.sin(outputs))

    for ours, usual in zip(
        jax.jit(results, static_argnums=0)(convolution), results(lax.conv_general_dilated), strict=True
    ):
        np.testing.assert_allclose(ours, usual, atol=1e-4)


def test_the_lane_by_hand():
    env = rl.env("lane", gust=0, bend=0.03)
    state = lane.State(jnp.asarray(1.9), jnp.asarray(0.1), jnp.full(3, np.pi / 2))
    for steering, heading, reward in (-1, -0.03, 1), (0.5, 0.12, 0):
        outcome = env.step(KEY, state, jnp.array([steering]))
        np.testing.assert_allclose(outcome.state[:2], [1.9 + np.sin(heading), heading], rtol=1e-5)
        assert (outcome.reward, outcome.terminated) == (reward, not reward)
    # A metre left of the centre of a straight road, the car has 1 m of road to its left and 3 m to its right.
    image = env.observe(lane.State(jnp.ones(()), jnp.zeros(()), jnp.zeros(3)))
    np.testing.assert_array_equal(image, [[0] * 6 + [255] * 8 + [0] * 2] * 12)


@pytest.mark.parametrize("camera", [True, False])
@pytest.mark.slow
def test_the_expert_keeps_its_lane_and_a_straight_course_does_not(camera):
    env = rl.env("lane", camera=camera)
    assert rl.rollout(env, "expert", episodes=50).returns.min() == 500
    assert rl.rollout(env, lambda obs: jnp.zeros(1), episodes=50).returns.max() < 200


def test_few_environments_have_an_expert():
    with pytest.raises(rl.InputError, match="no expert"):
        rl.rollout("cartpole", "expert", episodes=1)


@pytest.mark.slow
def test_dagger_keeps_the_lane_from_images_and_is_saved(tmp_path):
    shown = rl.rollout(rl.env("lane", time_limit=20), "expert", episodes=1)
    axes = {"iterations": [10], "batch_size": [64]}
    rl.imitate("lane", shown, axes, expert="expert", seeds=2, out=tmp_path)
    policy = rl.load(tmp_path).run().policy
    assert np.mean(rl.rollout("lane", policy, episodes=100, seed=5).returns == 500) >= 0.95


@pytest.mark.slow
def test_a_file_is_read_for_the_observations_that_the_settings_give(jaxrl, tmp_path):
    jaxrl(f"rollout lane camera=false --policy expert --episodes 1 --out {tmp_path}/shown.csv")
    study = rl.imitate("lane", tmp_path / "shown.csv", {"camera": [False], "iterations": [2]})
    assert study.scores.min() == 500


@pytest.mark.parametrize("name", ["dqn", "pqn", "ppo", "sac", "td3"])
def test_images_get_convolutions_unless_an_mlp_is_asked_for(name):
    def network(env, **settings):
        return rl.agent(name, **settings).prepare(env).approximator

    images = rl.env("lane")
    assert network(images, width=32) == rl.approximators.Conv(width=32)
    assert network(images, approximator="mlp") == rl.approximators.MLP()
    assert isinstance(network(rl.env("lane", camera=False)), rl.approximators.MLP)
    with pytest.raises(rl.InputError, match="activation is for an MLP"):
        network(images, activation="swish")
