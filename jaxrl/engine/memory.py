"""Keeping a study within memory: what cannot fit is refused before its first step, and large chunks take turns."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxrl.core.errors import InputError
from jaxrl.core.resources import memory_limit
from jaxrl.engine import devices
from jaxrl.engine.job import Job
from jaxrl.interface.collection import SingleSteps

# Results are held about this many times over while they are gathered and saved.
_COPIES = 3
# Whatever takes under this fraction of the memory needs no closer look.
_SMALL_FRACTION = 8


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def check_results_fit(runs: int, size: int) -> None:
    if _COPIES * size > (limit := memory_limit()):
        raise InputError(
            f"The results of these {runs:,} runs would take {_gigabytes(size)}, and {_COPIES} times that while they "
            f"are gathered, but this process may use {_gigabytes(limit)}. Use fewer seeds, configurations or reports."
        )


class Memory:
    """What the chunks in training may take: on a CPU all together, and otherwise on each device."""

    def __init__(self, jobs: Sequence[Job], with_checkpoints: bool) -> None:
        results = sum(job.result_bytes for job in jobs)
        check_results_fit(sum(job.runs for job in jobs), results)
        self._on_cpu = jax.default_backend() == "cpu"
        self._limit = memory_limit() - results if self._on_cpu else devices.device_memory()
        # A checkpoint is a copy on the host.
        self._state_copies = int(with_checkpoints and self._on_cpu)
        self._taken: collections.Counter[Any] = collections.Counter()
        self._changed = threading.Condition()
        for job in jobs:
            self._size_that_fits(job, job.width * job.run_bytes)
        # The first group's program shows its needs before any step is taken. A later group's would be too late.
        for job in jobs[1:]:
            learns_in_batches = not isinstance(job.agent.collection, SingleSteps)
            if learns_in_batches and _SMALL_FRACTION * job.largest_array() > self._limit:
                self._size_that_fits(job, job.chunk_bytes(jax.local_devices()[0]))

    def _size_that_fits(self, job: Job, working: int) -> int:
        """The bytes that a chunk takes, given its `working` bytes. Raises `InputError` if they do not fit."""
        size = working + self._state_copies * job.width * job.run_bytes
        if size > self._limit:
            runs = "One run" if job.width == 1 else f"A chunk of {job.width:,} runs"
            raise InputError(
                f"{runs} of {job.agent.class_name} would take {_gigabytes(size)} while it trains, but "
                f"{_gigabytes(self._limit)} may be used here. Make its buffer, batches, network or chunk smaller."
            )
        return size

    def has_room_to_spare(self, job: Job) -> bool:
        return _SMALL_FRACTION * job.width * job.run_bytes < self._limit

    @contextlib.contextmanager
    def reserve(self, job: Job, device: Any) -> Iterator[None]:
        """Compile the job's loop, and wait until there is room for one of its chunks."""
        size = self._size_that_fits(job, job.chunk_bytes(device))
        place = None if self._on_cpu else device
        with self._changed:
            self._changed.wait_for(lambda: self._taken[place] + size <= self._limit)
            self._taken[place] += size
        try:
            yield
        finally:
            with self._changed:
                self._taken[place] -= size
                self._changed.notify_all()
