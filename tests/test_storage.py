"""Saving, resuming, and sharing a study between devices and processes."""

import enum
import errno
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from test_conformance import CASES, batch
from toys import Bandit, UpperConfidence

import jaxrl as rl
from jaxrl.core import files
from jaxrl.engine import backends, pool
from jaxrl.kernels import xla
from jaxrl.study import storage
from jaxrl.study.checkpoints import Checkpoints

SMALL = {"agent": "q-learning", "env": "4x3", "axes": {"epsilon": [0.1, 0.3]}, "seeds": 3, "steps": 200}
LONG = {
    "agent": "sarsa",
    "env": "4x3",
    "axes": {"epsilon": [0.1, 0.3, 0.5]},
    "seeds": 37,
    "steps": 1_000_000,
    "chunk": 32,
}


def assert_same(first, second):
    xr.testing.assert_identical(first.data, second.data)
    jax.tree.map(np.testing.assert_array_equal, first.learned, second.learned)


@pytest.fixture(scope="module")
def unbroken():
    return rl.sweep(**LONG | {"chunk": None})


def launch(out, before="", **environment):
    program = (
        f"import jax; {before}\nimport jaxrl as rl; from jaxrl.engine import pool; pool.CHECKPOINT_SECONDS = 0.02\n"
        f"rl.sweep(**{LONG}, out={str(out)!r})"
    )
    return subprocess.Popen([sys.executable, "-c", program], env=os.environ | environment, stderr=subprocess.DEVNULL)


def wait_for_a_new_checkpoint(out, process):
    began = time.time()
    while process.poll() is None:
        if any(entry.name.endswith(".npz") and entry.stat().st_mtime > began for entry in out.glob("unfinished/*.npz")):
            return
        time.sleep(0.005)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_any_policy_is_saved_and_loaded(name, tmp_path):
    agent, env = CASES[name]
    study = rl.sweep(agent, env, seeds=2, steps=256, reports=2, evaluation_episodes=1, backend="xla", out=tmp_path)
    loaded, obs = rl.load(tmp_path), env.observe(env.reset(jax.random.key(0)))
    assert_same(loaded, study)
    assert loaded.run(seed=1).policy == study.run(seed=1).policy and loaded.best().env == env
    key = jax.random.key(0)
    if isinstance(env, rl.games.Contest):
        assert rl.player(env, loaded)(key, env.reset(key)) == rl.player(env, study)(key, env.reset(key))
    else:
        jax.tree.map(np.testing.assert_array_equal, *(each.best().policy.step(obs, None) for each in (loaded, study)))


def test_pandas_and_xarray_read_it_without_jaxrl(tmp_path):
    study = rl.sweep(**SMALL)
    study.save(tmp_path)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "table.csv"), study.table(), check_dtype=False)
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "data.nc").online_return, study.data.online_return)
    assert json.loads((tmp_path / "study.json").read_text())["versions"]["jax"] == jax.__version__
    rl.load(tmp_path).save(tmp_path / "copy")
    assert_same(rl.load(tmp_path / "copy"), study)


@pytest.mark.slow
def test_loading_runs_and_imports_none_of_the_users_code(tmp_path):
    def features(obs):
        return jnp.ones(2)

    rl.sweep(
        rl.agents.QLearning(approximator=rl.approximators.Linear(features)), "4x3", seeds=1, steps=9, out=tmp_path / "a"
    )
    with pytest.raises(rl.InputError, match=r"features.*using="):
        rl.load(tmp_path / "a").best()
    assert rl.load(tmp_path / "a", using=[features]).best().policy(0) in range(4)
    for name, agent in ("b", "q-learning"), ("c", UpperConfidence()):
        study = rl.sweep(agent, Bandit(), {"noise": [0.0, 0.1]}, seeds=2, steps=500, out=tmp_path / name)
    program = (
        f"import jaxrl as rl, sys; print(rl.load('{tmp_path}/b').best().policy(0), "
        f"len(rl.load('{tmp_path}/c').table()), 'toys' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert printed.stdout.split() == [
        str(rl.load(tmp_path / "b").best().policy(0)),
        str(len(study.table())),
        "False",
    ], printed.stderr


def test_nothing_is_overwritten_or_mixed_in(tmp_path):
    study = rl.sweep(**SMALL, out=tmp_path / "study")
    assert_same(rl.sweep(**SMALL, out=tmp_path / "study"), study)
    for change, named in ({"seeds": 2}, "seeds"), ({"env": rl.env("4x3", slip=0.1)}, "env"), ({"steps": 199}, "budget"):
        with pytest.raises(rl.InputError, match=f"different study.*{named}"):
            rl.sweep(**SMALL | change, out=tmp_path / "study")
    with pytest.raises(rl.InputError, match="holds other files"):
        study.save(tmp_path)
    assert_same(rl.load(tmp_path / "study"), study)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("data.nc", lambda content: content[:-9], "damaged: data.nc"),
        ("arrays.npz", lambda content: b"", "damaged: arrays.npz"),
        ("study.json", lambda content: content[:50], "damaged: study.json"),
        ("study.json", lambda content: content.replace(b'"total": 200', b'"total": 900'), "has been changed"),
        ("study.json", lambda content: content.replace(b'"format": 2', b'"format": 3'), "format 3.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_folder(name, change, message, tmp_path):
    rl.sweep(**SMALL, out=tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(rl.InputError, match=message):
        rl.load(tmp_path)


@pytest.mark.slow
def test_killed_at_20_random_moments_and_resumed(unbroken, tmp_path):
    # Compiled programs are kept on disk, so that each life is mostly training and saving.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    rng, out, killed = random.Random(0), tmp_path / "study", 0
    for _ in range(20):
        process = launch(out, "import jaxrl.engine.chunks as t; t._SEGMENT_SECONDS = 0.005", **cache)
        wait_for_a_new_checkpoint(out, process)
        time.sleep(rng.uniform(0, 0.04))
        process.kill()
        killed += process.wait() == -signal.SIGKILL
    assert killed == 20
    assert_same(rl.sweep(**LONG, out=out), unbroken)


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_state_with_the_optimiser(agent, tmp_path, monkeypatch):
    study = {"agent": rl.agent(agent, width=8), "env": "cartpole", "seeds": 2, "steps": 5120, "chunk": 2}
    real, writes = os.fsync, iter(range(10**6))

    def fills_up(descriptor):
        if next(writes) > 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(rl.InputError, match="No space left"):
        patch.setattr(os, "fsync", fills_up)
        patch.setattr(pool, "CHECKPOINT_SECONDS", 0)
        patch.setattr(pool, "_CHECKPOINT_SHARE", 1e9)
        rl.sweep(**study, out=tmp_path)
    so_far = rl.load(tmp_path)
    assert 0 < so_far.table().steps[0] < 5120 and not so_far.complete and not list(tmp_path.rglob("*.partial"))
    assert_same(rl.sweep(**study, out=tmp_path), rl.sweep(**study))


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_interrupts")
@pytest.mark.slow
def test_ctrl_c_returns_what_is_done_and_the_same_call_finishes(unbroken, tmp_path, monkeypatch):
    def interrupt_once_a_tile_is_done(self, name, arrays):
        write(self, name, arrays)
        if not sent:
            sent.append(name)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    write, sent = Checkpoints.write, []
    monkeypatch.setattr(Checkpoints, "write", interrupt_once_a_tile_is_done)
    with pytest.warns(UserWarning, match="Interrupted"):
        partial = rl.sweep(**LONG, out=tmp_path)
    done = partial.finals["finished"]
    assert 0 < partial.table().runs.sum() == done.sum() < done.size and not partial.complete
    np.testing.assert_array_equal(partial.finals["return"][done], unbroken.finals["return"][done])
    np.testing.assert_array_equal(rl.load(tmp_path).finals["return"][done], unbroken.finals["return"][done])
    assert_same(rl.sweep(**LONG, out=tmp_path), unbroken)


@pytest.mark.parametrize(
    ("agent", "env"), [("ppo", "cartpole"), ("dqn", "cartpole"), ("active-adp", "4x3"), ("actor-critic", "cartpole")]
)
@pytest.mark.slow
def test_any_chunk_size_gives_the_same_results(agent, env):
    first, *others = (
        rl.sweep(agent, env, seeds=7, steps=2048, chunk=chunk, evaluation_episodes=2) for chunk in (1, 3, 7)
    )
    for other in others:
        assert_same(other, first)


@pytest.mark.slow
def test_four_devices(unbroken, tmp_path):
    assert launch(tmp_path, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu").wait(timeout=120) == 0
    assert json.loads((tmp_path / "study.json").read_text())["devices"] == 4
    assert_same(rl.load(tmp_path), unbroken)


@pytest.mark.parametrize("one_dies", [False, True])
@pytest.mark.slow
def test_two_processes(unbroken, one_dies, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    join = "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r}, shutdown_timeout_seconds=5)"
    first, second = (launch(tmp_path, join.format(address, number), JAX_PLATFORMS="cpu") for number in range(2))
    try:
        if one_dies:
            wait_for_a_new_checkpoint(tmp_path, second)
        else:
            assert [process.wait(timeout=90) for process in (first, second)] == [0, 0]
    finally:
        for process in second, first:
            process.kill()
            process.wait()
    assert rl.load(tmp_path).complete != one_dies
    assert_same(rl.sweep(**LONG, out=tmp_path), unbroken)


@pytest.mark.parametrize("answer", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_second_writer_is_refused_with_or_without_flock(answer, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(answer, os.strerror(answer))

    if answer:
        monkeypatch.setattr("fcntl.flock", unsupported)
    with (
        ThreadPoolExecutor() as threads,
        files.sole_writer(tmp_path),
        pytest.raises(rl.InputError, match="Another process is writing"),
    ):
        threads.submit(rl.sweep, **SMALL, out=tmp_path).result()
    assert rl.sweep(**SMALL, out=tmp_path).complete


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_agent_lowers_for_tpu(name):
    lowered = jax.jit(backends.advancing(xla.repeat)).trace(*batch(name, 2), 1).lower(lowering_platforms=("tpu",))
    assert "stablehlo.while" in lowered.as_text() and "callback" not in lowered.as_text()


@pytest.mark.slow
def test_labels_stay_text(jaxrl, tmp_path):
    labels = ["<script>alert(1)</script>", "=1+1", "$a^$"]
    env = rl.envs.Tabular.from_rows([0, 1, 2], 0, 3, 1, [1, 2, 3], states=[*labels, "end"])
    rl.sweep("td", env, {"start": labels}, seeds=2, steps=10, out=tmp_path)
    assert all(label in jaxrl(f"report {tmp_path}") for label in labels)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "data:image/png" in page
    assert pd.read_csv(tmp_path / "table.csv").start[1] == "'=1+1"
    rl.save_trials(
        rl.env(env, start="=1+1"), rl.rollout(rl.env(env, start="=1+1"), episodes=1), tmp_path / "trials.csv"
    )
    assert ",'=1+1," in (tmp_path / "trials.csv").read_text() and rl.trials(env, tmp_path / "trials.csv").obs[0] == 1


@pytest.mark.parametrize("name", ["study.json", "table.csv", "data.nc", "arrays.npz"])
def test_the_same_call_makes_a_lost_file_again(name, tmp_path):
    study = rl.sweep(**SMALL, out=tmp_path)
    table = (tmp_path / "table.csv").read_text()
    for again in lambda: rl.sweep(**SMALL, out=tmp_path), lambda: study.save(tmp_path):
        (tmp_path / name).unlink()
        again()
        assert (tmp_path / name).exists() and (tmp_path / "table.csv").read_text() == table
        assert_same(rl.load(tmp_path), study)


def test_what_the_user_put_in_the_folder_stays(tmp_path):
    rl.sweep(**SMALL, out=tmp_path)
    (tmp_path / "unfinished").mkdir()
    mine = [tmp_path / "table.csv", tmp_path / "unfinished" / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    (tmp_path / "data.nc").unlink()
    rl.sweep(**SMALL, out=tmp_path)
    mine.append(tmp_path / "data.nc")
    mine[-1].write_text("mine")
    (tmp_path / "arrays.npz").unlink()
    with pytest.raises(rl.InputError, match=r"data\.nc is not as this study wrote it"):
        rl.sweep(**SMALL, out=tmp_path)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_report_replaces_only_its_own_page(jaxrl, tmp_path):
    for name, seeds in ("first", 1), ("second", 2):
        rl.sweep(**SMALL | {"seeds": seeds, "axes": None}, out=tmp_path / name)
    (tmp_path / "notes.html").write_text("<html>mine</html>")
    for _ in range(2):
        jaxrl(f"report {tmp_path}/first --page {tmp_path}/page.html")
    for page in "page.html", "notes.html", "second/table.csv":
        before = (tmp_path / page).read_bytes()
        assert "left as it is" in jaxrl(f"report {tmp_path}/second --page {tmp_path}/{page}", status=2)
        assert (tmp_path / page).read_bytes() == before


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


@rl.struct
class Unusual(rl.Agent):
    """Its names and its types are none that NetCDF 3 or NumPy's files have."""

    λ: float = 1.0
    side: Side = rl.static(Side.LEFT)
    scale: object = None
    measure: str = rl.static("loss/δ")
    tags: frozenset = rl.static(frozenset("ab"))

    def init(self, key, env):
        return {"half": self.scale * self.λ, "key": key}

    def act(self, key, state, obs):
        return self.side.value

    def update(self, key, state, step):
        return rl.Update(state, {self.measure: state["half"].sum().astype(jnp.uint32)})

    def policy(self, state, obs):
        return self.side.value

    @property
    def metrics(self):
        return (rl.Metric(self.measure),)


@pytest.mark.slow
def test_unusual_names_and_types_are_saved(tmp_path):
    agent = Unusual(side=Side.RIGHT, scale=jnp.ones(2, jnp.bfloat16))
    rl.sweep(agent, Bandit(), {"λ": [1.0, 2.0]}, seeds=1, steps=20, out=tmp_path)
    study = rl.load(tmp_path)
    run = study.run(λ=2.0)
    assert study.data["loss/δ"].isel(seed=0, step=0).values.tolist() == [2, 4] and run.policy(0) == 1
    assert run.state["half"].tolist() == [2, 2] and jax.random.uniform(run.state["key"]) < 1
    for name, axes in ("return", None), ("λ", {"λ": [1.0]}):
        with pytest.raises(rl.InputError, match="the name of a"):
            rl.sweep(rl.agent(agent, measure=name), Bandit(), axes, seeds=1, steps=20)


def test_curves_too_large_for_netcdf_3_go_in_netcdf_4(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MAX_IN_NETCDF_3", 100)
    study = rl.sweep(**SMALL | {"agent": ["q-learning", "sarsa"]}, watch=["(1,1)"], out=tmp_path)
    assert (tmp_path / "data.nc").read_bytes().startswith(b"\x89HDF")
    assert_same(rl.load(tmp_path), study)
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "data.nc").online_return, study.curves["online_return"])
