"""Running jobs' tiles on worker threads, so that the caller's thread stays free for Ctrl-C."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl.engine.job import Job, Results, worker_count


class _Stopped(Exception):
    pass


def run_all(jobs: Sequence[Job], progress: Callable[[float], None]) -> list[Results]:
    """Each job's results. `progress` is told the work done, in whole runs."""
    stop, x64 = threading.Event(), jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def checked_progress(runs: float) -> None:
        if stop.is_set():
            raise _Stopped
        progress(runs)

    def in_worker(function: Callable[..., Any], *args: Any) -> Any:
        # The caller's precision is a setting of its own thread.
        with jax.enable_x64(x64):
            return function(*args)

    pool = ThreadPoolExecutor(worker_count())
    try:
        # The loop compiles on one core while the planner or the evaluator compiles on another.
        pool.submit(in_worker, lambda: jobs[0].trainer)
        pool.submit(in_worker, lambda: (jobs[0].reference, jobs[0].scores_exactly or jobs[0].evaluator))
        futures = [[pool.submit(in_worker, job.run, tile, checked_progress) for tile in job.tiles] for job in jobs]
        return [_joined([future.result() for future in of_job]) for of_job in futures]
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _joined(parts: list[Results]) -> Results:
    trees = [(part.curves, part.finals, part.learned) for part in parts]
    return Results(*jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees))
