"""The kernels, through the GPU's real compiler. Nothing is run."""

import functools

import offline
import pytest
from conftest import needs_kernels
from test_backends import Backtracking
from test_conformance import batch_of

import jaxrl as rl
from jaxrl.engine import backends
from jaxrl.kernels.cards import Card

pytestmark = [
    needs_kernels,
    pytest.mark.slow,
    pytest.mark.skipif(not offline.AVAILABLE, reason="needs the CUDA compiler's wheels: see tests/offline.py"),
]


def compiled(architecture, repeat_name, agent, env):
    from jaxrl.kernels import gpu

    limits = offline.ARCHITECTURES[architecture]
    card = Card(limits.major + limits.minor / 10, limits.shared_bytes_per_block)
    advance = backends.advancing(functools.partial(getattr(gpu, repeat_name), card))
    (kernel,) = offline.compile_for(architecture, advance, *batch_of(agent, env, 3), 1, compiler_options=gpu.OPTIONS)
    assert f".target {architecture}" in kernel.ptx
    assert 2 * (kernel.shared_bytes + 1024) < limits.shared_bytes_per_multiprocessor
    return kernel


@pytest.mark.parametrize("architecture", offline.ARCHITECTURES)
def test_the_loop_kernel_compiles_with_its_tables_on_chip_if_they_fit(architecture):
    kernel = compiled(architecture, "repeat_whole", Backtracking(), rl.envs.GridWorld(6, 6, exits={(6, 6): 1.0}))
    # Q has 144 entries, and the predecessors 72.
    entries = 216 if architecture in ("sm_90", "sm_100") else 72
    assert kernel.shared_bytes // 512 == entries
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize("architecture", offline.ARCHITECTURES)
def test_the_rollout_kernel_compiles(architecture):
    agent = rl.agent("ppo", width=32, rollout=16, epochs=1, minibatches=1)
    assert "shfl.sync" in compiled(architecture, "repeat_with_rollouts", agent, rl.env("cartpole")).ptx


def test_the_descent_kernel_compiles_with_room_for_two_runs_on_a_multiprocessor():
    agent = rl.agent("dqn", batch_size=32, capacity=100)
    assert "wgmma" in compiled("sm_90", "repeat_in_parts", agent, rl.env("cartpole")).ptx
