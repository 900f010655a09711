import json
import subprocess
import sys

import pytest

from jaxrl.cli.app import main


def test_solve(jaxrl):
    (row,) = json.loads(jaxrl("solve 4x3 --json"))
    assert row["converged"] and row["start_value"] == row["values"]["(1,1)"] == pytest.approx(0.7453082192)
    assert row["policy"]["(3,1)"] == "left" and row["values"]["(4,3)"] == 0
    assert "0.745308" in jaxrl("solve 4x3")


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
    ],
)
def test_bad_input_exits_with_status_2(jaxrl, command, message):
    assert message in jaxrl(command, status=2)


def test_help_does_not_import_jax():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "jaxrl", "--help"], capture_output=True, text=True)
    assert "sweep" in done.stdout and "typer" in done.stderr and "numpy" not in done.stderr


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
