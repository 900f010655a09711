"""A score is exact where it can be, and never rests on something that failed."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Forever

import jaxrl as rl
from jaxrl.core import resources
from jaxrl.envs.programs import Choose, Until
from jaxrl.planning import iteration

BRIEF = {"seeds": 2, "steps": 2, "reports": 1}


@rl.struct
class Fixed:
    """It acts legally while it learns, and ends with the policy given."""

    table: object = None

    def init(self, key, env):
        return jnp.zeros(())

    def act(self, key, state, obs):
        return 0

    def update(self, key, state, step):
        return state

    def policy(self, state, obs):
        return self.table[obs] if self.table.ndim == 1 else rl.Categorical(self.table[obs])


@rl.struct
class Estimating(Fixed):
    utilities: object = None

    def utility(self, state, obs):
        return self.utilities[obs]


def toll(states):
    """Only state 0 has action 1. State 2 is never reached, and the others end the episode."""
    return rl.envs.Tabular.from_rows([0, 0, 1, 2], [0, 1, 0, 0], [1, 1, 3, 3], 1, [-1, -2, -4, 0], states=states)


@pytest.mark.parametrize("states", [4, 40, 10_001], ids=["small", "moderate", "simulated"])
@pytest.mark.parametrize(
    ("legal", "illegal"),
    [
        ([0, 0, 1, 9], [[0, 1], [2], [-1]]),
        ([[1, 0], [1, 0], [np.nan, 1]], [[[1, 0], [1, 1]], [[np.nan, 1]], [[0, 0]], [[2, -1]], [[-2, -1]]]),
    ],
    ids=["actions", "probabilities"],
)
@pytest.mark.slow
def test_an_illegal_final_policy_is_flagged(states, legal, illegal):
    def padded(start):
        table = np.zeros((states, *np.shape(legal)[1:]), np.asarray(legal).dtype)
        table[: len(legal)], table[: len(start)] = legal, start
        return Fixed(table)

    table = rl.sweep([padded(each) for each in (legal, *illegal)], toll(states), **BRIEF).table()
    assert table.diverged.tolist() == [0] + [2] * len(illegal) and table.best.tolist() == [True] + [False] * len(
        illegal
    )
    assert (table["return"][0], table.policy_loss[0]) == (-5, 0)


@pytest.mark.parametrize("table", [np.zeros(4), np.ones((4, 3))])
def test_a_policy_of_the_wrong_form_is_refused(table):
    with pytest.raises(rl.InputError, match=r"policy\(\) must give one integer, or a distribution over 2"):
        rl.sweep(Fixed(table), toll(4), **BRIEF)


@pytest.mark.parametrize("policy", ["optimal", "random"])
@pytest.mark.slow
def test_the_return_on_the_large_lake_is_exact(policy):
    theirs, env = gymnasium.make("FrozenLake8x8-v1").unwrapped, rl.env("gymnasium:FrozenLake8x8-v1", discount=0.99)
    chances = np.eye(4)[rl.solve(env).policy] if policy == "optimal" else np.full((64, 4), 0.25)
    moves, rewards = np.zeros((64, 64)), np.zeros(64)
    for state, action in np.ndindex(64, 4):
        for chance, after, reward, ended in theirs.P[state][action]:
            moves[state, after] += chances[state, action] * chance * (not ended)
            rewards[state] += chances[state, action] * chance * reward
    limits = [1, 17, 200, 10**7]
    exact = [
        np.linalg.solve(np.eye(64) - moves, rewards - np.linalg.matrix_power(moves, n) @ rewards)[0] for n in limits
    ]
    found = rl.sweep(rl.agent("td", policy=policy), env, {"time_limit": limits}, **BRIEF).table()["return"]
    np.testing.assert_allclose(found, exact, rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize("states", [2, 50])
@pytest.mark.slow
def test_the_return_of_a_loop_that_never_ends(states):
    ring = rl.envs.Tabular.from_rows(np.arange(states), 0, np.arange(1, states + 1) % states, 1, np.eye(states)[0])
    table = rl.sweep("random", ring, {"time_limit": [1, 101, 20_001]}, **BRIEF).table()
    assert table["return"].tolist() == [1, 1 + 100 // states, 1 + 20_000 // states]


@pytest.mark.parametrize("limit", [3, 9, 100])
@pytest.mark.slow
def test_the_return_of_a_program_is_that_of_its_episodes(limit):
    world = rl.envs.GridWorld(4, 3, exits={(4, 3): 1.0}, time_limit=limit)
    program = Choose(Until(lambda obs: world.cell(obs)[1] == 3, "up"), ["right", "right"], "left")
    env = rl.envs.Programmed(world, program)
    returns = rl.rollout(env, "random", episodes=20_000).returns
    exact = rl.sweep("random", env, **BRIEF).table()["return"][0]
    assert exact == pytest.approx(returns.mean(), abs=4 * returns.std() / len(returns) ** 0.5)


def test_a_long_episode_sums_exactly():
    study = rl.sweep("random", Forever(reward=0.1, time_limit=10**6), seeds=1, steps=10**6, evaluation_episodes=1)
    assert [study.table()["return"][0], study.curves["online_return"][0, 0, -1]] == pytest.approx([1e5] * 2, abs=0.02)


@pytest.mark.slow
def test_a_continuing_task_is_scored_by_its_gain_and_its_bias():
    # Waiting is best, and gains 4 · 0.9². To cut at once gains 0, and to cut at age 1 gains 0.9 in 1.9 steps.
    policies = [[0, 0, 0], [1, 1, 1], [0, 1, 1], [0, 7, 0]]
    bias = np.array([-6.48, -2.88, 1.12])
    estimates = [bias + 100, bias, bias + np.array([3, 0, 0]), bias]
    agents = [Estimating(np.array(policy), estimate) for policy, estimate in zip(policies, estimates, strict=True)]
    study = rl.sweep(agents, "forest", {"discount": [1, 0.9]}, **BRIEF)
    table = study.table()
    continuing, discounted = table[table.discount == 1], table[table.discount < 1]
    np.testing.assert_allclose(continuing.policy_loss[:3], [0, 3.24, 3.24 - 0.9 / 1.9], atol=1e-6)
    np.testing.assert_allclose(continuing.rms_error[:3], [0, 0, 2**0.5], atol=1e-4)
    assert continuing.diverged.tolist() == [0, 0, 0, 2]
    exact = rl.solve(rl.env("forest", discount=0.9))
    assert discounted.policy_loss.iloc[1] == pytest.approx(exact.start_value)
    assert discounted.rms_error.iloc[0] == pytest.approx(np.sqrt(np.mean((bias + 100 - exact.values) ** 2)))


@pytest.mark.slow
def test_a_passive_agent_in_a_shaped_continuing_task_is_held_to_its_own_bias():
    env = rl.envs.Shaped(rl.env("forest", discount=1), [5, 0, -1])
    study = rl.sweep(rl.agent("td", policy=[0, 1, 1]), env, seeds=1, steps=50, reports=1)
    # Unshaped, cutting at age 1 has a bias 1 / 1.9 higher there than at age 0. Age 2 is never reached.
    errors = study.run().policy.utility([0, 1]) - np.array([0 - 5, 1 / 1.9 - 0])
    assert study.table().rms_error[0] == pytest.approx(float(np.std(errors)), rel=1e-4)
    assert study.table().policy_loss[0] == pytest.approx(3.24 - 0.9 / 1.9)


@pytest.mark.slow
def test_no_score_rests_on_a_planner_that_did_not_finish(monkeypatch):
    monkeypatch.setattr(iteration, "_MAX_IMPROVEMENTS", 1)
    resources.clear_programs()
    try:
        assert not rl.solve("4x3").converged
        assert rl.sweep("q-learning", "4x3", **BRIEF).table()[["policy_loss", "rms_error"]].isna().all(axis=None)
        with pytest.raises(rl.InputError, match="did not converge"):
            rl.sweep("td", "4x3", **BRIEF)
    finally:
        resources.clear_programs()


@pytest.mark.slow
def test_the_optimum_under_shaping_is_the_unshaped_one():
    # Resting is best, but it never collects the potential that leaving gives back.
    env = rl.envs.Shaped(rl.envs.Tabular.from_rows(0, [0, 1], [0, 1], 1, [0, -1]), [-5, 0])
    assert rl.sweep(rl.agent("td", policy=[1, 0]), env, **BRIEF).table().policy_loss[0] == 1


@rl.struct
class Coin(Forever):
    heads: float = 0.5

    def mdp(self):
        chances = jnp.broadcast_to(jnp.array([self.heads, 0.5]), (1, 2, 2))
        return rl.MDP(jnp.zeros((1, 2, 2), int), chances, jnp.ones((1, 2, 2)), chances < 0, jnp.ones(1), self.discount)


@pytest.mark.slow
def test_a_users_model_is_checked_in_every_configuration():
    assert rl.solve(Coin()).start_value == pytest.approx(10)
    for call in rl.solve, lambda env, axes: rl.sweep("random", env, axes, **BRIEF):
        with pytest.raises(rl.InputError, match="for action 0 in state 0, the probabilities must sum to 1"):
            call(Coin(), {"heads": [0.5, 0.4]})


def undeclared(**attributes):
    methods = {
        name: getattr(Forever, name) for name in ("reset", "step", "observe", "observation_space", "action_space")
    }
    return rl.struct(type("Undeclared", (), methods | {"reward": 1.0, "discount": 0.9, "time_limit": 5} | attributes))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.agents.QLearning(learning_rate=jnp.float32(-5)), "learning_rate must be"),
        (lambda: rl.agent("dqn", epsilon=jnp.array([0.1, 0.2])), "epsilon must be"),
        (lambda: rl.agent(jax.tree.map(lambda leaf: -leaf, rl.agents.QLearning())), "halving must be"),
        (lambda: Forever(discount=np.float32(2)), "discount must be"),
        (lambda: Forever(time_limit=2**63 - 1), "time_limit must be"),
        (lambda: Forever(time_limit=0), "time_limit must be"),
        (lambda: rl.env(undeclared(discount=1.5)), "discount must be"),
        (lambda: rl.env(Forever(reward=2**40)), "reward holds a number too large"),
        (lambda: rl.env(Forever(reward=1e300)), "reward holds a number too large"),
        (lambda: rl.agent(Fixed(np.array([2**32]))), "table holds a number too large"),
        (lambda: rl.envs.Shaped(rl.env("4x3"), jnp.full(11, jnp.nan)), "potential must be"),
        (lambda: rl.approximators.Boxes([[0, np.nan]]), "cuts must be"),
        (lambda: rl.Discrete(0), "size must be"),
        (lambda: rl.Discrete(2, ("one",)), "as many names"),
        (lambda: rl.Box([1], [0]), "low ≤ high"),
        (lambda: rl.Range(0.5, 3, whole=True), "whole ends"),
        (lambda: rl.rollout("4x3", episodes=1, seed=2**32), "seed must be"),
        (lambda: rl.envs.Tabular.from_rows(0, 0, 0, 1, 1, ["False"]), "terminated must be"),
        (lambda: rl.envs.Tabular.from_rows(0, 0, 1, 1, 1, states=["a", "a"]), "Two states have the label"),
    ],
)
def test_values_are_checked_however_they_arrive(make, message):
    with pytest.raises(rl.InputError, match=message):
        make()


@rl.struct
class Stall:
    """Its model rightly leaves out the noise, and wrongly the fee."""

    fee: float = 0.0
    noise: float = 0.0
    discount = 0.5
    time_limit = 5
    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, action * (10 - self.fee) + self.noise * jax.random.normal(key), False

    def observe(self, state):
        return state

    def mdp(self):
        zeros = jnp.zeros((1, 2, 1), int)
        return rl.MDP(zeros, zeros + 1.0, jnp.array([[[0.0], [10.0]]]), zeros > 0, jnp.ones(1), self.discount)


@pytest.mark.slow
def test_a_swept_field_that_the_model_ignores_is_refused_unless_it_is_only_noise():
    with pytest.raises(rl.InputError, match=r"one model for Stall\(fee=0.*and for Stall\(fee=0.5"):
        rl.sweep("q-learning", Stall, {"fee": [0, 0.5]}, seeds=1, steps=10)
    study = rl.sweep("random", Stall, {"noise": [0, 1, 100]}, seeds=1, steps=10)
    np.testing.assert_allclose(study.table()["return"], 25)
