"""Successive halving and population-based training, held to plain sweeps and to runs made by hand."""

import functools
import itertools
import shutil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl
from jaxrl.engine.training import Training
from jaxrl.study import checkpoints, grouping

RANGES = {"epsilon": rl.Range(0, 1), "learning_rate": rl.Range(0.01, 1, log=True)}
SPACE = rl.sample(RANGES, 32)
# One width for all, so that one compiled program serves the whole file.
OPTIONS = {"seeds": 4, "steps": 2000, "chunk": 8, "progress": False}
halve = functools.partial(rl.successive_halving, "q-learning", "4x3", **OPTIONS)
evolve = functools.partial(rl.population_based_training, "q-learning", "4x3", population=8, intervals=4, **OPTIONS)
sweep = functools.partial(rl.sweep, "q-learning", "4x3", **OPTIONS)


@pytest.fixture(scope="module")
def halved():
    return halve(SPACE)


@pytest.fixture(scope="module")
def evolved():
    return evolve(RANGES)


def assert_same(first, second):
    assert first.steps == second.steps and first.table().equals(second.table())
    np.testing.assert_array_equal(first.best_return(), second.best_return())
    jax.tree.map(np.testing.assert_array_equal, first.best().state, second.best().state)


@pytest.mark.slow
def test_each_rung_is_the_best_of_a_plain_sweep_to_its_budget(halved):
    rows = np.arange(32)
    for rung, steps, survivors in zip(halved.rungs, (200, 800, 2000), (8, 2, 1), strict=True):
        plain = sweep(SPACE, steps=steps, reports=steps // 100)
        for name, values in (plain.curves | plain.finals).items():
            np.testing.assert_array_equal((rung.curves | rung.finals)[name], values[rows], name)
        rows = np.sort(rows[np.argsort(-plain.scores[rows].mean(axis=1), kind="stable")[:survivors]])
    winner = halved.best()
    assert winner.settings == plain.run_at(rows[0], 0).settings
    jax.tree.map(np.testing.assert_array_equal, winner.state, plain.run(winner.settings, seed=winner.seed).state)
    assert halved.table().query("rung == 2 and best").configuration.tolist() == rows.tolist()
    assert halved.steps == 4 * (32 * 200 + 8 * 600 + 2 * 1200 + 2000)

    fresh = sweep({name: [value] for name, value in winner.settings.items()}, seeds=8)
    assert halved.best_return()[0] == pytest.approx(fresh.scores[0, 4:].mean())


def test_only_the_steps_reported_are_trained(monkeypatch):
    """Survivors that started again would give the same results, so this counts in the engine."""
    trained = []
    finish = Training.finish

    def counting(self, *arguments):
        before = self.steps
        finish(self, *arguments)
        trained.append((self.steps - before)[: len(self.runs)].sum())

    monkeypatch.setattr(Training, "finish", counting)
    assert halve(SPACE).steps == sum(trained)


def test_halving_follows_the_objective_and_compiles_nothing_for_new_rungs(halved, compilations):
    found = halve(SPACE, objective="min:episode_length", rungs=2)
    lengths = found.rungs[0].curves["episode_length"][..., -1].mean(axis=1)
    is_promoted = np.isin(np.arange(32), found.rows[1])
    assert is_promoted.sum() == 8 and lengths[is_promoted].max() <= np.nanmin(lengths[~is_promoted])
    assert found.best_objective()[0] == pytest.approx(found.fresh.curves["episode_length"][0, :, -1].mean())
    assert not compilations


def test_the_worst_members_become_perturbed_copies_of_the_best(evolved):
    for (_, before), (_, after) in itertools.pairwise(evolved.table().groupby("interval")):
        returns = before["return"].values
        parents = before.iloc[after.parent]
        is_copy = (after.parent != after.member).values
        assert is_copy.sum() == 2
        assert returns[is_copy].max() <= returns[~is_copy].min() + 1e-9
        assert parents["return"].values[is_copy].min() >= np.sort(returns)[-2] - 1e-9
        moves = np.abs(after.epsilon.values - parents.epsilon.values)
        factors = np.abs(np.log10(after.learning_rate.values / parents.learning_rate.values))
        assert ((moves > 0) == is_copy).all() and moves.max() <= 0.2 and factors.max() <= 0.4
        assert after.epsilon.between(0, 1).all() and after.learning_rate.between(0.01, 1).all()
    assert not evolve(RANGES, seed=1).table().equals(evolved.table())


@pytest.mark.parametrize(
    ("tune", "space", "unbroken", "writes"), [(halve, SPACE, "halved", 22), (evolve, RANGES, "evolved", 14)]
)
def test_a_stopped_search_resumes(tune, space, unbroken, writes, request, tmp_path, monkeypatch):
    """It is stopped within a later stage. A copy of the folder at that moment is what a kill would leave."""
    unbroken = request.getfixturevalue(unbroken)
    write = checkpoints.Checkpoints.write
    count = itertools.count(1)

    def write_and_stop(self, chunk, arrays):
        write(self, chunk, arrays)
        if next(count) == writes:
            shutil.copytree(tmp_path / "stopped", tmp_path / "killed", ignore=shutil.ignore_patterns(".*"))
            raise KeyboardInterrupt

    monkeypatch.setattr(grouping, "MOST_CARRY_BYTES", 0)
    monkeypatch.setattr("jaxrl.engine.devices.workers", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(checkpoints.Checkpoints, "write", write_and_stop)
    with pytest.warns(UserWarning, match="Run it again"):
        stopped = tune(space, out=tmp_path / "stopped")
    assert not stopped.complete and "not finished" in repr(stopped)

    out = tmp_path / "killed"
    assert_same(tune(space, out=out), unbroken)
    monkeypatch.setattr(checkpoints.Checkpoints, "write", None)
    assert_same(tune(space, out=out), unbroken)
    saved = rl.load(out / "result")
    assert saved.best().settings == unbroken.best().settings and saved.best_return()[0] == unbroken.best_return()[0]
    with pytest.raises(rl.InputError, match="result"):
        rl.load(out)
    with pytest.raises(rl.InputError, match="differs in objective"):
        tune(space, out=out, objective="policy_loss")
    with pytest.raises(rl.InputError, match="differs in method"):
        evolve(RANGES, out=out) if tune is halve else halve(SPACE, out=out)
    with pytest.raises(rl.InputError, match="other files"):
        tune(space, out=tmp_path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda out: halve({"epsilon": [0.1]}, out=out), "two configurations"),
        (lambda out: halve({"epsilon": [0.1, 0.2], "slip": [0, 0.1]}, out=out), "slip make 2 tasks"),
        (lambda out: halve(SPACE, reports=1, out=out), "more reports"),
        (lambda out: halve(SPACE, reduction=1, out=out), "reduction"),
        (lambda out: halve(SPACE, objective="speed", out=out), "speed"),
        (lambda out: evolve({"slip": rl.Range(0, 0.2)}, out=out), "slip changes the task"),
        (lambda out: evolve({"lookahead": rl.Range(1, 4, whole=True)}, out=out), "lookahead is static"),
        (lambda out: evolve({"epsilon": [0.1, 0.2]}, out=out), "must have a Range"),
        (lambda out: evolve({"epsilon": rl.Range(0, 1.01)}, out=out), "epsilon must be"),
        (lambda out: evolve(RANGES, intervals=21, out=out), "20 of the 21 intervals"),
        (lambda out: evolve(RANGES, population=1, out=out), "population"),
    ],
)
def test_refusals_come_before_any_folder(call, cause, tmp_path):
    with pytest.raises(rl.InputError, match=cause):
        call(tmp_path / "out")
    assert not (tmp_path / "out").exists()


# These come last, since new code of the user's makes jaxrl drop the programs that the tests above share.
class Climb(NamedTuple):
    height: jax.Array
    hidden: rl.TrainingOnly


@rl.struct
class Climber(rl.Agent):
    """It adds `pace` at each step to a part that results drop, and overflows at once if that is above `limit`."""

    pace: float = 0.0
    limit: float = 10.0

    metrics = (rl.Metric("height", better="higher"),)

    def init(self, key, env):
        return Climb(jnp.zeros(()), rl.TrainingOnly(jnp.zeros(())))

    def update(self, key, state, step):
        height = state.hidden.data + jnp.where(self.pace > self.limit, jnp.inf, self.pace)
        return rl.Update(Climb(height, rl.TrainingOnly(height)), {"height": height})

    def policy(self, state, obs):
        return jnp.zeros((), int)


CLIMB = {"seeds": 2, "steps": 40, "objective": "height", "chunk": 4, "progress": False}


def test_a_diverged_run_is_never_promoted():
    found = rl.successive_halving(Climber(), "4x3", {"pace": [11.0, 1.0, 12.0, 13.0]}, reduction=2, **CLIMB)
    assert found.rows[1].tolist() == [1] and found.best().settings == {"pace": 1.0}
    with pytest.warns(UserWarning, match="diverged"):
        lost = rl.successive_halving(Climber(), "4x3", {"pace": [11.0, 12.0]}, **CLIMB)
    assert len(lost.rungs) == 1 and not lost.complete and np.isnan(lost.best_return()).all()
    with pytest.raises(rl.InputError, match="no winner"):
        lost.best()


@pytest.mark.slow
def test_a_copy_takes_the_whole_state_and_the_fresh_runs_follow_the_winners_schedule():
    found = rl.population_based_training(Climber(), "4x3", {"pace": rl.Range(0, 12)}, population=8, **CLIMB)
    schedule = found.schedule()
    height = ((schedule.end - schedule.start) * schedule.pace).sum()
    assert schedule.pace.nunique() > 1
    assert found.best().state.height == pytest.approx(height, rel=1e-5)
    assert found.fresh.best().state.height == pytest.approx(height, rel=1e-5)
    assert found.fresh.run_options.seeds == (2, 3, 4, 5)
    assert found.steps == (8 * 2 + 4) * 40

    table = found.table()
    assert table.diverged.any()
    assert height > 40 * table.query("interval == 0 and diverged == 0").pace.max()
    for (_, before), (_, after) in itertools.pairwise(table.groupby("interval")):
        assert not before.diverged.values[after.parent].any()


@pytest.mark.slow
def test_each_stages_folder_has_the_objective_and_a_population_says_what_it_is(tmp_path):
    rl.population_based_training(Climber(), "4x3", {"pace": rl.Range(0, 9)}, population=8, out=tmp_path, **CLIMB)
    assert rl.load(tmp_path / "interval-1").objective == "height"
    assert "members of a population" in rl.load(tmp_path / "result")._repr_html_()
