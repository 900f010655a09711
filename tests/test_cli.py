import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy

import jaxrl as rl
from jaxrl.cli import parsing, study_files
from jaxrl.cli.app import main
from jaxrl.engine import pool


def test_solve(jaxrl):
    (row,) = json.loads(jaxrl("solve 4x3 --json"))
    assert row["converged"] and row["start_value"] == row["values"]["(1,1)"] == pytest.approx(0.7453082192)
    assert row["policy"]["(3,1)"] == "left" and row["values"]["(4,3)"] == 0
    assert "0.745308" in jaxrl("solve 4x3")


@pytest.mark.slow
def test_solve_sweeps_any_field_and_gives_null_for_infinity(jaxrl):
    rows = json.loads(jaxrl("solve 4x3 env.step_reward=-0.1:0.1:3 start=(1,1),(3,3) --json"))
    assert [row["env.step_reward"] for row in rows] == [-0.1, -0.1, 0, 0, 0.1, 0.1]
    assert rows[1]["start_value"] == rows[1]["values"]["(3,3)"] and rows[2]["start_value"] == pytest.approx(1)
    assert (rows[5]["start_value"], rows[5]["converged"]) == (None, False)


def test_sweep(jaxrl):
    command = "sweep q-learning 4x3 learning_rate=0.1,3 slip=0.1 --seeds 4 --steps 2e4"
    good, bad = json.loads(jaxrl(command + " --json"))
    keys = "learning_rate slip runs diverged steps backend best return return_low return_high policy_loss rms_error"
    assert set(good) >= set(keys.split())
    assert (good["best"], good["steps"], good["runs"]) == (True, 20_000, 4)
    assert (bad["best"], bad["diverged"], bad["return"], bad["policy_loss"]) == (False, 4, None, None)
    assert f"{good['return']:.4g}" in jaxrl(command)


def test_list(jaxrl):
    assert {"4x3", "cartpole", "q-learning"} <= {row["name"] for row in json.loads(jaxrl("list --json"))}
    assert "exploration.epsilon" in jaxrl("list q-learning")
    assert "temperature" in jaxrl("list softmax") and "most_discount" in jaxrl("list irl")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve 4x4", "Did you mean '4x3'"),
        ("solve cartpole", "no exact model"),
        ("solve 4x3 discount=1.5", "from 0 to 1"),
        ("solve 4x3 slip", "Expected field=value"),
        ("solve 4x3 slip=0 slip=1", "given twice"),
        ("solve 4x3 slip=0:1:3:log", "not a range"),
        ("sweep qlearning 4x3 --steps 9", "Did you mean 'q-learning'"),
        ("sweep q-learning 4x3 learning_rate=nan --steps 9", "learning_rate must be"),
        ("sweep q-learning 4x3 epsilon=high --steps 9", "epsilon must be"),
        ("sweep q-learning 4x3 --steps 0", "steps must be"),
        ("sweep td cartpole --steps 9", "no exact optimal policy"),
        ("sweep q-learning 4x3 --steps 9 --objective aera", "Did you mean 'area'"),
        ("sweep q-learning rooms-program --steps 9 --objective min:episode_length", "do not record that"),
        ("export nowhere --out policy", "not a saved study"),
    ],
)
def test_bad_input_exits_with_status_2(jaxrl, command, message):
    assert message in jaxrl(command, status=2)


def test_help_does_not_import_jax():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "jaxrl", "--help"], capture_output=True, text=True)
    assert "sweep" in done.stdout and "typer" in done.stderr and "numpy" not in done.stderr


@pytest.mark.slow
def test_doctor_tells_what_fused_from_what_did_not_and_what_failed(jaxrl, monkeypatch):
    from jaxrl.checker import doctor
    from jaxrl.engine import backends

    monkeypatch.setattr(doctor, "CASES", doctor.CASES[:1] + doctor.CASES[-1:])
    monkeypatch.setattr(doctor, "_SECONDS_TIMED", 0.01)
    tables, networks = json.loads(jaxrl("doctor --json"))
    assert tables["fused"] and tables["speed_up"] == tables["speed"] / tables["xla_speed"] and tables["jax"]
    assert not networks["failed"] and networks["detail"]
    monkeypatch.setattr(backends, "fused_ways", lambda device: [backends.Way("idle", lambda given: given.carry)])
    monkeypatch.setattr("sys.argv", ["jaxrl", "doctor"])
    with pytest.raises(SystemExit, match="1"):
        main()


def test_a_folder_keeps_its_objective_until_it_is_given_another(jaxrl, tmp_path, monkeypatch):
    command = f"sweep q-learning 4x3 epsilon=0.1,0.3 --seeds 3 --steps 200 --out {tmp_path} --json"

    def assert_ranked_by(output, name, choose):
        rows = json.loads(output)
        means = rl.load(tmp_path).data[name].isel(step=-1).mean("seed").values
        assert [row["objective"] for row in rows] == pytest.approx(means)
        assert rows[choose(means)]["best"] and {"objective_low", "objective_high"} <= set(rows[0])
        assert pd.read_csv(tmp_path / "table.csv").objective.tolist() == pytest.approx(means)

    assert_ranked_by(jaxrl(f"{command} --objective rms_error"), "rms_error", np.argmin)
    with monkeypatch.context() as untrained:
        untrained.setattr(pool.Pool, "run", pytest.fail)
        assert_ranked_by(jaxrl(f"{command} --objective max:rms_error"), "rms_error", np.argmax)
        assert_ranked_by(jaxrl(command), "rms_error", np.argmax)
    assert_ranked_by(jaxrl(command.replace("200", "300")), "rms_error", np.argmax)

    monkeypatch.setattr("jaxrl.study.report._figure", lambda *_: "")
    rows = json.loads(jaxrl(f"report {tmp_path} --objective return --json"))
    assert all(row["objective"] == row["return"] for row in rows)
    assert rl.load(tmp_path).objective == "max:rms_error"


def test_a_study_file_names_its_objective_and_tensorboard(tmp_path):
    (tmp_path / "study.toml").write_text('agent = "td"\nenv = "4x3"\nobjective = "area"\ntensorboard = "events"')
    arguments = study_files.read(tmp_path / "study.toml")
    assert (arguments["objective"], arguments["tensorboard"]) == ("area", tmp_path / "events")


@pytest.mark.slow
def test_report_compares_several_folders(jaxrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxrl.study.report._figure", lambda *_: "")
    for folder, slip in ("firm", 0.0), ("slippery", 0.2):
        jaxrl(f"sweep q-learning 4x3 epsilon=0.1 slip={slip} --seeds 6 --steps 200 --out {folder}")
    (row,) = json.loads(jaxrl("report firm slippery --json"))
    scores = rl.benchmark(["firm", "slippery"]).scores["q-learning"]
    assert row["iqm"] == pytest.approx(scipy.stats.trim_mean(np.concatenate(scores), 0.25))
    assert "benchmark.html" in jaxrl("report slippery firm") and "Study firm" in Path("benchmark.html").read_text()


def test_export_writes_the_best_policy(jaxrl, tmp_path):
    jaxrl(f"sweep q-learning 4x3 epsilon=0.1,0.3 --seeds 3 --steps 200 --out {tmp_path}/study")
    (row,) = json.loads(jaxrl(f"export {tmp_path}/study --out {tmp_path}/policy --batched --json"))
    best = rl.load(tmp_path / "study").best()
    assert (row["epsilon"], row["seed"]) == (best.settings["epsilon"], best.seed)
    exported = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes()))
    assert exported.call(np.arange(11, dtype=np.int32)).tolist() == [best.policy(state) for state in range(11)]


def test_environments_are_listed_with_commas():
    assert parsing.study("td", ["4x3,maze"], {})["env"] == ["4x3", "maze"]


@pytest.mark.slow
def test_small_losses_and_close_settings_are_not_rounded_away(jaxrl):
    command = (
        "sweep random 4x3 exits={(4,3):1e-5,(4,2):-1e-5} step_reward=-4e-7 discount=0.99999999,1 --seeds 2 --steps 20"
    )
    losses = [row["policy_loss"] for row in json.loads(jaxrl(f"{command} --json"))]
    table = jaxrl(command)
    assert 0 < losses[0] < 5e-5 and f"{losses[0]:.3g}" in table and "0.99999999" in table


def test_reports_sets_the_points_on_each_curve(jaxrl, tmp_path):
    jaxrl(f"sweep q-learning 4x3 --seeds 8 --steps 100 --reports 4 --out {tmp_path}")
    assert rl.load(tmp_path).data.step.values.tolist() == [25, 50, 75, 100]
