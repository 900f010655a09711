"""Optax's optimisers and schedules, and the metrics of the agents that use them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import Forever

import jaxrl as rl

KEY = jax.random.key(0)
PPO = rl.agent("ppo", width=4, rollout=8, epochs=1)


@pytest.mark.parametrize(
    "name",
    [name if name in ("adam", "rprop") else pytest.param(name, marks=pytest.mark.slow) for name in rl.optimisers.NAMES],
)
def test_steps_are_those_of_optax(name):
    rng = np.random.default_rng(0)

    def like_parameters():
        return {"a": jnp.float32(rng.normal(size=(3, 2))), "b": jnp.float32(rng.normal(size=3000)), "c": jnp.ones(2)}

    expected = like_parameters()
    optimiser = rl.agent("ppo", optimiser=name).optimiser
    reference = optax.chain(optax.clip_by_global_norm(2.0), vars(optax)[name](0.1))
    state = rl.OptimiserState.start(expected, optimiser)
    moments = reference.init(expected)
    step = jax.jit(lambda state, gradient: state.step(gradient, 0.1, optimiser, 2.0))
    with jax.numpy_rank_promotion("allow"):
        update = jax.jit(reference.update)
        for _ in range(3):
            gradient = like_parameters()
            state = step(state, gradient)
            changes, moments = update(gradient, moments, expected)
            expected = optax.apply_updates(expected, changes)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5), state.parameters, expected)


@pytest.mark.parametrize(
    "make",
    [optax.inject_hyperparams(optax.sgd), lambda rate: optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(rate), 1)],
    ids=["injected", "nested"],
)
def test_an_optimiser_that_keeps_its_rate_in_its_state_gets_each_one(make):
    optimiser = rl.agent("ppo", optimiser=make).optimiser
    state = rl.OptimiserState.start(jnp.zeros(()), optimiser)
    for rate in 0.25, 0.125:
        state = state.step(jnp.ones(()), rate, optimiser)
    assert state.parameters == -0.375


def with_momentum(rate):
    return optax.sgd(rate, momentum=0.9)


@pytest.mark.slow
def test_optimisers_are_swept_and_their_policies_load_without_them(tmp_path):
    axes = {"optimiser": [optax.lion, with_momentum], "learning_rate": [1e-3, 1e-2]}
    study = rl.sweep(PPO, Forever, axes, seeds=1, steps=64, out=tmp_path)
    assert study.table().optimiser.tolist() == ["lion", "lion", "with_momentum", "with_momentum"]
    utilities = [float(rl.load(tmp_path).run_at(row, 0).policy.utility(0)) for row in range(4)]
    assert len(set(utilities)) == 4 and utilities == [study.run_at(row, 0).policy.utility(0) for row in range(4)]
    with pytest.raises(rl.InputError, match="give the schedule as learning_rate"):
        rl.train(KEY, rl.agent(PPO, optimiser=lambda rate: optax.sgd(float(rate))), Forever, steps=32)
    with pytest.raises(rl.InputError, match="function of the learning rate"):
        rl.agent("ppo", optimiser=optax.lion(1e-3))


def test_a_lambda_names_its_own_run():
    schedules = [lambda count: 0.5, lambda count: 0.25]
    study = rl.sweep(rl.agent("td", policy=[0]), Forever, {"learning_rate": schedules}, seeds=1, steps=1)
    assert [study.run(learning_rate=each).policy.utility(0) for each in schedules] == [0.5, 0.25]


def test_an_optax_schedule_counts_from_0(tmp_path):
    # The rates are 1, ½, 0, 0, and each target is 1 + 0.9 U.
    agent = rl.agent("td", policy=[0], learning_rate=optax.linear_schedule(1.0, 0.0, 2))
    study = rl.sweep(agent, Forever, seeds=1, steps=4, out=tmp_path)
    assert study.run().policy.utility(0) == pytest.approx(1.45)
    assert rl.load(tmp_path).run().policy.utility(0) == pytest.approx(1.45)


@pytest.mark.slow
def test_ppos_metrics_by_hand():
    # With tables of zeros and no learning, π is uniform, every return is 1 and every advantage standardises to 0.
    agent = rl.agent("ppo", approximator="table", rollout=8, learning_rate=0.0)
    run = rl.train(KEY, agent, Forever(reward=3.0, discount=0.0), steps=32, reports=1)
    found = {name: values.item() for name, values in run.metrics.items()}
    assert found == pytest.approx(
        {"entropy": np.log(2), "approx_kl": 0, "value_loss": 4.5, "gradient_norm": 1}, abs=1e-5
    )


@pytest.mark.slow
def test_dqns_metrics_by_hand():
    agent = rl.agent("dqn", approximator="table", warm_up=10, learning_rate=0.01)
    run = rl.train(KEY, agent, Forever(reward=3.0, discount=0.0), steps=20_000, reports=2000)
    assert np.isnan(run.metrics["loss"][0]) and (run.metrics["loss"][1], run.metrics["mean_q"][1]) == (4.5, 0)
    assert (run.metrics["loss"][-1], run.metrics["mean_q"][-1]) == pytest.approx((0, 3), abs=1e-3)
