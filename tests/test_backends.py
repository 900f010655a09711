"""Which back end runs, and the check that a GPU's kernel must pass first."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import needs_cpu, needs_kernels
from jax import lax
from toys import Bandit, UpperConfidence

import jaxrl as rl
from jaxrl.checker import doctor
from jaxrl.core.resources import clear_programs
from jaxrl.engine import backends, self_check
from jaxrl.kernels import cpu, xla
from jaxrl.kernels.cards import Card
from jaxrl.kernels.graph import Unsupported

PLAIN = jax.jit(backends.advancing(xla.repeat))
sweep = functools.partial(rl.sweep, seeds=5, steps=40, reports=2, evaluation_episodes=2)


@rl.struct
class Sorting(UpperConfidence):
    def act(self, key, state, obs):
        return jnp.argsort(state[0])[-1]


@rl.struct
class Backtracking(rl.Agent):
    """Backs a change up along the states' last predecessors, for as long as it is large."""

    threshold: float = 0.002

    def init(self, key, env):
        states = env.observation_space.size
        return jnp.zeros((states, env.action_space.size)), jnp.zeros((states, 2), jnp.int32)

    def act(self, key, state, obs):
        return jax.random.randint(key, (), 0, 4)

    def policy(self, state, obs):
        return jnp.argmax(state[0][obs.value])

    def update(self, key, state, step):
        q, predecessors = state
        predecessors = predecessors.at[step.next_obs.value].set(jnp.stack([step.obs.value, step.action]))

        def back_up(pending):
            q, successor, change = pending
            before, action = predecessors[successor]
            return q.at[before, action].add(change), before, change / 2

        error = step.reward + step.discount * q[step.next_obs.value].max() - q[step.obs.value, step.action]
        first = q, step.next_obs.value, error / 4
        q, _, _ = lax.while_loop(lambda pending: jnp.abs(pending[2]) > self.threshold, back_up, first)
        return q, predecessors


@pytest.fixture(params=[pytest.param("cpu", marks=needs_cpu), pytest.param("emulated or gpu", marks=needs_kernels)])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("gpu_in_use")


@pytest.mark.slow
def test_a_users_loop_over_its_own_table_fuses(device):
    fused, plain = (sweep(Backtracking(), "4x3", backend=name) for name in ("auto", "xla"))
    assert (fused.table().backend[0], plain.table().backend[0]) == ("fused", "xla")
    for seed in range(5):
        (actual, _), (expected, _) = (study.run_at(0, seed).state for study in (fused, plain))
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_auto_says_why_it_cannot_fuse(device):
    data = sweep(Sorting(), Bandit()).data
    assert data.backend == "xla" and "'sort'" in data.backend_reason.item()
    with pytest.raises(rl.InputError, match="'sort'"):
        sweep(Sorting(), Bandit(), backend="fused")


@pytest.mark.slow
def test_a_count_of_iterations_sweeps_with_no_new_compilation(compilations):
    for counts in [1, 2], [3, 50]:
        compilations.clear()
        assert set(sweep("active-adp", "4x3", {"sweeps": counts}).table().backend) == {"fused"}
    assert not compilations


def fake_device(kind, platform_version="CUDA 13", capability="8.6"):
    client = types.SimpleNamespace(platform_version=platform_version)
    return types.SimpleNamespace(
        client=client, device_kind=kind, compute_capability=capability, shared_memory_per_block_optin=99 * 1024
    )


@pytest.mark.parametrize("device", [fake_device("Tesla T4", capability="7.5"), fake_device("TPU v5", "libtpu")])
def test_a_device_with_no_kernels_is_named(device):
    with pytest.raises(Unsupported, match=f"the device is {device.device_kind}"):
        Card.of(device)


@needs_kernels
def test_two_blocks_fit_a_multiprocessor():
    assert 2 * (Card.of(fake_device("RTX 3090")).shared_bytes + 1024) < 100 * 1024


@pytest.mark.parametrize("width", [3, 20, 70])
@pytest.mark.slow
def test_the_check_compares_each_run_with_itself_in_a_chunk_of_any_width(width, monkeypatch):
    monkeypatch.setattr(self_check, "_MAX_ASTRAY", 0)
    assert self_check.disagreement(PLAIN, PLAIN, doctor.CASES[0].setups, width, self_check.EXACT) is None


def raising(repetition):
    def fail(leaf):
        raise RuntimeError("out of resources")

    return jax.tree.map(lambda leaf: jax.pure_callback(fail, leaf, leaf), repetition.carry)


def dropping_late_writes(repetition):
    """Right until a table has an entry above 0.5, as none has in the first steps."""
    last = cpu.repeat(repetition)
    learned = jax.tree.map(lambda new, old: jnp.where(old > 0.5, old, new), last.learned, repetition.carry.learned)
    return last._replace(learned=learned)


def not_compiling(repetition):
    raise ValueError("no such instruction")


@needs_cpu
@pytest.mark.parametrize(
    ("wrong", "named"),
    [(raising, "failed to run"), (dropping_late_writes, "disagreed .* learned"), (not_compiling, "did not compile")],
)
@pytest.mark.slow
def test_a_kernel_that_fails_its_check_is_not_used(wrong, named, monkeypatch):
    ways = [backends.Way("wrong", wrong)]
    monkeypatch.setattr(backends, "fused_ways", lambda device: ways)
    monkeypatch.setattr(backends, "is_checked", lambda device: True)
    agent = rl.agent("q-learning", learning_rate=0.1)
    with pytest.warns(UserWarning, match=named):
        study = sweep(agent, "4x3")
    assert study.data.backend == "xla"
    assert study.data.online_return.equals(sweep(agent, "4x3", backend="xla").data.online_return)
    with pytest.raises(rl.InputError, match=named):
        sweep(agent, "4x3", backend="fused")


@needs_kernels
def test_an_emulated_or_gpu_kernel_that_drops_its_stores_in_shared_memory_is_caught(gpu_in_use, monkeypatch):
    from jaxrl.kernels.mlir_program import Writer

    store = Writer._store

    def dropping(writer, table, flat_index, entry):
        if not (table.is_scratch and entry.op == "add"):
            store(writer, table, flat_index, entry)

    monkeypatch.setattr(Writer, "_store", dropping)
    clear_programs()
    with pytest.warns(UserWarning, match="disagreed with plain XLA"):
        assert sweep("q-learning", "4x3").data.backend == "xla"
    clear_programs()
