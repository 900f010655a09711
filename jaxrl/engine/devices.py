"""How much work each device takes, and on how many threads."""

import math
from typing import Any

import jax

from jaxrl.core.resources import usable_cores

# On a CPU, a chunk's working set should stay in the cache.
_CPU_RUNS = 2048
# With many reports, what each costs in Python matters more than the cache, and a wider chunk shares that cost.
_MANY_REPORTS = 100
_CPU_RUNS_WITH_MANY_REPORTS = 8192
_CPU_BYTES = 16 * 2**20
_MOST_CPU_BYTES = 256 * 2**20
# A multiple of the runs that a CPU advances side by side, and the threads of a warp.
_LANES = 32
_ACCELERATOR_RUNS = 2**18
# A chunk's state is held several times over while it is laid out and scored, so it gets this fraction of the memory.
_ACCELERATOR_SHARE = 16
_USUAL_MEMORY = 16 * 2**30


def workers() -> list[Any]:
    """The device of each worker thread. An accelerator gets two, to keep it busy while one compiles or reports."""
    return _processors() * (1 if jax.default_backend() == "cpu" else 2)


def _processors() -> list[Any]:
    """The device of each chunk that can advance at once. XLA runs one of these loops on one core of a CPU."""
    devices = jax.local_devices()
    if jax.default_backend() != "cpu":
        return devices
    return [devices[worker % len(devices)] for worker in range(max(usable_cores(), len(devices)))]


def chunk_width(runs: int, run_bytes: int, has_network: bool, reports: int, processors: int | None = None) -> int:
    """The widest chunk that fits, narrowed so that every processor gets as many. By default they are JAX's."""
    if jax.default_backend() == "cpu":
        widest = min(_CPU_RUNS if reports < _MANY_REPORTS else _CPU_RUNS_WITH_MANY_REPORTS, _CPU_BYTES // run_bytes)
        if not has_network:
            # A fused loop works on a few runs at a time, and a narrower chunk would be mostly the cost of its reports.
            widest = max(widest, min(_LANES, _MOST_CPU_BYTES // run_bytes))
    else:
        widest = min(_ACCELERATOR_RUNS, device_memory() // _ACCELERATOR_SHARE // run_bytes)
    processors = processors or len(_processors()) * jax.process_count()
    chunks_each = math.ceil(runs / max(1, widest) / processors)
    width = math.ceil(runs / (processors * chunks_each))
    # A large chunk is rounded up to whole vectors of lanes.
    return _LANES * math.ceil(width / _LANES) if width > 4 * _LANES else width


def device_memory() -> int:
    """Of one accelerator, in bytes."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)
