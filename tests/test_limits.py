"""What cannot fit is refused before the first step."""

import resource
import threading

import pytest

import jaxrl as rl
from jaxrl.core import resources
from jaxrl.engine import memory, training

GB = 2**30


def test_results_that_cannot_fit_are_refused_with_their_size(compilations):
    with pytest.raises(rl.InputError, match=r"4,000,000,000 runs would take [\d,.]+ GB"):
        rl.sweep("q-learning", "4x3", seeds=4e9, steps=1e6)
    with pytest.raises(rl.InputError, match="would take"):
        rl.sweep(rl.agent("ppo", width=2048), "cartpole", seeds=10**6, steps=512)
    assert not compilations


@pytest.mark.parametrize(
    ("agent", "axes"),
    [
        ("dqn", {"capacity": [100, 10**9]}),
        ("dqn", {"batch_size": 10**8}),
        ("dqn", {"batch_size": [8, 10**8]}),
        ("dqn", {"width": 8192, "depth": 4}),
        ("ppo", {"environments": 10**6}),
    ],
)
@pytest.mark.slow
def test_working_memory_is_checked_before_any_step(agent, axes, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 3 * GB)
    monkeypatch.setattr(training.Training, "finish", lambda *_: pytest.fail("a step was taken"))
    with pytest.raises(rl.InputError, match=r"would take [\d,.]+ GB while it trains"):
        rl.sweep(agent, "cartpole", axes, seeds=1, steps=10**9)


@pytest.mark.slow
def test_chunks_that_fit_only_one_at_a_time_take_turns(monkeypatch):
    finish, only_one = training.Training.finish, threading.Lock()

    def alone(*arguments):
        assert only_one.acquire(blocking=False)
        finish(*arguments)
        only_one.release()

    monkeypatch.setattr(training.Training, "finish", alone)
    monkeypatch.setattr(memory, "memory_limit", lambda: 160e6)
    assert rl.sweep(rl.agent("dqn", capacity=10**6, width=8), "cartpole", seeds=4, steps=2000, chunk=2).complete


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"self/cgroup": "0::/job/step", "job/memory.max": GB, "job/step/memory.max": "max"}, {}),
        ({"self/cgroup": "0::/seen/only/by/the/host", "memory.max": GB}, {}),
        ({"self/cgroup": "5:cpu:/\n4:memory:/job", "memory/job/memory.limit_in_bytes": GB}, {}),
        ({}, {"SLURM_MEM_PER_NODE": "1024"}),
        ({}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}),
    ],
)
def test_a_containers_or_a_jobs_limit_is_found(files, variables, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    assert resources.memory_limit() > GB
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resources.memory_limit() == GB


def test_ulimit_counts(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (GB, GB))
    assert resources.memory_limit() < GB


@pytest.mark.slow
def test_compiled_programs_are_dropped_before_the_mappings_run_out(monkeypatch):
    def mappings():
        return resources._read(resources._PROC / "self/maps").count("\n")

    def sweep(ages):
        rl.sweep("q-learning", "forest", {"ages": ages}, seeds=1, steps=2)
        return mappings()

    resources.clear_programs()
    one = sweep([4])
    each = sweep([5]) - one
    if not each:
        pytest.skip("this system does not list its mappings")
    read = resources._read
    monkeypatch.setattr(resources, "_read", lambda path: str(2 * one) if path.name == "max_map_count" else read(path))
    monkeypatch.setattr(resources, "_SECONDS_BETWEEN_COUNTS", 0)
    assert sweep(range(6, 12)) < one + 3 * each
