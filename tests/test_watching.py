"""Callbacks, TensorBoard's event files, and the score in the progress bar."""

import threading
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_storage import SMALL, assert_same

import jaxrl as rl
from jaxrl.study import event_files, progress

# The middle chunk has a seed of each configuration.
CALL = SMALL | {"steps": 400, "reports": 4, "chunk": 2}


def curves_in(folder):
    """By run and tag, the steps and the values, as TensorBoard's own reader gives them."""
    runs = {}
    for run in filter(lambda path: path.is_dir(), folder.iterdir()):
        reader = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
        points = {tag: reader.Scalars(tag) for tag in reader.Tags()["scalars"]}
        runs[run.name] = {tag: ([e.step for e in each], [e.value for e in each]) for tag, each in points.items()}
    return runs


def assert_shows(folder, study):
    runs = curves_in(folder)
    assert set(runs) == {f"epsilon={epsilon}" for epsilon in study.data.epsilon.values}
    for epsilon in study.data.epsilon.values:
        data = study.data.sel(epsilon=epsilon)
        assert set(runs[f"epsilon={epsilon}"]) == set(study.curves)
        for name, (steps, values) in runs[f"epsilon={epsilon}"].items():
            # A seed that ended no episode keeps its last value.
            by_seed = data[name].to_pandas().ffill(axis=1).dropna(axis=1)
            expected = by_seed.median() if name in ("policy_loss", "rms_error") else by_seed.mean()
            assert steps == expected.index.tolist()
            np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-7)


def assert_reports_are_of(reports, study, steps):
    for epsilon in study.data.epsilon.values:
        assert [report.at for report in reports if report.settings == {"epsilon": epsilon}] == steps
    for report in reports:
        data = study.data.sel(report.settings | {report.unit: report.at})
        assert set(report.values) == set(study.curves) and report.seeds.tolist() == data.seed.values.tolist()
        for name, values in report.values.items():
            np.testing.assert_array_equal(values, data[name])


@pytest.mark.parametrize("spacing", [100, 4])
def test_the_callback_gets_each_report_once_with_all_its_seeds_and_calls_never_overlap(spacing):
    reports, busy = [], threading.Lock()

    def callback(report):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        reports.append(report)
        busy.release()

    call = CALL | {"reports": 400 // spacing}
    study = rl.sweep(**call, callback=callback)
    assert_reports_are_of(reports, study, list(range(spacing, 401, spacing)))
    assert_same(study, rl.sweep(**call))


def test_an_exception_in_the_callback_leaves_checkpoints_and_reaches_the_caller(tmp_path):
    calls = []

    def fail(report):
        calls.append(report)
        raise ZeroDivisionError

    call = CALL | {"out": tmp_path / "study", "tensorboard": tmp_path / "study/events"}
    with pytest.raises(ZeroDivisionError):
        rl.sweep(**call, callback=fail, objective="min:rms_error")
    stopped = rl.load(tmp_path / "study")
    assert len(calls) == 1 and not stopped.complete and stopped.objective == "min:rms_error"
    assert (stopped.data.steps.sel(calls[0].settings) >= 100).all()
    assert curves_in(call["tensorboard"])[f"epsilon={calls[0].settings['epsilon']}"]["rms_error"][0][0] == 100

    resumed = rl.sweep(**call)
    assert resumed.objective == "min:rms_error"
    assert_same(resumed, rl.sweep(**CALL))
    assert_shows(call["tensorboard"], resumed)


def test_a_callback_can_stop_a_study_as_ctrl_c_does():
    def stop(report):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted"):
        assert not rl.sweep(**CALL, callback=stop).complete


def test_event_files_follow_a_study_that_is_finished_and_then_grows(tmp_path):
    call = CALL | {"out": tmp_path / "study", "axes": {"epsilon": [0.1]}}
    rl.sweep(**call)
    call["tensorboard"] = tmp_path / "events"
    rl.sweep(**call, callback=pytest.fail)
    assert curves_in(tmp_path / "events")["study"]["episodes"][0] == [100, 200, 300, 400]

    call |= {"axes": CALL["axes"], "seeds": 5, "reports": None}
    assert_shows(tmp_path / "events", rl.sweep(**call))
    reports = []
    longer = rl.sweep(**call | {"steps": 600}, callback=reports.append)
    assert_shows(tmp_path / "events", longer)
    assert_reports_are_of(reports, longer, [500, 600])


def test_event_files_are_written_while_the_study_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "WRITING_SECONDS", 0.01)

    def wait_until_it_is_shown(report):
        for _ in range(3000):
            steps, _ = curves_in(tmp_path).get("study", {}).get("rms_error", ([], []))
            if report.at in steps:
                raise ZeroDivisionError
            time.sleep(0.01)
        pytest.fail("The point was not written.")

    with pytest.raises(ZeroDivisionError):
        rl.sweep(**CALL | {"axes": None}, tensorboard=tmp_path, callback=wait_until_it_is_shown)


def test_the_command_writes_event_files_and_leaves_those_of_others_alone(jaxrl, tmp_path):
    command = f"sweep q-learning 4x3 epsilon=0.1,0.3 --seeds 3 --steps 200 --tensorboard {tmp_path}/events"
    jaxrl(f"{command} --out {tmp_path}/study")
    jaxrl(command)
    assert "not this study's" in jaxrl(command.replace("0.3", "0.5"), status=2)
    foreign = tmp_path / "events/epsilon=0.1/events.out.tfevents.1.host"
    foreign.touch()
    assert foreign.name in jaxrl(command, status=2)
    foreign.unlink()
    assert_shows(tmp_path / "events", rl.load(tmp_path / "study"))


@pytest.mark.slow
def test_runs_have_different_names_that_are_safe_for_folders(tmp_path):
    (tmp_path / "map.txt").write_text(". . . +1\n. # . -1\nS . . .\n")
    rl.sweep(
        **CALL | {"env": ["4x3", str(tmp_path / "map.txt")], "axes": {"epsilon": [0.1, 0.1]}},
        tensorboard=tmp_path / "events",
    )
    runs = curves_in(tmp_path / "events")
    assert len(runs) == 4 and all(runs.values()) and "4x3#0" in runs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callback": 3}, "must be a function"),
        ({"tensorboard": True}, "path of a folder"),
        ({"tensorboard": __file__}, "is a file"),
        ({"tensorboard": f"{__file__}/events"}, "Cannot write"),
        ({"tensorboard": "same", "out": "same"}, "folder of their own"),
        ({"tensorboard": "events", "axes": {"epsilon": np.linspace(0, 1, 1001)}}, "up to 1,000 configurations"),
    ],
)
def test_what_cannot_be_watched_is_refused_before_training(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rl.InputError, match=message):
        rl.sweep(**CALL | {"callback": pytest.fail} | options)
    assert not list(tmp_path.iterdir())


def test_a_search_takes_a_callback_and_an_objective_and_no_tensorboard(tmp_path):
    reports = []
    call = CALL | {"ranges": {"epsilon": rl.Range(0, 1)}, "trials": 2, "objective": "rms_error"}
    del call["axes"]
    found = rl.search(**call, callback=reports.append)
    assert {report.settings["epsilon"] for report in reports} == set(found.table().epsilon)
    found.save(tmp_path)
    fresh = reports[-1].values["rms_error"]
    assert rl.load(tmp_path).best_objective()[0] == pytest.approx(fresh.mean())
    with pytest.raises(rl.InputError, match="one for each batch"):
        rl.search(**call, tensorboard=tmp_path / "events")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_bar_shows_the_range_of_the_latest_online_returns(in_notebook, monkeypatch, capsys):
    means = rl.sweep(**CALL).data.online_return.isel(step=-1).mean("seed")
    expected = f"online return {means.min():.4g} to {means.max():.4g}"
    drawn = []

    class Output:
        def update(self, html):
            drawn.append(html.data)

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("rich.console._is_jupyter", lambda: in_notebook)
    monkeypatch.setattr("IPython.display.display", lambda *_, **__: Output())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.005)
    reports = []

    def wait_after_the_last(report):
        reports.append(report)
        for _ in range(3000 if len(reports) == 8 else 0):
            drawn.append(capsys.readouterr().err)
            if expected in "".join(drawn):
                break
            time.sleep(0.01)

    rl.sweep(**CALL, callback=wait_after_the_last)
    assert expected in "".join(drawn)
