"""A study that has grown equals the one run whole, and a study can begin from another's runs."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from test_storage import SMALL, assert_same
from toys import Bandit, UpperConfidence

import jaxrl as rl
from jaxrl.engine import identity, pool
from jaxrl.engine.budget import Budget
from jaxrl.engine.training import Training
from jaxrl.study import grouping

# One width, so that one program serves all sizes of a study.
FIRST = SMALL | {"chunk": 2, "reports": 4}
LARGER = FIRST | {"axes": {"epsilon": [0.3, 0.2, 0.1]}, "seeds": [5, 2, 1, 0], "steps": 330, "reports": None}
LARGER_MARKS = [50, 100, 150, 200, 250, 300, 330]


@pytest.fixture
def steps_taken(monkeypatch):
    """A list that gains the steps that each chunk's runs take in all."""
    finish, taken = Training.finish, []

    def counted(self, *arguments):
        before = self.steps
        finish(self, *arguments)
        taken.append(int((self.steps - before)[: len(self.runs)].sum()))

    monkeypatch.setattr(Training, "finish", counted)
    return taken


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_grows(folder, first, *changes):
    rl.sweep(**first, out=folder)
    call = first | {"reports": None}
    for change in changes:
        call |= change
        grown = rl.sweep(**call, out=folder)
    whole = rl.sweep(**call | {"reports": grown.run_options.budget.marks})
    assert_same(grown, whole)
    assert_same(rl.load(folder), whole)
    assert grown.table().equals(whole.table())


@pytest.mark.parametrize(
    ("change", "new_steps"),
    [
        ({"seeds": 5}, 4 * 200),
        ({"axes": {"epsilon": [0.3, 0.2, 0.1]}}, 3 * 200),
        ({"axes": {"epsilon": [0.3, 0.1]}}, 0),
        ({"axes": {"slip": [0.1, 0.2], "epsilon": [0.1, 0.3]}}, 6 * 200),
        ({"agent": ["sarsa", "q-learning"]}, 6 * 200),
        ({"steps": 400}, 6 * 200),
        (LARGER, 6 * 130 + 6 * 330),
    ],
)
@pytest.mark.slow
def test_only_what_is_new_is_computed(change, new_steps, tmp_path, steps_taken):
    rl.sweep(**FIRST, out=tmp_path)
    steps_taken.clear()
    call = FIRST | {"reports": None} | change
    grown = rl.sweep(**call, out=tmp_path)
    again = rl.sweep(**call, out=tmp_path)
    assert sum(steps_taken) == new_steps and not (tmp_path / "unfinished").exists()
    whole = rl.sweep(**call | {"reports": {200: 4, 400: 8, 330: LARGER_MARKS}[call["steps"]]})
    assert_same(grown, whole)
    assert_same(again, whole)


def test_the_spacing_outlives_budgets_that_are_not_multiples_of_it():
    grown = Budget.of(1010, None, 20).extended_to(1011).extended_to(1600).extended_to(2020)
    assert grown.marks.tolist() == sorted([1011, 1600, *Budget.of(2020, None, 40).marks.tolist()])
    assert Budget.of(1010, None, 20).extended_to(2020) == Budget.of(2020, None, 40)
    for reports in [], [5, 5, 10], [5], [0, 10]:
        with pytest.raises(rl.InputError, match="reports"):
            Budget.of(10, None, reports)


def test_reports_that_are_asked_for_follow_those_already_made(tmp_path):
    rl.sweep(**FIRST, out=tmp_path)
    with pytest.warns(UserWarning, match="keeps the 4 reports"):
        rl.sweep(**FIRST | {"steps": 400}, out=tmp_path)
    whole = rl.sweep(**FIRST | {"steps": 400, "reports": [50, 100, 150, 200, 300, 400]})
    assert_same(rl.sweep(**FIRST | {"steps": 400}, out=tmp_path), whole)


def test_episodes_grow(tmp_path):
    assert_grows(tmp_path, FIRST | {"steps": None, "episodes": 10}, {"episodes": 17}, {"episodes": 30, "seeds": 4})


@pytest.mark.parametrize(
    ("agent", "env", "field", "values"),
    [
        (rl.agent("ppo", width=8), "cartpole", "clip", [0.1, 0.2]),
        (rl.agent("dqn", width=8, capacity=1500, warm_up=100), "cartpole", "learning_rate", [0.001, 0.003]),
        ("q-learning", rl.env("bandit", drift=0.1), "epsilon", [0.1, 0.2]),
        ("q-learning", rl.env("blocking-maze"), "epsilon", [0.1, 0.2]),
    ],
    ids=["ppo", "dqn", "drifting", "scheduled"],
)
@pytest.mark.slow
def test_deep_agents_and_changing_environments_grow(agent, env, field, values, tmp_path):
    first = {"agent": agent, "env": env, "axes": {field: values[1:]}, "seeds": 2, "steps": 1100, "reports": 3}
    first |= {"chunk": 2, "evaluation_episodes": 2}
    assert_grows(tmp_path, first, {"steps": 1101}, {"axes": {field: values}, "seeds": 3, "steps": 3000})


@pytest.mark.slow
def test_the_users_code_grows_unless_it_has_changed(tmp_path, monkeypatch):
    first = {"agent": UpperConfidence(), "env": Bandit(), "axes": {"bonus": [1.0]}, "seeds": 2, "steps": 20, "chunk": 2}
    assert_grows(tmp_path, first, {"axes": {"bonus": [2.0, 1.0]}, "steps": 30})
    monkeypatch.setattr(UpperConfidence, "act", lambda *_: 0)
    with pytest.raises(rl.InputError, match="your code or its data has changed"):
        rl.sweep(**first | {"axes": {"bonus": [2.0, 1.0]}, "steps": 40}, out=tmp_path)


def test_a_call_that_would_drop_or_change_anything_is_refused(tmp_path):
    rl.sweep(**FIRST, out=tmp_path)
    before = contents(tmp_path)
    for change, cause in [
        ({"seeds": [0, 1, 3, 4]}, "leaves out 1 of its 3 seeds, such as 2"),
        ({"axes": {"epsilon": [0.1, 0.2, 0.4]}}, "runs with agent.exploration.epsilon=0.3"),
        ({"axes": {"epsilon": [0.1, 0.3], "slip": [0.0, 0.1]}}, "runs with env.slip=0.2"),
        ({"agent": "sarsa"}, "runs with agent=QLearning"),
        ({"seeds": 9, "steps": 100}, "budget is 200 steps"),
        ({"steps": None, "episodes": 900}, "budget is 200 steps"),
        ({"reports": 8}, "has 4 reports"),
        ({"seeds": 9, "watch": ["(1,1)"]}, "differs in watch"),
        ({"start_from": tmp_path}, "differs in start_from"),
    ]:
        with pytest.raises(rl.InputError, match=cause):
            rl.sweep(**FIRST | change, out=tmp_path)
    assert contents(tmp_path) == before


def test_a_carry_that_is_large_is_kept_only_when_asked_for(jaxrl, tmp_path, monkeypatch, steps_taken):
    monkeypatch.setattr(grouping, "MOST_CARRY_BYTES", 10)
    command = f"sweep q-learning 4x3 --seeds 2 --out {tmp_path} --steps"
    jaxrl(f"{command} 200")
    assert "--keep-buffers" in jaxrl(f"{command} 300", status=2)
    with pytest.warns(UserWarning, match="trained again"):
        jaxrl(f"{command} 300 --keep-buffers")
    jaxrl(f"{command} 400 --keep-buffers")
    assert sum(steps_taken) == 2 * (200 + 300 + 100)
    assert_same(rl.load(tmp_path), rl.sweep("q-learning", "4x3", seeds=2, steps=400, reports=40, keep_buffers=True))


def test_another_release_gives_more_seeds_but_no_more_steps(tmp_path, monkeypatch):
    old = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "old")
    call = {"agent": ["q-learning", "sarsa"], "env": "4x3", "axes": {"slip": [0.1, 0.2]}, "steps": 5000, "chunk": 2}
    before = rl.load(old).data.online_return
    with pytest.raises(rl.InputError, match=r"another release.*keep_buffers"):
        rl.sweep(**call | {"steps": 6000}, seeds=2, out=old)
    with pytest.warns(UserWarning, match="may round differently"):
        grown = rl.sweep(**call, seeds=3, out=old)
    xr.testing.assert_identical(grown.data.online_return.sel(seed=[0, 1]), before)
    rl.sweep(**FIRST, out=tmp_path / "new")
    monkeypatch.setattr(identity, "of_release", lambda: "later")
    with pytest.raises(rl.InputError, match="another release"):
        rl.sweep(**LARGER, out=tmp_path / "new")


@pytest.fixture(scope="module")
def moments(tmp_path_factory):
    """Copies of a folder as it was before each change to its files, while it ran and then grew."""
    root = tmp_path_factory.mktemp("moments")
    copies = []

    def after_a_copy(change):
        def changed(path, *arguments, **options):
            if path.exists():
                copies.append(shutil.copytree(root / "study", root / str(len(copies))))
            return change(path, *arguments, **options)

        return changed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxrl.engine.devices.workers", lambda: jax.local_devices()[:1])
        patch.setattr(Path, "replace", after_a_copy(Path.replace))
        patch.setattr(Path, "unlink", after_a_copy(Path.unlink))
        rl.sweep(**FIRST, out=root / "study")
        running = copies.copy()
        rl.sweep(**LARGER, out=root / "study")
    return running, copies[len(running) :]


@pytest.mark.filterwarnings("ignore:.*has begun to grow")
@pytest.mark.slow
def test_dying_at_any_change_of_the_files_loses_nothing(moments):
    running, growing = moments
    first, whole = rl.sweep(**FIRST), rl.sweep(**LARGER | {"reports": LARGER_MARKS})
    assert len(running) > 10 and len(growing) > 20
    for folder in growing:
        found = rl.load(folder)
        assert_same(found, first if found.run_options.budget.total == 200 else whole)
    # A study that never finished grows as well.
    for folder in running[2:] + growing:
        assert_same(rl.sweep(**LARGER, out=folder), whole)
        assert not (folder / "unfinished").exists()


def test_a_running_study_is_read_as_far_as_it_goes(tmp_path, monkeypatch):
    finish, seen = Training.finish, []

    def read_between_segments(self, between_segments, after_report):
        def read():
            between_segments()
            before = contents(tmp_path)
            seen.append(rl.load(tmp_path / "unfinished" if (tmp_path / "data.nc").exists() else tmp_path))
            assert contents(tmp_path) == before

        finish(self, read, after_report)

    monkeypatch.setattr("jaxrl.engine.devices.workers", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(pool, "checkpoint_interval", lambda cost: 0)
    monkeypatch.setattr(pool, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Training, "finish", read_between_segments)
    for call in FIRST, FIRST | {"steps": 300, "reports": 6}:
        whole = rl.sweep(**call, out=tmp_path)
        last = seen[-1]
        assert not last.complete and last.table().runs.tolist() == [3, 1]
        np.testing.assert_array_equal(last.bounds, whole.bounds)
        np.testing.assert_array_equal(last.curves["episodes"][..., :-1], whole.curves["episodes"][..., :-1])
        assert last.run(epsilon=0.1).policy == whole.run(epsilon=0.1).policy


def test_a_report_of_an_unfinished_study_is_replaced_as_it_grows(jaxrl, tmp_path, monkeypatch):
    def die_in_the_second_chunk(self, *arguments):
        assert self.runs[0] == 0
        finish(self, *arguments)

    finish = Training.finish
    call = FIRST | {"axes": None}
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr("jaxrl.engine.devices.workers", lambda: jax.local_devices()[:1])
        patch.setattr(Training, "finish", die_in_the_second_chunk)
        rl.sweep(**call, out=tmp_path)
    assert json.loads(jaxrl(f"report {tmp_path} --json"))[0]["runs"] == 2
    rl.sweep(**call | {"seeds": 4}, out=tmp_path)
    assert json.loads(jaxrl(f"report {tmp_path} --json"))[0]["runs"] == 4


def values_of(run):
    return run.policy.utility(np.arange(11))


def test_runs_begin_from_those_with_their_seed_and_settings(jaxrl, tmp_path):
    source = rl.sweep(**FIRST, out=tmp_path)
    call = FIRST | {"agent": rl.agent("q-learning", learning_rate=1e-30), "seeds": [2, 0]}
    call["axes"] = {"slip": [0.0, 0.4], "epsilon": [0.3, 0.1]}
    best = source.best()
    for start_from in source, tmp_path, best:
        study = rl.sweep(**call, start_from=start_from)
        for epsilon, seed in (0.1, 0), (0.1, 2), (0.3, 0), (0.3, 2):
            origin = best if start_from is best else source.run(epsilon=epsilon, seed=seed)
            found = values_of(study.run(slip=0.4, epsilon=epsilon, seed=seed))
            np.testing.assert_allclose(found, values_of(origin), atol=1e-20)
    assert "varies epsilon" in jaxrl(f"sweep q-learning 4x3 --seeds 2 --steps 9 --from {tmp_path}", status=2)
    for change, cause in [
        ({"axes": {"epsilon": [0.2]}}, "no runs with epsilon=0.2"),
        ({"seeds": 4}, "no seed 3"),
        ({"env": "cliff"}, "other observations"),
        ({"env": rl.env("4x3", slip=rl.schedules.Step(0.1, 0.2, 5))}, "does not change"),
        ({"agent": "sarsa"}, "not a state of this Sarsa"),
        ({"start_from": 3}, "must be a study"),
    ]:
        with pytest.raises(rl.InputError, match=cause):
            rl.sweep(**FIRST | {"start_from": source} | change)


def test_an_agent_begins_from_the_one_of_its_class():
    call = FIRST | {"axes": None}
    source = rl.sweep(**call | {"agent": ["sarsa", "q-learning"]})
    study = rl.sweep(**call | {"agent": rl.agent("q-learning", learning_rate=1e-30)}, start_from=source)
    np.testing.assert_allclose(
        values_of(study.run(seed=1)), values_of(source.run(agent="q-learning", seed=1)), atol=1e-20
    )


def test_each_stage_meets_new_random_numbers():
    # A policy that is wholly random earns the same again if it meets the same numbers.
    call = FIRST | {"axes": {"epsilon": [1.0]}}
    stages = [rl.sweep(**call)]
    for _ in range(2):
        stages.append(rl.sweep(**call, start_from=stages[-1]))
    assert len({run.tobytes() for stage in stages for run in stage.curves["online_return"][0]}) == 9


def test_a_study_that_began_from_another_grows_with_it_and_with_no_other(tmp_path):
    rl.sweep(**FIRST, start_from=rl.sweep(**FIRST), out=tmp_path)
    for start_from in None, rl.sweep(**FIRST | {"steps": 100}):
        with pytest.raises(rl.InputError, match="differs in start_from"):
            rl.sweep(**FIRST, start_from=start_from, out=tmp_path)
    source = rl.sweep(**LARGER | {"steps": 200})
    whole = rl.sweep(**LARGER | {"reports": LARGER_MARKS}, start_from=source)
    assert_same(rl.sweep(**LARGER, start_from=source, out=tmp_path), whole)


def test_a_pilot_that_grows_a_thousandfold_gets_a_bounded_number_of_reports():
    grown = Budget.of(100, None).extended_to(100_000)
    assert grown.marks[:20].tolist() == list(range(5, 101, 5))
    assert grown.marks[20:].tolist() == list(range(500, 100_001, 500))


@pytest.mark.slow
def test_a_deep_run_that_was_alone_is_the_same_among_more_seeds():
    alone, among = (rl.sweep("ppo", "cartpole", seeds=n, chunk=n, steps=512, reports=1).run().state for n in (1, 3))
    jax.tree.map(np.testing.assert_array_equal, alone, among)
