"""Chunks as tasks on a Dask cluster of three worker processes."""

import os
import subprocess
import sys

import pytest

import jaxrl as rl

distributed = pytest.importorskip("distributed")

# The workers can import neither the script nor its neighbour.
SCRIPT = """
import sys
import jax, jax.numpy as jnp, jaxrl as rl, xarray as xr
from neighbour import Position

@rl.struct
class Walk:
    pay: float = 1.0
    discount: float = 0.9
    time_limit: int = 20
    observation_space = rl.Discrete(4)
    action_space = rl.Discrete(2)

    def reset(self, key): return Position(jnp.int32(0))
    def observe(self, state): return state.cell
    def step(self, key, state, action):
        cell = jnp.clip(state.cell + 2 * action - 1, 0, 3)
        return Position(cell), self.pay * jax.random.uniform(key) * cell, cell == 3

call = dict(agent="q-learning", env=Walk(), axes={"pay": [1.0, 2.0]}, seeds=1, steps=300, chunk=2)
xr.testing.assert_identical(rl.sweep(**call, cluster=sys.argv[1]).data, rl.sweep(**call).data)
"""
NEIGHBOUR = """
import dataclasses, jax

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Position:
    cell: jax.Array
    name: str = dataclasses.field(default="here", metadata={"static": True})
"""


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def tasks_done(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


@pytest.mark.slow
def test_workers_share_a_study_and_finish_the_chunks_of_one_that_is_killed(client, tmp_path, monkeypatch):
    from test_storage import SMALL, assert_same
    from test_watching import assert_reports_are_of, assert_shows

    from jaxrl.engine import pool
    from jaxrl.study.checkpoints import Checkpoints

    rl.sweep(**SMALL, reports=2, cluster=client, out=tmp_path)
    assert list(tasks_done(client).values()) == [1, 1, 1]

    pids, write, killed = client.run(os.getpid), Checkpoints.write, []

    def kill_a_busy_worker(self, *arguments):
        write(self, *arguments)
        busy = [address for address, tasks in client.processing().items() if tasks]
        if busy and not killed:
            killed.append(busy[0])
            os.kill(pids[busy[0]], 9)

    # Each task is then one segment, so every chunk travels as a checkpoint several times.
    monkeypatch.setattr(pool, "checkpoint_interval", lambda cost: 0)
    monkeypatch.setattr(Checkpoints, "write", kill_a_busy_worker)
    reports, events = [], tmp_path / "events"
    grown = rl.sweep(
        **SMALL | {"steps": 500}, cluster=client, out=tmp_path, callback=reports.append, tensorboard=events
    )
    assert_reports_are_of(reports, grown, [300, 400, 500])
    assert_shows(events, grown)
    assert killed and killed[0] not in client.nthreads()
    assert_same(grown, rl.sweep(**SMALL | {"steps": 500, "reports": 5, "chunk": 2}))


@pytest.mark.slow
def test_an_environment_from_a_script_runs(client, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    subprocess.run([sys.executable, tmp_path / "script.py", client.scheduler.address], check=True, timeout=120)


def test_what_is_no_cluster_is_refused():
    with pytest.raises(rl.InputError, match="scheduler's address"):
        rl.sweep("q-learning", "4x3", seeds=1, steps=9, cluster=3)
