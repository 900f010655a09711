"""Gymnasium, gymnax, and the user's own code."""

import importlib.util
import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from test_conformance import CASES, ENVIRONMENTS
from toys import Counter, UpperConfidence

import jaxrl as rl

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))
needs_gymnax = pytest.mark.skipif(
    not importlib.util.find_spec("gymnax"), reason="gymnax is an extra, for jax below 0.12"
)


def test_frozen_lake(jaxrl):
    rows = json.loads(jaxrl("solve gymnasium:FrozenLake-v1 discount=0.99,1 --json"))
    assert [row["start_value"] for row in rows] == pytest.approx([0.5420259320, 14 / 17], abs=2e-9)
    assert "cannot be jitted" in jaxrl("solve gymnasium:CartPole-v1", status=2)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", TAXI])
@pytest.mark.parametrize("discount", [0.99, 1])
def test_the_policy_earns_its_value_in_gymnasiums_own_simulator(name, discount):
    solution, theirs = rl.solve(rl.env(f"gymnasium:{name}", discount=discount)), gymnasium.make(name).unwrapped
    returns = np.zeros(300)
    for episode in range(300):
        state, ended, weight = theirs.reset(seed=episode)[0], False, 1
        while not ended:
            state, reward, ended, *_ = theirs.step(int(solution.policy[state]))
            returns[episode], weight = returns[episode] + weight * reward, weight * discount
    assert solution.converged and returns.mean() == pytest.approx(
        solution.start_value, abs=1e-6 + 3.5 * returns.std() / 300**0.5
    )


def test_the_time_limit_comes_along():
    study = rl.sweep("td", rl.env("gymnasium:FrozenLake-v1", discount=0.99), seeds=1, steps=10)
    assert study.table()["return"][0] == pytest.approx(0.7401648978)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_built_in_environments_pass_our_checks_and_gymnasiums(name):
    assert rl.check_env(name).startswith("It passes")
    check_env(rl.to_gymnasium(name))


def test_the_vector_export_keeps_the_last_observation_and_resets_next():
    copies = rl.to_gymnasium(Counter(end=5, time_limit=2), 3)
    assert copies.reset(seed=0)[0].tolist() == [0, 0, 0]
    steps = [[each[0] for each in copies.step(np.zeros(3, int))[:4]] for _ in range(4)]
    assert steps == [[1, 1, False, False], [2, 1, False, True], [0, 0, False, False], [1, 1, False, False]]
    with pytest.raises(rl.InputError, match="7 is not allowed"):
        copies.step(np.array([0, 7, 0]))


@needs_gymnax
def test_gymnaxs_derived_parameters_follow():
    theirs = rl.env("gymnax:CartPole-v1", masspole=0.5, length=0.9)
    state = theirs.reset(jax.random.key(0))
    ours = rl.env("cartpole", pole_mass=0.5, length=0.9).step(None, theirs.observe(state), 1)
    np.testing.assert_allclose(theirs.observe(theirs.step(jax.random.key(0), state, 1).state), ours.state, rtol=1e-5)
    with pytest.raises(rl.InputError, match="Set masscart or masspole"):
        rl.env(theirs, total_mass=3)


@needs_gymnax
def test_gymnax_truncates_without_terminating():
    trials = rl.rollout(rl.env("gymnax:Pendulum-v1", time_limit=250), "random", episodes=1)
    assert (
        len(trials.obs) == 250 and not trials.terminated.any() and abs(trials.next_obs - trials.obs)[-1, :2].max() < 0.5
    )


@needs_gymnax
@pytest.mark.parametrize(
    ("agent", "name", "fields", "steps", "enough"),
    [
        ("ppo", "Acrobot-v1", {}, 200_000, -120),
        ("ppo", "Pendulum-v1", {}, 500_000, -400),
        ("dqn", "Breakout-MinAtar", {"capacity": 5000, "epsilon.duration": 10_000}, 30_000, 1.5),
    ],
)
def test_deep_agents_learn_gymnax_tasks(agent, name, fields, steps, enough):
    assert rl.sweep(agent, f"gymnax:{name}", fields, seeds=2, steps=steps).table()["return"][0] > enough


def test_the_users_module_from_the_command_line(jaxrl):
    (row,) = json.loads(jaxrl("sweep toys:UpperConfidence toys:Bandit noise=0 bonus=0.5 --seeds 2 --steps 500 --json"))
    assert row["return"] == pytest.approx(9)
    assert "Did you mean 'Bandit'" in jaxrl("solve toys:Bandid", status=2) and "Cannot import" in jaxrl(
        "solve nowhere:X", status=2
    )
    assert "noise" in jaxrl("list toys:Bandit")


@pytest.mark.parametrize("name", ["q-learning", "bayes", "ppo", "the user's own"])
def test_agents_pass_the_check(name):
    assert ("cannot" in rl.check_agent(*CASES[name])) == (name in ("bayes", "ppo"))


@pytest.mark.parametrize(
    ("method", "broken", "advice"),
    [
        (
            "step",
            lambda self, key, state, action: (state + 1 if action else state, 0.0, False),
            r"test_interop.py, line \d+. Use jnp.where",
        ),
        ("step", lambda self, key, state, action: (state + 1, 0.0, False), "Widen observation_space"),
        ("step", lambda self, key, state, action: (state, jnp.log(-1.0), True), "NaN"),
        ("step", lambda self, key, state, action: (state, np.random.default_rng().random(), True), "only from `key`"),
        ("observe", lambda self, state: state / 2, "one integer"),
        ("mdp", lambda self: rl.env("cliff").mdp(), "four arrays of one shape"),
    ],
)
def test_a_faulty_environment_is_told_how_to_mend(method, broken, advice):
    with pytest.raises(rl.InputError, match=advice):
        rl.check_env(rl.struct(type("Broken", (Counter,), {method: broken})))


@pytest.mark.parametrize(
    ("method", "broken", "advice"),
    [
        ("act", lambda self, key, state, obs: 9, "outside action_space"),
        ("act", lambda self, key, state, obs: 0.5, "one integer"),
        ("update", lambda self, key, state, step: state[0], r"like that of init\(\)"),
        ("policy", lambda self, state, obs: 9, "not an available action"),
    ],
)
def test_a_faulty_agent_is_told_how_to_mend(method, broken, advice):
    with pytest.raises(rl.InputError, match=advice):
        rl.check_agent(rl.struct(type("Broken", (UpperConfidence,), {method: broken})))
