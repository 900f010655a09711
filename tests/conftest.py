import functools
import gc
import os

import jax
import matplotlib
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.cli.app import main
from jaxrl.engine import backends
from jaxrl.kernels import cpu
from jaxrl.kernels.cards import Card

# The workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
matplotlib.use("Agg")
# JAX's caches hold millions of objects, which the collector would otherwise search again and again.
gc.set_threshold(100_000, 20, 100)
jax.config.update("jax_numpy_rank_promotion", "raise")

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
HAS_GPU = HAS_KERNELS and jax.default_backend() == "gpu"
HOPPER = Card(9.0, 227 * 1024)
CARD = Card.of(jax.devices()[0]) if HAS_GPU else HOPPER
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="Mosaic needs jax 0.11.2")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an Ampere or newer GPU")
needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU to be JAX's device")


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Most of the tests' time is compilation, so the workers and their subprocesses share what one run compiles."""
    run = tmp_path_factory.getbasetemp()
    folder = str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "compiled")
    for name, value in ("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    compilation_cache.reset_cache()


def on_cpu(repetition, lanes=16):
    """Runs side by side, after checking that they give exactly what they give one at a time."""
    side_by_side = cpu.repeat(repetition, lanes)
    alone = cpu.repeat(repetition, lanes=1)
    jax.debug.callback(functools.partial(jax.tree.map, np.testing.assert_array_equal), side_by_side, alone)
    return side_by_side


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=needs_cpu),
        pytest.param("emulated", marks=[needs_kernels, pytest.mark.slow]),
        pytest.param("gpu", marks=needs_gpu),
    ]
)
def repeat(request, monkeypatch):
    """Each way of running the lane program."""
    if request.param == "cpu":
        return on_cpu
    import emulator

    from jaxrl.kernels import gpu

    if request.param == "emulated":
        emulator.install(monkeypatch)
    return functools.partial(gpu.repeat_whole, CARD)


@pytest.fixture
def gpu_in_use(monkeypatch):
    """The engine takes a GPU's kernels, which are emulated if there is none."""
    if not HAS_GPU:
        import emulator

        emulator.install(monkeypatch)
        ways = backends.gpu_ways(CARD)
        monkeypatch.setattr(backends, "fused_ways", lambda device: ways)
        monkeypatch.setattr(backends, "is_checked", lambda device: True)
        # The emulator takes milliseconds over a step.
        monkeypatch.setattr("jaxrl.engine.self_check._STEPS_BETWEEN", 16)


@pytest.fixture
def compilations():
    """A list that gains an entry for each XLA compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def jaxrl(monkeypatch, capsys):
    """Runs a command line, and gives its output, or its one message if it fails."""

    def run(command, status=0):
        monkeypatch.setattr("sys.argv", ["jaxrl", *command.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        assert not (out if status else err)
        return err if status else out

    return run
