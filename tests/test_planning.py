import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Model

import jaxrl as rl
from jaxrl.core import batches
from jaxrl.planning import chains, iteration, sparse
from jaxrl.planning.solution import model_of

STATES = ["(1,1)", "(2,1)", "(3,1)", "(4,1)", "(1,2)", "(3,2)", "(1,3)", "(2,3)", "(3,3)"]
UTILITIES = [
    21763 / 29200,
    20303 / 29200,
    7133 / 10950,
    21086 / 49275,
    46811 / 58400,
    1278 / 1825,
    49731 / 58400,
]
UTILITIES += [6627 / 7300, 1748 / 1825]
THRESHOLDS = [
    -40888 / 24785,
    -258048 / 164965,
    -9216 / 12605,
    -36864 / 81445,
    -20736 / 243985,
    -165632 / 3694415,
]
THRESHOLDS += [-544 / 19885, -32 / 1445]
POLICIES = "RRRUURRRR RRRUUURRR RRUUUURRR URUUUURRR URULUURRR ULULUURRR ULLLUURRR ULLLULRRR ULLDULRRR".split()


def initials(solution):
    return "".join(solution.policy_by_label()[state][0].upper() for state in STATES)


def test_the_textbook_world():
    solution = rl.solve("4x3")
    assert solution.converged and initials(solution) == "ULLLUURRR"
    np.testing.assert_allclose([solution.values_by_label()[state] for state in STATES], UTILITIES, atol=1e-12)
    assert solution.q[2, [2, 0]] == pytest.approx([0.6514155251, 0.6325424911])


@pytest.mark.slow
def test_the_policy_changes_at_exactly_eight_step_rewards():
    either_side = [threshold + side for threshold in THRESHOLDS for side in (-1e-7, 1e-7)]
    rewards = np.sort([*either_side, *np.linspace(-3, -1e-3, 500)])
    solved = rl.solve("4x3", {"step_reward": rewards})
    assert solved.converged.all()
    assert [initials(solved[at]) for at in range(len(rewards))] == [
        POLICIES[at] for at in np.searchsorted(THRESHOLDS, rewards)
    ]


@pytest.mark.slow
def test_users_may_vmap_the_planner():
    values = jax.vmap(lambda discount: rl.solve(rl.env("4x3", discount=discount)).start_value)(
        jnp.array([0.9, 0.99, 1])
    )
    np.testing.assert_allclose(values, [0.37385171, 0.69763948, 0.74530822], atol=1e-5)


def random_mdp(seed, states, discount, sign):
    """Some actions are unavailable. At discount 1 any outcome may end the episode, but only rarely."""
    rng, shape = np.random.default_rng(seed), (states, 3, 4)
    probabilities = (
        rng.dirichlet(np.ones(4), shape[:2]) * ((rng.random(shape[:2]) > 0.2) | (np.arange(3) == 1))[..., None]
    )
    terminated = np.broadcast_to((np.arange(4) == 0) & (discount == 1 or seed % 2), shape).astype(bool)
    probabilities[..., 0] *= 0.01
    probabilities /= np.maximum(probabilities.sum(-1, keepdims=True), 1e-300)
    rewards = rng.normal(size=shape) + sign
    return rl.MDP(
        rng.integers(states, size=shape),
        probabilities,
        rewards,
        terminated,
        np.full(states, 1 / states),
        discount,
    )


def dense(mdp):
    transitions = np.zeros((*mdp.successors.shape[:2], len(mdp.start)))
    states, actions, _ = np.indices(mdp.successors.shape)
    np.add.at(transitions, (states, actions, mdp.successors), mdp.probabilities * ~mdp.terminated * mdp.discount)
    return transitions, np.where(mdp.probabilities.any(-1), np.sum(mdp.probabilities * mdp.rewards, -1), -np.inf)


@pytest.mark.parametrize("states", [7, 60])
@pytest.mark.parametrize("discount", [0.0, 0.96, 0.9999, 1.0])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.slow
def test_values_are_those_of_the_policy_and_cannot_be_improved(states, discount, sign):
    mdps = [random_mdp(seed, states, discount, sign) for seed in range(3)]
    together = rl.solve(list(map(Model, mdps)))
    for at, mdp in enumerate(mdps):
        transitions, rewards = dense(mdp)
        for solution in rl.solve(Model(mdp)), together[at], rl.solve(Model(mdp), method="policy-iteration"):
            chosen = np.arange(states), solution.policy
            earned = np.linalg.solve(np.eye(states) - transitions[chosen], rewards[chosen])
            assert solution.converged
            np.testing.assert_allclose(solution.values, earned, atol=2e-9, rtol=1e-10)
            np.testing.assert_allclose(np.max(rewards + transitions @ earned, axis=1), earned, atol=1e-8, rtol=1e-10)


def loop_or_leave(stay, leave, chance=1.0, states=2):
    """In state 0, action 0 stays for ever and action 1 leaves with some chance. The other states are terminal."""
    successors, probabilities, rewards = (
        np.zeros((states, 2, 2), int),
        np.zeros((states, 2, 2)),
        np.zeros((states, 2, 2)),
    )
    successors[0, 1, 0], probabilities[0], rewards[0] = (
        1,
        [[1, 0], [chance, 1 - chance]],
        [[stay, 0], [leave, 0]],
    )
    return Model(rl.MDP(successors, probabilities, rewards, successors > 0, np.eye(states)[0], 1.0))


@pytest.mark.parametrize("states", [2, 40], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("problem", "value", "action"),
    [((0, 1), 1, 1), ((0, -1), 0, 0), ((-1e-5, -1), -1, 1), ((0, 1, 1e-10), 1, 1), ((1e-3, 5), np.inf, 0)],
    ids=["a tie is no loop", "resting is best", "a slow loss", "a slow way out", "unbounded"],
)
@pytest.mark.slow
def test_loops_at_discount_one(problem, value, action, states):
    solution = rl.solve(loop_or_leave(*problem, states=states))
    assert (solution.start_value, solution.policy[0]) == (pytest.approx(value), action)
    assert solution.converged == np.isfinite(value)


@pytest.mark.parametrize("states", [6, 40], ids=["dense", "sparse"])
def test_utilities_of_chains_that_never_end(states):
    successors, rewards = np.arange(states), np.zeros(states)
    successors[:6], rewards[:6] = [1, 0, 3, 2, 0, 5], [1, -2, 1, -1, 9, 0]
    with jax.enable_x64(True):
        chain = chains.Backups(
            jnp.array(successors[:, None]), jnp.ones((states, 1)), jnp.zeros(states), jnp.array(rewards)
        )
        np.testing.assert_array_equal(chains.utilities(chain)[:6], [-np.inf, -np.inf, np.nan, np.nan, -np.inf, 0])


def banded_chains(bandwidths, states=200):
    """A chain for each bandwidth, and its I − W. Every third state pays nothing and ends the episode."""
    rng, shape = np.random.default_rng(0), (len(bandwidths), states, 2)
    spans = np.rint(rng.uniform(-1, 1, shape) * np.reshape(bandwidths, (-1, 1, 1))).astype(int)
    successors = np.clip(np.arange(states)[:, None] + spans, 0, states - 1)
    is_visited = np.arange(states) % 3 > 0
    weights = 0.9 * rng.dirichlet([1, 1], shape[:2]) * is_visited[:, None]
    matrices = np.tile(np.eye(states), (len(bandwidths), 1, 1))
    np.subtract.at(matrices, (*np.indices(shape)[:2], successors), weights)
    return chains.Backups(successors, weights, 1 - weights.sum(-1), rng.normal(size=shape[:2]) * is_visited), matrices


def test_a_large_chain_does_not_depend_on_those_solved_with_it():
    batch, matrices = banded_chains([3, 60, 199, 3, 3])
    batch.reward[3, 1] = np.nan
    batch.weights[4], batch.reward[4] = 0, 0
    with jax.enable_x64(True):
        solve = jax.jit(jax.vmap(chains.utilities))
        together = np.asarray(solve(batch))
        for at in range(3):
            copies = jax.tree.map(lambda array, at=at: array[[at] * 5], batch)
            np.testing.assert_array_equal(together[at], solve(copies)[0])
            np.testing.assert_allclose(matrices[at] @ together[at], batch.reward[at], atol=1e-13)
    assert np.isnan(together[3]).all() and not together[4].any()


def test_visits_solve_their_equations_at_any_bandwidth():
    batch, matrices = banded_chains([3, 60, 199])
    start = np.full(200, 1 / 200)
    visits = jax.jit(jax.vmap(chains.occupancy, (0, None)))(batch, start)
    residuals = np.abs(np.einsum("cs,cst->ct", visits, matrices) - start).sum(axis=1)
    # The widest is followed step by step, until a probability of 1e-5 remains.
    np.testing.assert_array_less(residuals, [1e-6, 1e-6, 1.1e-5])


@pytest.mark.slow
def test_value_iteration_in_blocks_stops_each_problem_at_its_own_sweep(monkeypatch):
    monkeypatch.setattr(iteration, "_ENTRIES_IN_CACHE", 1)
    mdp = jax.tree.map(jnp.asarray, random_mdp(1, 7, 0.9, 1))

    def last_sweep(discount):
        rule = iteration._StoppingRule(jnp.array(0.01), discount / (1 - discount), jnp.array(True))
        return iteration._sweep_any_batch(iteration.choices(mdp, discount), rule).values

    discounts = jnp.linspace(0.1, 0.9, 19)
    np.testing.assert_allclose(jax.jit(jax.vmap(last_sweep))(discounts), jax.lax.map(last_sweep, discounts), rtol=1e-5)


def test_squaring_keeps_its_accuracy_over_a_billion_steps():
    # The chain is in state 0 for 7/16 of the time, and starting there adds (9/16) / 1.6 visits.
    with jax.enable_x64(True):
        chain = jnp.array([[0, 1], [0, 1]]), jnp.array([[0.1, 0.9], [0.7, 0.3]]), jnp.zeros(2), jnp.array([1.0, 0])
        totals = jax.vmap(functools.partial(chains.dense_returns, *chain))(jnp.array([1, 2, 10**9]))[:, 0]
    np.testing.assert_allclose(totals, [1, 1.1, 7e9 / 16 + 9 / 16 / 1.6], rtol=1e-13)


def test_rows_with_equal_checksums_are_told_apart():
    rows, row_of_each = batches.distinct_rows([np.array([[1, 2], [2, 1], [1, 2], [5, 5]]), np.ones(4, bool)], 4)
    assert (rows.tolist(), row_of_each.tolist()) == ([0, 1, 3], [0, 1, 0, 2])


@pytest.mark.slow
def test_a_large_grid_at_discount_one():
    solution = rl.solve(rl.envs.GridWorld(40, 30, exits={(40, 30): 0}, slip=0, step_reward=-1))
    assert solution.converged and solution.start_value == pytest.approx(-(39 + 29 - 1))


def test_policy_evaluation():
    values = rl.evaluate("4x3", "random").values_by_label()
    assert [values["(1,1)"], values["(3,3)"]] == pytest.approx([-1.5473417722, -0.2754430380])
    swept = rl.evaluate("4x3", lambda obs: 2, {"discount": [0, 0.5, 1]})
    assert swept.start_value == pytest.approx([-0.04, -0.08, -np.inf]) and swept.converged.tolist() == [
        True,
        True,
        False,
    ]


@pytest.mark.slow
def test_policy_iteration_escapes_a_first_policy_that_never_ends():
    # Its first policy is the best for one step: up, into the wall for ever.
    solution = rl.solve(rl.env("cliff"), method="policy-iteration")
    assert solution.converged and solution.start_value == pytest.approx(-13)
    assert rl.solve(rl.env("cliff", discount=0.9)).start_value == pytest.approx(-7.458134171671)


@pytest.mark.slow
def test_both_methods_agree_on_a_large_random_graph():
    env = Model(random_mdp(0, 20_000, 0.95, 1))
    np.testing.assert_allclose(rl.solve(env, method="policy-iteration").values, rl.solve(env).values, atol=1e-8)


def test_a_table_is_solved_in_float64_while_training_holds_it_in_float32():
    env = rl.envs.Tabular.from_rows([0, 0], 0, [0, 1], [2 / 3, 1 / 3], 0.1)
    held = jax.make_jaxpr(env.mdp)()
    assert rl.solve(env).start_value == pytest.approx(0.3, abs=1e-14)
    assert model_of(env).probabilities.dtype == np.float64 and held.out_avals[1].dtype == np.float32


@pytest.mark.parametrize("method", ["value-iteration", "policy-iteration"])
@pytest.mark.parametrize(("slip", "near_exit", "value"), [(0, 0, 1), (0.3, 0, 1), (0, 0.1, 1), (0.2, 0.1, 0.94375)])
@pytest.mark.slow
def test_long_corridors_at_discount_one(method, slip, near_exit, value):
    length = 3000
    state, action, slipped = np.indices((length, 2, 2)).reshape(3, -1)
    after = state + np.where(action == slipped, -1, 1)
    reward = (after == length) + near_exit * (after < 0)
    after = np.where(after < 0, (length + 1) * (near_exit > 0), after)
    chance = np.where(slipped, slip, 1 - slip)
    env = rl.envs.Tabular.from_rows(state, action, after, chance, reward, states=length + 2, start="1")
    solution = rl.solve(env, method=method)
    # With slips it is the gambler's ruin: the near exit is reached with probability (¼)².
    assert solution.converged and solution.start_value == pytest.approx(value)
    assert rl.evaluate(env, solution.policy).start_value == pytest.approx(value)


@pytest.mark.slow
def test_float64_reaches_the_host_from_a_tpu_with_no_bitcast():
    with jax.enable_x64(True):
        chain = chains.Backups.of(jax.tree.map(jnp.asarray, random_mdp(0, 60, 0.9, 1))).under_policy(jnp.ones(60, int))
        lowered = jax.jit(chains.utilities).trace(chain).jaxpr
        (switch,) = (each for each in lowered.eqns if each.primitive.name == "cond")
        tpu = switch.params["branches"][switch.params["branches_platforms"].index(("tpu",))]
        assert "callback" in str(tpu) and "bitcast" not in str(tpu)
        floats = jnp.column_stack([chain.weights, chain.leak, chain.reward])
        solver = functools.partial(sparse._utilities, chains.closed_loop_utility)
        found = sparse._solve_via_float32_pairs(solver, chain.successors.astype(np.int32), floats)
        np.testing.assert_allclose(found, chains.utilities(chain), rtol=1e-12)


def test_beside_a_tpu_planning_is_done_on_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with batches.in_float64(jnp.ones(2)) as array:
        assert isinstance(array, np.ndarray) and jax.config.jax_default_device.platform == "cpu"
    assert rl.solve("4x3").start_value == pytest.approx(UTILITIES[0], abs=1e-12)


def test_minus_infinity_forbids_an_action():
    moves = np.array([[[0, 1], [0, 1]], [[1, 0], [1, 0]]], float)
    rewards = np.array([[1, 0], [2, -np.inf]])
    for given in rewards, np.repeat(rewards.T[..., None], 2, axis=2):
        solution = rl.solve(rl.envs.Tabular.from_arrays(moves, given, states=np.int64(2), discount=0.5))
        np.testing.assert_allclose(solution.q, [[3, 1.5], [4, -np.inf]])
    with pytest.raises(rl.InputError, match="Every action of state 1"):
        rl.envs.Tabular.from_arrays(moves, [0, -np.inf])
