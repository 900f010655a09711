"""The average-reward criterion, against a linear programme, the discounted limit and cases worked by hand."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from test_planning import dense
from toys import Model

import jaxrl as rl
from jaxrl.envs import packing
from jaxrl.planning import average
from jaxrl.planning.solution import model_of

STATES = 12
SHAPE = STATES, 3, 2


def random_mdp(kind, seed):
    """Some actions are unavailable. Whole rewards make ties."""
    rng = np.random.default_rng(seed)
    state = np.indices(SHAPE)[0]
    within = rng.integers(3, size=SHAPE)
    successors = {
        "connected": rng.integers(STATES, size=SHAPE),
        "periodic": (state // 3 + 1) % 4 * 3 + within,
        # The first three states may lead anywhere. Each other three are closed.
        "multichain": np.where(state < 3, rng.integers(STATES, size=SHAPE), state // 3 * 3 + within),
        "deterministic": np.minimum(state + rng.integers(-1, 3, size=(STATES, 3, 1)), STATES - 1) % STATES,
        "ending": np.clip(state + rng.integers(-1, 2, size=SHAPE), 0, STATES - 1),
    }[kind]
    is_available = (rng.random(SHAPE[:2]) > 0.4) | (np.arange(3) == state[..., 0] % 3)
    probabilities = rng.dirichlet([2, 2], SHAPE[:2]) * is_available[..., None]
    terminated = (rng.random(SHAPE) < 0.1) & (kind == "ending")
    rewards = rng.integers(-3, 4, size=(STATES, 3, 1)) + np.zeros(SHAPE)
    return rl.MDP(successors, probabilities, rewards, terminated, rng.dirichlet(np.ones(STATES)), 1.0)


def optimal_gain(mdp):
    """The multichain programme: the least g with g ≥ P g and g + h ≥ r + P h. After an ending, both are 0."""
    transitions, rewards = dense(mdp)
    state, action = np.nonzero(np.isfinite(rewards))
    own = np.eye(STATES)[state]
    change = transitions[state, action] - own
    constraints = np.block([[change, 0 * own], [-own, change]])
    limits = np.concatenate([np.zeros(len(state)), -rewards[state, action]])
    return linprog(np.repeat([1, 0], STATES), constraints, limits, bounds=(None, None)).x[:STATES]


def limiting_matrix(transitions):
    """P*, as a high power of (I + P) / 2, which has the same limit and no period."""
    return np.linalg.matrix_power((np.eye(len(transitions)) + transitions) / 2, 2**20)


KINDS = ["connected", "periodic", "multichain", "deterministic", "ending"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_gains_are_those_of_the_linear_programme(kind):
    mdps = [random_mdp(kind, seed) for seed in range(20)]
    solved = rl.solve(list(map(Model, mdps)), criterion="average")
    # The first policy is usually the best already, so the search is also tried from a poor one.
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *mdps)
    from_afar = average.Problems(stacked).improve(np.tile(np.arange(STATES) % 3, (len(mdps), 1)))
    assert solved.converged.all() and from_afar.settled.all()
    np.testing.assert_allclose(from_afar.gain, solved.gain, atol=1e-9)
    np.testing.assert_allclose(from_afar.bias, solved.bias, atol=1e-7)
    if kind == "multichain":
        assert np.all(np.ptp(solved.gain, axis=1) > 0.01)
    for at, mdp in enumerate(mdps):
        found = solved[at]
        transitions, rewards = (array[np.arange(STATES), found.policy] for array in dense(mdp))
        limit = limiting_matrix(transitions)
        np.testing.assert_allclose(found.gain, optimal_gain(mdp), atol=1e-7)
        np.testing.assert_allclose(found.gain, limit @ rewards, atol=1e-7)
        np.testing.assert_allclose(found.gain + found.bias, rewards + transitions @ found.bias, atol=1e-9)
        np.testing.assert_allclose(limit @ found.bias, 0, atol=1e-6)
        np.testing.assert_allclose(found.q.max(axis=1), found.bias, atol=1e-9)
        assert found.start_gain == pytest.approx(mdp.start @ found.gain)


def test_a_periodic_multichain_case_by_hand():
    # State 0 may take 10 and enter a loop that pays 0, or pay 1 and enter a cycle that pays 3, 1, 3, 1, …
    env = rl.envs.Tabular.from_rows([0, 0, 1, 2, 3], [0, 1, 0, 0, 0], [3, 1, 2, 1, 3], 1, [10, -1, 3, 1, 0], discount=0)
    best = rl.solve(env, criterion="average")
    assert best.converged and best.policy[0] == 1
    np.testing.assert_allclose([best.gain, best.bias], [[2, 2, 2, 0], [-2.5, 0.5, -0.5, 0]], atol=1e-12)
    np.testing.assert_allclose(best.q[:2], [[-np.inf, -2.5], [0.5, -np.inf]])
    hasty = rl.evaluate(env, [0, 0, 0, 0], criterion="average")
    assert (hasty.start_gain, hasty.q[0].tolist()) == (0, [pytest.approx(10), np.inf])
    either = rl.evaluate(env, [[0.5, 0.5], [1, 0], [1, 0], [1, 0]], criterion="average")
    assert (either.start_gain, either.bias[0]) == pytest.approx((1, (10 - 2.5) / 2))


def test_of_equal_gains_the_best_bias_wins():
    # To stay pays 1 for ever. So does to leave, after a loss of 6 that the optimality equations alone cannot see.
    env = rl.envs.Tabular.from_rows([0, 0, 1], [0, 1, 0], [1, 0, 1], 1, [-5, 1, 1])
    models = jax.tree.map(lambda array: array[None], model_of(env))
    found = average.Problems(models).improve(np.zeros((1, 2), int))
    assert (found.policy[0, 0], found.start_bias[0]) == (1, 0)


def test_instant_transitions_take_no_time(monkeypatch):
    rng = np.random.default_rng(0)
    # State 0 has an outcome in each other state. Those are pairs that take turns, each pair with a gain of its own.
    others = np.arange(1, 41)
    rows = np.append(0 * others, others), 0, np.append(others, (others - 1 ^ 1) + 1)
    rows += np.append(rng.dirichlet(np.ones(40)), np.ones(40)), rng.normal(size=80)
    flat = jax.tree.map(lambda array: array[None], model_of(rl.envs.Tabular.from_rows(*rows)))
    expected = average.Problems(flat).evaluate(np.zeros((1, 41), int))
    monkeypatch.setattr(packing, "_SMALL_MODEL_ENTRIES", 0)
    tree = rl.envs.Tabular.from_rows(*rows)
    assert tree.model.depth > 1
    found = rl.evaluate(tree, "random", criterion="average")
    np.testing.assert_allclose([found.gain, found.bias], [expected.gain[0], expected.bias[0]], atol=1e-12)

    # A cycle of three transitions that pay 1, 2 and 5, of which the first is instant: 3, 5, 3, 5, … a step.
    cycle = model_of(rl.envs.Tabular.from_rows([0, 1, 2], 0, [1, 2, 0], 1, [1, 2, 5]))
    cycle = dataclasses.replace(cycle, instant=cycle.successors == 1, depth=1)
    found = average.Problems(jax.tree.map(lambda array: array[None], cycle)).evaluate(np.zeros((1, 3), int))
    np.testing.assert_allclose([found.gain[0], found.bias[0]], [[4, 4, 4], [-0.5, -1.5, 0.5]])


def test_the_default_criterion_adds_the_gain_only_where_utilities_are_infinite(compilations):
    assert rl.solve("forest", {"discount": [0.5, 0.9]}).gain is None
    assert len(compilations) <= 1
    swept = rl.solve("forest", {"discount": [0.9, 1]})
    assert swept.converged.tolist() == [True, False] and np.all(swept.values[1] == np.inf)
    np.testing.assert_allclose(swept.start_gain, [np.nan, 4 * 0.9**2])
    np.testing.assert_allclose(swept.bias[1], [-6.48, -2.88, 1.12])


def test_a_task_that_ends_has_its_utilities_as_its_bias():
    found = rl.solve("4x3", criterion="average")
    assert not found.gain.any() and found.start_value == pytest.approx(21763 / 29200)


def test_the_discount_is_ignored():
    myopic = rl.env("forest", discount=0)
    shaped = rl.envs.Shaped(myopic, [5, 0, -1])
    assert rl.evaluate(shaped, [0, 0, 0], criterion="average").start_gain == pytest.approx(3.24)
    assert rl.evaluate(myopic, "optimal", criterion="average").start_gain == pytest.approx(3.24)


def test_a_class_is_not_cut_at_a_state_that_it_never_visits():
    # The walk drifts away from state 0, and spends 9⁻⁴⁰⁰ of its time there and 8/9 at the far end.
    state = np.arange(400).repeat(2)
    after = np.clip(state + np.tile([1, -1], 400), 0, 399)
    walk = rl.envs.Tabular.from_rows(state, 0, after, np.tile([0.9, 0.1], 400), state == 399)
    found = rl.evaluate(walk, "random", criterion="average")
    assert found.converged and found.start_gain == pytest.approx(8 / 9)
    # If state 0 absorbs, it is the only fate, but the bias of about 9⁴⁰⁰ is beyond any float.
    walk = rl.envs.Tabular.from_rows(state, 0, after * (state > 0), np.tile([0.9, 0.1], 400), state == 399)
    assert not rl.evaluate(walk, "random", criterion="average").converged


def test_a_search_that_is_cut_short_has_not_converged(monkeypatch):
    monkeypatch.setattr(average, "_MAX_IMPROVEMENTS", 1)
    models = jax.tree.map(lambda array: array[None], model_of(rl.env("forest")))
    assert not average.Problems(models).improve(np.ones((1, 3), int)).settled[0]
    assert average.Problems(models).improve(np.zeros((1, 3), int)).settled[0]


@pytest.mark.slow
def test_large_problems():
    forest = rl.solve(rl.env("forest", ages=100_000), criterion="average")
    assert forest.converged and forest.start_gain == pytest.approx(0.9 / 1.9)
    grid = rl.solve(rl.envs.GridWorld(100, 100), criterion="average")
    assert grid.converged and grid.gain == pytest.approx(-0.04) and not grid.bias.any()


def test_the_command_line(jaxrl):
    (row,) = json.loads(jaxrl("solve forest --criterion average --json"))
    assert row["converged"] and row["start_gain"] == row["gain"]["0"] == pytest.approx(3.24)
    assert row["bias"]["2"] == pytest.approx(1.12) and set(row["policy"].values()) == {"wait"}
    (row,) = json.loads(jaxrl("solve forest --criterion average --policy random --json"))
    assert row["start_gain"] == pytest.approx(0.5 * 0.45 * 0.55 + 3 * 0.45**2)
    unasked, discounted = json.loads(jaxrl("solve forest discount=1,0.9 --json"))
    assert (unasked["start_value"], unasked["start_gain"], discounted["gain"]) == (None, pytest.approx(3.24), None)
    assert jaxrl("solve forest discount=1").split()[:4] == ["state", "gain", "bias", "action"]


def test_what_is_not_supported_is_refused(jaxrl):
    assert "Did you mean 'average'" in jaxrl("solve forest --criterion averge", status=2)
    assert "use policy-iteration" in jaxrl("solve forest --criterion average --method value-iteration", status=2)
    assert "no exact model" in jaxrl("solve cartpole --criterion average", status=2)
    with pytest.raises(rl.InputError, match="not under jit"):
        jax.jit(lambda fire: rl.solve(rl.env("forest", fire=fire), criterion="average").gain)(0.1)


def test_a_gain_that_float64_cannot_follow_is_not_given():
    # The queue nearly always stays long, yet from empty it takes some 10²¹ steps to get there.
    lengths = np.arange(200)
    service = np.where(lengths < 120, 0.6, 0.2)
    successors = np.concatenate([np.minimum(lengths + 1, 199), np.maximum(lengths - 1, 0), lengths])
    probabilities = np.concatenate([np.full(200, 0.4), service, 0.6 - service])
    queue = rl.envs.Tabular.from_rows(np.tile(lengths, 3), 0, successors, probabilities, np.tile(-lengths, 3))
    solved = rl.solve(queue, criterion="average")
    assert not solved.converged and np.isnan(solved.start_gain)
