"""What this process may use of its machine: memory, and the memory mappings that compiled programs hold."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax

Cached = TypeVar("Cached", bound=Callable[..., Any])

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
# In bytes, for a system that does not say how much it has.
_ASSUMED_MEMORY = 16 * 2**30
# Counting the process's memory mappings is slow, so it is not done more often than this.
_SECONDS_BETWEEN_COUNTS = 1.0
_tracing_caches: list[Any] = []
_count_lock = threading.Lock()
_next_count_time = 0.0
# Held for an import from SciPy off the main thread. Its packages import each other, so two at once could deadlock.
scipy_import_lock = threading.Lock()


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, a container's or a Slurm job's share, and what ulimit leaves."""
    if not hasattr(os, "sysconf"):
        return _ASSUMED_MEMORY
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine, *_cgroup_limits(), *_job_limits(), *_address_space_left()])


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of each group above it, in version 1 or 2."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Only version 1 names its controllers.
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in group, *group.parents:
            limit = _read(_CGROUPS / controllers / folder / limit_file)
            if limit.isdigit():
                yield int(limit)


def _job_limits() -> Iterator[int]:
    """Slurm may enforce its limit by watching the job, with no control group. It gives megabytes, and 0 for all."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    for_all_cores = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if megabytes := per_node or for_all_cores:
        yield megabytes * 2**20


def _address_space_left() -> Iterator[int]:
    """In bytes, what remains under each of `ulimit -v` and `ulimit -d` that is set."""
    import resource

    statm = _read(_PROC / "self/statm").split() or ["0"] * 6
    total_pages, _resident, _shared, _text, _library, data_pages, *_ = map(int, statm)
    for rlimit, used_pages in (resource.RLIMIT_AS, total_pages), (resource.RLIMIT_DATA, data_pages):
        soft_limit, _hard_limit = resource.getrlimit(rlimit)
        if soft_limit != resource.RLIM_INFINITY:
            yield max(soft_limit - used_pages * resource.getpagesize(), 0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cleared_with_programs(cached: Cached) -> Cached:
    """Marks a `functools` cache whose entries come from tracing, so that `clear_programs` empties it too."""
    _tracing_caches.append(cached)
    return cached


def clear_programs() -> None:
    """Forget all that was traced or compiled. It is made again when it is next needed."""
    jax.clear_caches()
    for cached in _tracing_caches:
        cached.cache_clear()


def make_room_for_programs() -> None:
    """Call before compiling. Each program holds hundreds of mappings, and Linux ends a process that has too many."""
    global _next_count_time
    with _count_lock:
        if time.monotonic() < _next_count_time:
            return
        most_mappings = float(_read(_PROC / "sys/vm/max_map_count") or math.inf)
        mappings = _read(_PROC / "self/maps").count("\n")
        if mappings > most_mappings / 2:
            clear_programs()
        _next_count_time = time.monotonic() + _SECONDS_BETWEEN_COUNTS
