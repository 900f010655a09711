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

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_USUAL_MEMORY = 16 * 2**30
_SECONDS_BETWEEN_COUNTS = 1.0
_caches: list[Any] = []
_counting = threading.Lock()
_next_count = 0.0


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, a container's or a Slurm job's share, and what ulimit leaves."""
    if not hasattr(os, "sysconf"):
        return _USUAL_MEMORY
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
        group = Path(name.lstrip("/"))
        for folder in group, *group.parents:
            limit = _read(_CGROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max"))
            if limit.isdigit():
                yield int(limit)


def _job_limits() -> Iterator[int]:
    """Slurm may enforce its limit by watching the job, with no control group. It gives megabytes, and 0 for all."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    by_cores = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if megabytes := per_node or by_cores:
        yield megabytes * 2**20


def _address_space_left() -> Iterator[int]:
    import resource

    # In pages: the whole address space comes first, and the data sixth.
    used = [int(pages) * resource.getpagesize() for pages in _read(_PROC / "self/statm").split()] or [0] * 6
    for kind, taken in (resource.RLIMIT_AS, used[0]), (resource.RLIMIT_DATA, used[5]):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield max(limit - taken, 0)


def cleared_with_programs(cached: Cached) -> Cached:
    """Marks a `functools` cache whose entries come from tracing."""
    _caches.append(cached)
    return cached


def clear_programs() -> None:
    """Forget all that was traced or compiled. It is made again when it is next needed."""
    jax.clear_caches()
    for cached in _caches:
        cached.cache_clear()


def make_room_for_programs() -> None:
    """Call before compiling. Each program holds hundreds of mappings, and Linux ends a process that has too many."""
    global _next_count
    with _counting:
        if time.monotonic() < _next_count:
            return
        most = float(_read(_PROC / "sys/vm/max_map_count") or math.inf)
        if _read(_PROC / "self/maps").count("\n") > most / 2:
            clear_programs()
        _next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
