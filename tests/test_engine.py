import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Auditor, Counter, Forever

import jaxrl as rl
from jaxrl.core import keys
from jaxrl.core.metrics import Accumulator
from jaxrl.core.structs import as_arrays
from jaxrl.core.sums import CompensatedSum
from jaxrl.engine import loop
from jaxrl.engine.tally import Tally
from jaxrl.interface.adapters import as_environment
from jaxrl.interface.update_keys import Clock

KEY = jax.random.key(0)


@pytest.mark.parametrize("collects", [(), (5, 2)])
@pytest.mark.parametrize(("limit", "ends"), [(100, [250, 0]), (4, [250, 0]), (2, [0, 500])])
def test_successors_are_true_and_endings_are_told_apart(collects, limit, ends):
    study = rl.sweep(Auditor(collects), Counter(time_limit=limit), seeds=2, steps=1000)
    assert study.best().state.tolist() == [1000, 0, *ends]


@pytest.mark.parametrize(("collects", "taken"), [((), 1009), ((5, 2), 1000)])
def test_the_steps_reported_are_the_steps_taken(collects, taken):
    study = rl.sweep(Auditor(collects), Counter(), seeds=2, steps=1009)
    run = rl.train(KEY, Auditor(collects), Counter(), steps=1009)
    assert study.table().steps[0] == study.best().state[0] == run.steps == run.state[0] == taken


def test_a_window_with_no_finished_episode_is_missing():
    study = rl.sweep("random", Forever(time_limit=10), seeds=2, steps=20, reports=4)
    np.testing.assert_array_equal(study.data.online_return.sel(seed=0), [np.nan, 10, np.nan, 10])
    assert study.data.online_return.mean() == 10


@pytest.mark.parametrize("action", [7, -1])
def test_an_illegal_action_marks_its_run_alone(action):
    table = rl.sweep(Auditor(), Counter(), {"action": [action, 1]}, seeds=2, steps=100).table()
    assert table.diverged.tolist() == [2, 0] and table.best.tolist() == [False, True]


@pytest.mark.slow
def test_a_diverged_run_is_flagged_with_its_step_and_changes_no_other():
    study = rl.sweep("q-learning", "4x3", {"learning_rate": [3.0, 0.1]}, seeds=4, steps=20_000)
    alone = rl.sweep("q-learning", "4x3", {"learning_rate": [0.1]}, seeds=4, steps=20_000)
    bad = study.data.sel(learning_rate=3.0)
    assert bad.diverged.all() and bad["return"].isnull().all()
    np.testing.assert_array_equal(bad.rms_error.isnull(), (bad.diverged_at <= bad.step).transpose("seed", "step"))
    assert study.table().best.tolist() == [False, True] and study.best().settings == {"learning_rate": 0.1}
    assert study.data.sel(learning_rate=[0.1]).identical(alone.data)
    with pytest.raises(rl.InputError, match="Every run diverged"):
        rl.sweep("q-learning", "4x3", {"learning_rate": 3.0}, seeds=4, steps=20_000).best()


def test_counters_pass_their_word_sizes():
    setup = as_arrays(loop.Setup(rl.agents.QLearning(), as_environment(Forever(time_limit=1)), keys.run_words(KEY)))
    carry = loop.start(setup)
    carry = carry._replace(
        clock=Clock(jnp.uint32(2**32 - 3), jnp.uint32(0)),
        tally=Tally(Accumulator(CompensatedSum(jnp.float32(2**24), jnp.float32(0)), jnp.int32(2**24)), {}),
        learned=jax.tree.map(lambda leaf: leaf + (2**31 - 3) * (leaf.dtype == jnp.int32), carry.learned),
    )
    carry = jax.lax.fori_loop(0, 100, lambda _, carry: loop.step(setup, carry), carry)
    assert (carry.clock.high, carry.clock.low) == (1, 97)
    assert carry.tally.episodes == carry.tally.returns.sum.total == 2**24 + 100
    assert carry.learned.estimate.counts.min() == carry.learned.estimate.counts.max() == 2**31 - 1


@pytest.mark.parametrize("schedule", [rl.schedules.Harmonic(), rl.schedules.Ramp(final=0.1)])
def test_schedules_fall_and_stay_positive(schedule):
    rates = schedule.at(jnp.array([1, 2, 2**24 - 1, 2**24 + 1, 2**31 - 2, 2**31 - 1], jnp.int32))
    assert rates[0] == 1 and np.all(np.diff(rates) <= 0) and rates[-1] > 0


@pytest.mark.parametrize(
    ("agent", "env", "field"), [("q-learning", "4x3", "slip"), ("reinforce", "cartpole", "length")]
)
@pytest.mark.slow
def test_a_run_depends_on_its_configuration_and_seed_alone(agent, env, field):
    whole = rl.sweep(agent, env, {field: [0.1, 0.4]}, seeds=20, steps=600)
    alone = rl.sweep(agent, rl.env(env, **{field: 0.4}), seeds=[17, 3, 8], steps=600, reports=1, chunk=2)
    np.testing.assert_array_equal(whole.data["return"].sel({field: 0.4, "seed": [17, 3, 8]}), alone.data["return"])
    jax.tree.map(np.testing.assert_array_equal, whole.run({field: 0.4}, seed=3).state, alone.run(seed=3).state)
    single = rl.train(jax.random.key(3), agent, rl.env(env, **{field: 0.4}), steps=600)
    np.testing.assert_allclose(single.returns, whole.data.online_return.sel({field: 0.4, "seed": 3}), atol=1e-5)


def test_new_values_fields_and_budgets_compile_nothing(compilations):
    rl.sweep("q-learning", "4x3", {"epsilon": [0.1, 0.2]}, seeds=8, steps=100)
    compilations.clear()
    rl.sweep("q-learning", rl.env("4x3", slip=0.1), {"halving": [3, 9]}, seeds=8, steps=777, reports=3)
    assert not compilations


@pytest.mark.slow
def test_static_values_form_groups():
    study = rl.sweep("reinforce", "4x3", {"baseline": [True, False], "beta": [1, 2]}, seeds=2, steps=200)
    assert study.run(baseline=False, beta=2).state.baseline is None
    assert study.run(baseline=True, beta=2).state.baseline is not None


def test_train_may_be_jitted_and_vmapped():
    def train(seed, epsilon, steps):
        return rl.train(jax.random.key(seed), rl.agents.QLearning(epsilon=epsilon), rl.env("4x3"), steps=steps)

    runs = jax.jit(jax.vmap(train, (0, 0, None)))(jnp.arange(2), jnp.array([0.1, 0.5]), 333)
    assert runs.steps.tolist() == [333, 333]
    np.testing.assert_allclose(runs.returns[1], train(1, 0.5, 333).returns, atol=1e-5)


@pytest.mark.slow
def test_memory_grows_with_reports_and_not_with_steps():
    def needed(steps):
        analysis = (
            jax.jit(lambda key: rl.train(key, "q-learning", "4x3", steps=steps)).lower(KEY).compile().memory_analysis()
        )
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    assert needed(10**9) == needed(1000)


@pytest.mark.slow
def test_an_episode_budget():
    study = rl.sweep("q-learning", "4x3", seeds=5, episodes=30)
    run = rl.train(jax.random.key(4), "q-learning", "4x3", episodes=30)
    assert study.data.episode.values.tolist() == list(range(1, 31)) and (study.data.episodes == 1).all()
    assert study.data.steps.sel(seed=4) == run.steps and len(np.unique(study.data.steps)) > 1
    np.testing.assert_allclose(study.data.online_return.sel(seed=4), run.returns, atol=1e-5)


@pytest.mark.parametrize("size", [(4, 3), (7, 6)], ids=["small", "moderate"])
@pytest.mark.slow
def test_scores_of_a_known_policy(size):
    world = rl.envs.GridWorld(*size, exits={size: 1}, discount=0.9)
    row = rl.sweep(rl.agent("td", policy="random"), world, seeds=32, steps=10, evaluation_episodes=64).table().iloc[0]
    mdp = jax.device_get(world.mdp())
    moves = np.zeros((len(mdp.start),) * 2)
    np.add.at(moves, (np.indices(mdp.successors.shape)[0], mdp.successors), mdp.probabilities / 4)
    rewards = np.sum(mdp.probabilities * mdp.rewards, axis=(1, 2)) / 4
    value = np.linalg.solve(np.eye(len(moves)) - 0.9 * moves, rewards)[0]
    total = np.linalg.solve(np.eye(len(moves)) - moves, rewards - np.linalg.matrix_power(moves, 1000) @ rewards)[0]
    assert row.policy_loss == pytest.approx(rl.solve(world).start_value - value, abs=1e-5)
    assert row["return"] == pytest.approx(total, rel=1e-4)


def test_a_policy_that_never_ends_has_infinite_loss():
    row = rl.sweep(rl.agent("td", policy=[2] * 11), "4x3", seeds=2, steps=10).table().iloc[0]
    assert row.policy_loss == np.inf and row["return"] == pytest.approx(-40)


def test_rms_error_counts_only_the_states_that_the_task_reaches():
    reached = [0.745308, 0.695308, 0.801558, 0.700274, 0.851558, 0.907808, 0.957808]
    for agent, utilities in ("td", reached), ("q-learning", [*reached, 0.651416, 0.427925]):
        table = rl.sweep(agent, "4x3", {"learning_rate": 0}, seeds=2, steps=10).table()
        assert table.rms_error[0] == pytest.approx(np.sqrt(np.mean(np.square(utilities))), abs=1e-5)


def test_a_state_that_changes_type_is_explained():
    @rl.struct
    class Drifting(Counter):
        def step(self, key, state, action):
            return state + 0.5, 0.0, False

    with pytest.raises(rl.InputError, match=r"step\(\) turns state from int32\[\] into float32\[\]"):
        rl.sweep("random", Drifting(), seeds=1, steps=1)


@pytest.mark.slow
def test_another_process_gives_the_same_run_and_changes_no_setting():
    program = (
        "import jax; before = dict(jax.config.values); import jaxrl as rl;"
        "study = rl.sweep('q-learning', '4x3', seeds=2, steps=500);"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "print(study.data.rms_error.values.tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(rl.sweep("q-learning", "4x3", seeds=2, steps=500).data.rms_error.values.tolist())


def test_a_step_with_gyms_four_results_is_explained():
    @rl.struct
    class Gym(Counter):
        def step(self, key, state, action):
            return state, 1.0, False, {}

    with pytest.raises(rl.InputError, match="three things"):
        rl.sweep("random", Gym(), seeds=1, steps=1)


def test_a_state_outside_the_space_marks_the_run():
    @rl.struct
    class Escaping(Counter):
        def step(self, key, state, action):
            return state + 1, 1.0, False

    assert rl.train(jax.random.key(0), "q-learning", Escaping(), steps=50).diverged


def test_a_field_that_one_agent_lacks_names_that_agent():
    with pytest.raises(rl.InputError, match=r"With agent=Reinforce.*Unknown field 'epsilon'"):
        rl.sweep(["q-learning", "reinforce"], "4x3", {"epsilon": [0.1]}, seeds=1, steps=1)
