"""Environments that change during a run. Each score is held to the fixed environment of the same moment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import RandomInRollouts, shortest_path

import jaxrl as rl
from jaxrl.cli import parsing
from jaxrl.core.batches import Batch
from jaxrl.engine import backends, chunks, pool, training
from jaxrl.kernels import xla
from jaxrl.planning.solution import model_of
from jaxrl.rules.schedules import Ramp, Step
from jaxrl.study import configuration, tasks
from jaxrl.study.configuration import Configuration, experiments

SLIPPING = rl.env("4x3", slip=Ramp(0, 0.8, 400))


@rl.struct
class Wage:
    """Each step is an episode that pays `pay`. It has no model, so its policies are scored by playing."""

    pay: float = 0.0
    cap: float = 1000.0

    discount = 1.0
    time_limit = 1
    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(4)

    def __check_init__(self):
        if self.pay > self.cap:
            raise rl.InputError("pay is above cap.")

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        return state, self.pay, True

    def observe(self, state):
        return state


def sawtooth(steps):
    return steps % 7


def test_each_step_meets_the_value_of_its_count(tmp_path):
    study = rl.sweep("random", Wage(sawtooth), seeds=1, steps=10, reports=10, out=tmp_path)
    np.testing.assert_array_equal(study.data.online_return[0], np.arange(10) % 7)
    assert study.run().score == 3
    assert study.run().env == rl.load(tmp_path, using=[sawtooth]).run().env == Wage(3.0)
    without_function = rl.load(tmp_path).run()
    assert without_function.policy(0) in range(4)
    with pytest.raises(rl.InputError, match="using"):
        without_function.evaluate()


def test_a_rollout_meets_the_value_of_its_first_step():
    run = rl.train(jax.random.key(0), RandomInRollouts, Wage(Ramp(0, 100, 100)), steps=45, reports=3)
    np.testing.assert_allclose(run.returns, [0, 15, 30], atol=1e-4)


@pytest.fixture(scope="module")
def by_episodes():
    return rl.sweep("q-learning", SLIPPING, {"slip.final": [0.4, 0.8]}, seeds=3, episodes=12, reports=2)


def test_exact_scores_are_those_of_each_runs_own_moment(by_episodes):
    data = by_episodes.data.sel({"slip.final": 0.8})
    assert data.backend == "fused" or jax.default_backend() != "cpu"
    assert len(np.unique(data.steps)) == 3
    for seed in range(3):
        run, last = by_episodes.run({"slip.final": 0.8}, seed=seed), data.isel(seed=seed, episode=-1)
        assert run.env.slip == pytest.approx(0.8 * int(last.steps) / 400, abs=1e-12)
        optimal = rl.solve(rl.env("4x3", slip=run.env.slip))
        errors = (run.policy.utility(np.arange(11)) - optimal.values)[~optimal.terminal]
        assert float(last.policy_loss) == pytest.approx(optimal.start_value - run.evaluate().start_value, rel=1e-5)
        assert float(last.rms_error) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)


def test_earlier_reports_are_the_ends_of_shorter_runs_and_nothing_recompiles(by_episodes, compilations):
    shorter = rl.sweep("q-learning", SLIPPING, {"slip.final": [0.8, 0.1]}, seeds=3, episodes=6, reports=1)
    assert not compilations
    for name in "policy_loss", "rms_error":
        np.testing.assert_array_equal(shorter.curves[name][0, :, 0], by_episodes.curves[name][1, :, 0])


@pytest.mark.parametrize("env", [SLIPPING, rl.env("bandit", drift=0.1)], ids=["schedule", "drift"])
@pytest.mark.slow
def test_a_resumed_study_equals_an_unbroken_one_and_loads(env, tmp_path, monkeypatch):
    def sweep(**options):
        return rl.sweep("q-learning", env, {"epsilon": [0.1, 0.5]}, seeds=3, episodes=12, reports=6, **options)

    unbroken = sweep()
    report = training.Training._report

    def fail_halfway(self):
        if self.reported == 3:
            raise MemoryError
        report(self)

    with monkeypatch.context() as patch:
        patch.setattr(pool, "CHECKPOINT_SECONDS", 0)
        patch.setattr(pool, "_CHECKPOINT_SHARE", 1e9)
        patch.setattr(training.Training, "_report", fail_halfway)
        with pytest.raises(MemoryError):
            sweep(out=tmp_path)
    resumed_from = []
    monkeypatch.setattr(training.Training, "_report", lambda self: (resumed_from.append(self.reported), report(self)))
    sweep(out=tmp_path)
    loaded = rl.load(tmp_path)
    assert resumed_from.count(0) < resumed_from.count(5)
    assert loaded.data.equals(unbroken.data)
    assert loaded.run(epsilon=0.5, seed=2).env == unbroken.run(epsilon=0.5, seed=2).env


@pytest.mark.parametrize(
    "env",
    [
        rl.env("blocking-maze", after=10, slip="exponential(0, 0.5, 0.9)", time_limit="ramp(3, 9, 20)"),
        rl.env("bandit", means=[0.1, 0.9], rewards="bernoulli", drift=Step(0, 0.2, 5)),
    ],
    ids=["doors", "drift"],
)
def test_back_ends_agree(repeat, env):
    alike = Batch.of(experiments([Configuration(rl.agent("random"), env)])).take(np.zeros(8, int))
    setups = chunks.training_setups(alike, chunks.run_words(np.arange(8, dtype=np.uint32))[0], None)
    fused, plain = (jax.jit(backends.advancing(way))(setups, chunks.start(setups), 30) for way in (repeat, xla.repeat))
    for actual, expected in zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "change", "lengths"), [("blocking", 1000, (10, 16)), ("shortcut", 3000, (16, 10))])
def test_the_books_mazes_change_at_their_steps(name, change, lengths):
    maze = rl.env(f"{name}-maze")
    assert maze.is_changing and not rl.at_step(maze, 0).is_changing
    assert tuple(shortest_path(rl.at_step(maze, steps)) for steps in (change - 1, change)) == lengths


def test_an_agent_can_leave_a_door_that_has_shut_but_not_enter_it():
    corridor = rl.envs.GridWorld(3, 1, doors={(2, 1): 4}, slip=0)
    rightwards = [model_of(rl.env(corridor, phase=phase)).successors[:2, 3, 0].tolist() for phase in (4, 5)]
    assert rightwards == [[1, 2], [0, 2]]


def test_any_traced_number_can_follow_a_schedule():
    shaped = rl.env("shaped:4x3", scale=Ramp(1, 0, 10), exits={(4, 3): Step(1, -2, 3)}, time_limit="ramp(10, 13, 9)")
    fixed = rl.env("shaped:4x3", scale=0.5, exits={(4, 3): -2}, time_limit=12)
    assert rl.at_step(shaped, 5) == fixed


def test_the_command_line_names_a_schedule_whose_numbers_set_the_task():
    base = Configuration(rl.agent("random"), rl.env("4x3"))
    space = parsing.space(["slip=ramp", "final=0,0.4", "duration=50", "step_reward=-1"])
    assert [each.env.slip for each in configuration.configurations(base, space)] == [
        Ramp(0.2, 0, 50),
        Ramp(0.2, 0.4, 50),
    ]
    assert tasks.find(base, space).count == 2
    written_out = configuration.configurations(base, parsing.space(["slip=0.1,step(0,0.4,after=9)"]))
    assert [each.env.slip for each in written_out] == [0.1, Step(0, 0.4, 9)]


def test_an_evaluation_environment_keeps_its_own_schedule():
    run = rl.sweep("random", Wage(1.0), seeds=1, steps=10, evaluation_env=Wage(sawtooth)).run()
    assert (run.score, run.evaluation_env, run.env) == (3, Wage(3.0), Wage(1.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.env("4x3", slip=Ramp(0, 1.5)), "slip must be a number from 0 to 1, but its schedule reaches 1.5"),
        (lambda: rl.env("4x3", slip=lambda steps: steps / 1000), "slip must be .* its schedule reaches"),
        (lambda: rl.env("4x3", slip="step", final=-1), "reaches -1"),
        (lambda: rl.env("4x3", width=Step(4, 5)), "width is static"),
        (lambda: rl.env("4x3", phase=Step()), "without doors"),
        (lambda: rl.env("4x3", slip=Ramp(final=Ramp())), "final must be"),
        (lambda: rl.agent("q-learning", initial_value=Ramp()), "initial_value must be"),
        (lambda: Wage(Ramp(0, 2000)), "above cap"),
        (lambda: rl.solve(SLIPPING), "changes during a run, by its slip"),
        (lambda: rl.env("blocking-maze").mdp(), "changes during a run, by its phase"),
        (lambda: rl.env("bandit").mdp(), "draws means afresh"),
        (lambda: rl.rollout(SLIPPING, "random", episodes=1), "changes during a run"),
        (lambda: rl.to_gymnasium(SLIPPING), "changes during a run"),
        (lambda: rl.sweep("td", SLIPPING, seeds=1, steps=9), "changes during a run"),
        (lambda: rl.train(jax.random.key(0), "sarsa", SLIPPING, steps=9, start_from=0), "begin again"),
        (lambda: rl.sweep("sarsa", "bandit", {"evaluation_env.drift": [1]}, seeds=1, steps=9), "cannot drift"),
        (lambda: rl.at_step(rl.env("bandit", drift=1), 5), "differs by run"),
    ],
)
def test_what_cannot_follow_is_refused(call, message):
    with pytest.raises(rl.InputError, match=message):
        call()
