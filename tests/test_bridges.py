"""The pendulum, pgx and MuJoCo Playground, each stepped beside its original."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest

import jaxrl as rl

KEY = jax.random.key(0)


def test_the_pendulum_is_gymnasiums():
    theirs = gymnasium.make("Pendulum-v1", g=7.0)
    theirs.reset(seed=0)
    ours = rl.env("pendulum", gravity=7.0)
    assert ours.time_limit == theirs.spec.max_episode_steps
    step = jax.jit(ours.step)
    state = jnp.array(theirs.unwrapped.state)
    speeds = []
    for share in np.random.default_rng(0).uniform(0.5, 1, 200):
        # To push the way that it is going spins it, so the angle wraps and the speed reaches its limit.
        torque = 2 * share * np.sign(state[1])
        theirs.unwrapped.state = np.array(state, float)
        obs, reward, *_ = theirs.step(np.array([torque]))
        outcome = step(KEY, state, jnp.array([torque]))
        state = outcome.state
        np.testing.assert_allclose([*ours.observe(state), outcome.reward], [*obs, reward], atol=1e-4)
        speeds.append(abs(obs[2]))
    assert max(speeds) == 8


@pytest.mark.parametrize("name", ["minatar-breakout", "2048"])
@pytest.mark.slow
def test_a_pgx_game_is_played_as_pgx_plays_it(name):
    ours, theirs = rl.env(f"pgx:{name}"), pgx.make(name)
    our_step, their_step = jax.jit(ours.step), jax.jit(theirs.step)
    state, original = ours.reset(KEY), theirs.init(KEY)
    for key in jax.random.split(KEY, 1000):
        legal = ours.legal(state)
        np.testing.assert_array_equal(True if legal is None else legal, original.legal_action_mask)
        action = jax.random.categorical(key, jnp.log(original.legal_action_mask))
        outcome, original = our_step(key, state, action), their_step(original, action, key)
        state = outcome.state
        np.testing.assert_array_equal(ours.observe(state), original.observation)
        assert (outcome.reward, outcome.terminated) == (original.rewards[0], original.terminated)
        if original.terminated:
            break
    assert outcome.terminated


@pytest.mark.slow
def test_a_pgx_study_grows_and_loads(tmp_path):
    agent = rl.agent("pqn", approximator="conv", channels=2, width=4, rollout=4)
    for steps in 128, 256:
        study = rl.sweep(agent, "pgx:minatar-breakout", seeds=1, steps=steps, out=tmp_path)
    loaded = rl.load(tmp_path)
    assert loaded.table().equals(study.table())
    assert loaded.run().policy(np.zeros((10, 10, 4), bool)) in range(3)


@pytest.mark.parametrize(
    ("name", "message"), [("sparrow_mahjong", "3 players"), ("minatar-brekout", "minatar-breakout")]
)
def test_other_pgx_names_are_refused(name, message):
    with pytest.raises(rl.InputError, match=message):
        rl.env(f"pgx:{name}")


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
def test_a_playground_robot_moves_as_the_original_does():
    playground = pytest.importorskip("mujoco_playground", reason="playground is an extra")
    ours = rl.env("playground:CartpoleSwingup")
    theirs = playground.registry.load("CartpoleSwingup", config_overrides={"impl": "jax"})
    assert (ours.time_limit, ours.observation_space.size, ours.action_space.size) == (1000, 5, 1)
    our_step, their_step = jax.jit(ours.step), jax.jit(theirs.step)
    state = original = jax.jit(ours.reset)(KEY)
    for action in jax.random.uniform(KEY, (50, 1), minval=-1):
        outcome, original = our_step(KEY, state, action), their_step(original, action)
        state = outcome.state
        np.testing.assert_array_equal(ours.observe(state), original.obs)
        assert (outcome.reward, outcome.terminated) == (original.reward, original.done)
