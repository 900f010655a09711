"""Gymnasium, gymnax, and the user's own code."""

import importlib.util
import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env
from test_conformance import CASES, ENVIRONMENTS
from toys import Counter, UpperConfidence

import jaxrl as rl
from jaxrl.envs import from_gymnax

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))
needs_gymnax = pytest.mark.skipif(
    not importlib.util.find_spec("gymnax"), reason="gymnax is an extra, for jax below 0.12"
)


@pytest.mark.slow
def test_frozen_lake(jaxrl):
    rows = json.loads(jaxrl("solve gymnasium:FrozenLake-v1 discount=0.99,1 --json"))
    assert [row["start_value"] for row in rows] == pytest.approx([0.5420259320, 14 / 17], abs=2e-9)
    assert "cannot be jitted" in jaxrl("solve gymnasium:CartPole-v1", status=2)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", TAXI])
@pytest.mark.parametrize("discount", [0.99, 1])
@pytest.mark.slow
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


@pytest.mark.slow
def test_the_time_limit_comes_along():
    study = rl.sweep("td", rl.env("gymnasium:FrozenLake-v1", discount=0.99), seeds=1, steps=10)
    assert study.table()["return"][0] == pytest.approx(0.7401648978)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ENVIRONMENTS)
@pytest.mark.slow
def test_built_in_environments_pass_our_checks_and_gymnasiums(name):
    assert rl.check_env(name).startswith("It passes")
    check_env(rl.to_gymnasium(rl.at_step(rl.draw(jax.random.key(0), name), 0)))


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
@pytest.mark.slow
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
@pytest.mark.slow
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
@pytest.mark.slow
def test_agents_pass_the_check(name):
    assert ("cannot" in rl.check_agent(*CASES[name])) == (name == "ppo")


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
@pytest.mark.slow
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


def lake(**options):
    return gymnasium.make("FrozenLake-v1", **options)


def test_gymnasiums_limits_and_options_are_honoured():
    wrappers = gymnasium.wrappers
    assert rl.from_gymnasium(wrappers.TimeLimit(lake().unwrapped, 7)).time_limit == 7
    assert rl.from_gymnasium(wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(lake(), 500))).time_limit == 100
    assert rl.from_gymnasium("FrozenLake-v1", max_episode_steps=9).time_limit == 9
    assert rl.solve(rl.from_gymnasium("FrozenLake-v1", is_slippery=False, desc=["SFG"])).values.tolist() == [1, 1, 0]


class Generous(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + 1, *rest


class Mistaken(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)
    P, initial_state_distrib = {0: {0: [(1.0, 0, 1.0, False)]}}, (1.0,)

    def reset(self):
        return 0, {}

    def step(self, action):
        return 0, 2.0, False, False, {}


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: gymnasium.wrappers.TransformReward(lake(), lambda reward: 10 * reward), {}, "TransformReward"),
        (lambda: gymnasium.wrappers.TimeLimit(gymnasium.wrappers.StickyAction(lake(), 0.5), 9), {}, "StickyAction"),
        (lambda: gymnasium.wrappers.FlattenObservation(lake()), {}, "FlattenObservation"),
        (Generous, {}, r"a step\(\) of its own"),
        (Mistaken, {}, "for 2.0, which its table"),
        (lake, {"is_slippery": False}, "only with an ID"),
        (lambda: "FrozenLake-v1", {"slippery": False}, "slippery"),
    ],
)
def test_what_gymnasiums_table_leaves_out_is_refused(make, options, message):
    with pytest.raises(rl.InputError, match=message):
        rl.from_gymnasium(make(), **options)


@pytest.mark.slow
def test_the_vector_export_resets_as_gymnasiums_own_does():
    ours = rl.to_gymnasium("cartpole", 3)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: rl.to_gymnasium("cartpole")] * 3)
    mask = np.array([False, True, True])
    for seed, options in (5, {}), ([1, None, 1], {}), (None, {"reset_mask": mask}), (9, {"reset_mask": ~mask}):
        first, second = (each.reset(seed=seed, options=dict(options))[0] for each in (ours, theirs))
        np.testing.assert_allclose(first, second, atol=1e-5)
        for _ in range(19):
            first, second = (each.step(np.ones(3, int))[:4] for each in (ours, theirs))
            for pair in zip(first, second, strict=True):
                np.testing.assert_allclose(*pair, atol=1e-5)
    for arguments in {"seed": [1, 2]}, {"seed": -1}, {"options": {"low": 0}}, {"options": {"reset_mask": [0, 1, 1]}}:
        with pytest.raises(rl.InputError):
            ours.reset(**arguments)


def test_an_exported_space_follows_the_limits():
    wide = rl.env("cartpole", position_limit=10, angle_limit=1.5)
    assert rl.to_gymnasium(wide).observation_space.high[[0, 2]].tolist() == [20, 3]
    assert rl.check_env(wide).startswith("It passes")


@needs_gymnax
def test_gymnaxs_bounds_follow_its_fields():
    env = rl.env("gymnax:Pendulum-v1", max_speed=20.0, max_torque=5.0)
    assert (env.observation_space.high[-1], env.action_space.high) == (20, (5,))


@needs_gymnax
def test_gymnax_may_first_be_named_under_jit():
    from_gymnax._make.cache_clear()
    for name in "CartPole-v1", "Pendulum-v1", "FourRooms-misc":
        jax.jit(lambda key, name=name: rl.train(key, "random", f"gymnax:{name}", steps=10)).lower(jax.random.key(0))
        assert rl.env(f"gymnax:{name}").reset(jax.random.key(0))[0].size > 1
