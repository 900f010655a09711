import os

import jax
import matplotlib
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.cli.app import main
from jaxrl.engine import backends
from jaxrl.kernels import xla
from jaxrl.kernels.graph import Unsupported

# The workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
HAS_GPU = backends._device_obstacle() is None


# Under XLA these run as written, since they change every entry of a table at each step.
REWRITE_TABLES = {
    "actor-critic", "reinforce table", "td traces", "direct", "all entries 4", "all entries 40", "all entries 100",
    "all or none 40", "all or none 100",
}  # fmt: skip


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Most of the tests' time is compilation, so the workers and their subprocesses share what one run compiles."""
    run = tmp_path_factory.getbasetemp()
    folder = str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "compiled")
    for name, value in ("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    compilation_cache.reset_cache()


def lanes_of_any_size(*arguments):
    return xla.repeat_lanes(*arguments, only_if_faster=False)


def refused_as_lanes(*arguments):
    with pytest.raises(Unsupported, match="whole tables"):
        lanes_of_any_size(*arguments)
    pytest.skip("under XLA, a step that rewrites whole tables runs as written")


@pytest.fixture(
    params=[
        "lanes",
        pytest.param("emulated", marks=pytest.mark.skipif(not HAS_KERNELS, reason="Mosaic needs jax 0.11.2")),
        pytest.param("gpu", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper or newer GPU")),
    ]
)
def repeat(request, monkeypatch):
    """Each way of running the lane program."""
    if request.param == "lanes":
        case = [str(value) for name, value in sorted(request.node.callspec.params.items()) if name != "repeat"]
        return refused_as_lanes if " ".join(case) in REWRITE_TABLES else lanes_of_any_size
    import emulator

    from jaxrl.kernels.fused import repeat_whole

    if request.param == "emulated":
        emulator.install(monkeypatch)
    return repeat_whole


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
