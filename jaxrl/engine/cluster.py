"""Training chunks as tasks on a Dask cluster.

A task takes a chunk's checkpoint, trains for a while, and gives back the next. So workers keep nothing that matters
and touch no file, and Dask gives the task of one that dies to another.
"""

import collections
import contextlib
import dataclasses
import functools
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.engine import checkpoint, identity, pickling, pool
from jaxrl.engine.job import Job
from jaxrl.engine.listeners import NOBODY, Listeners
from jaxrl.engine.memory import Memory
from jaxrl.engine.results import Arrays
from jaxrl.engine.store import Chunk, Store
from jaxrl.engine.training import Training

if TYPE_CHECKING:
    from distributed import Client, Future

_CONNECTING_SECONDS = 10
_POLL_SECONDS = 1
# A cluster may get its workers only once it has tasks. Until then it is taken to have this many threads.
_ASSUMED_THREADS = 16
# Tasks are handed out this many to a thread, since the scheduler holds each one's checkpoint.
_TASKS_FOR_A_THREAD = 2
# A checkpoint is sent twice and written once, at about this rate in all.
_BYTES_PER_SECOND = 50e6
_building_a_job = threading.Lock()


@contextlib.contextmanager
def connected(cluster: "str | Client") -> Iterator["Client"]:
    """A client that the caller gave stays open."""
    with missing_extra("dask"):
        from distributed import Client

    if isinstance(cluster, Client):
        if cluster.status == "closed":
            raise InputError("The Dask client that was given as cluster is closed.")
        yield cluster
        return
    if not isinstance(cluster, str) or not cluster:
        raise InputError(f"cluster must be a Dask scheduler's address or a dask.distributed.Client, not {cluster!r}.")
    try:
        client = Client(cluster, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {cluster}: {error}") from None
    with client:
        yield client


def threads(client: "Client") -> int:
    """How many chunks the cluster can advance at once."""
    return sum(client.nthreads().values()) or _ASSUMED_THREADS


@dataclasses.dataclass(frozen=True)
class _Order:
    """What a worker needs to make a job its own. `pickled` has its experiments, options and initial states."""

    pickled: bytes
    width: int
    float64: bool
    release: str
    # Each sweep makes its jobs afresh, since the user's code may read a file that has changed.
    name: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    @classmethod
    def of(cls, job: Job) -> "_Order":
        pickled = pickling.dumps((job.experiments, job.run_options, job.initial_states))
        return cls(pickled, job.width, jax.config.read("jax_enable_x64"), identity.of_release())


class _Progress(NamedTuple):
    checkpoint: Arrays
    share_done: float


class _TimeIsUp(Exception):
    pass


@functools.lru_cache(maxsize=2)
def _job_of(order: _Order) -> tuple[Job, Memory]:
    if order.release != identity.of_release():
        raise InputError("A worker of the cluster has another release of jaxrl. Install the same one everywhere.")
    job = Job(*pickling.loads(order.pickled))
    job.width = order.width
    return job, Memory([job], with_checkpoints=True)


def _train_chunk(order: _Order, runs: np.ndarray, saved: Arrays | None, seconds: float, keep_carry: bool) -> _Progress:
    """On a worker: train for about so many seconds, or to the end. `keep_carry` is for a chunk that ends."""
    device = jax.local_devices()[0]
    with jax.enable_x64(order.float64), jax.default_device(device):
        with _building_a_job:
            job, memory = _job_of(order)
        with memory.reserve(job, device):
            job.compile_returns(device)
            training = Training(job, runs, device, saved)
            deadline = time.monotonic() + seconds

            def between_segments() -> None:
                if time.monotonic() >= deadline and not training.is_evaluating:
                    raise _TimeIsUp

            with contextlib.suppress(_TimeIsUp):
                training.finish(between_segments)
            return _Progress(training.checkpoint(with_carry=keep_carry or not training.finished), training.share_done)


def run(
    client: "Client",
    jobs: Sequence[Job],
    chunks: Sequence[Chunk],
    store: Store,
    progress: Callable[[float], None],
    listeners: Listeners = NOBODY,
) -> bool:
    """Train the chunks from their checkpoints in `store` and into it. False if it was interrupted."""
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    orders = functools.cache(lambda number: _Order.of(jobs[number]))
    waiting = collections.deque(chunks)
    running: dict[Future, tuple[Chunk, float]] = {}
    done: queue.SimpleQueue[Future] = queue.SimpleQueue()

    def submit(chunk: Chunk, saved: Arrays | None, share_done: float) -> None:
        job = jobs[chunk.job]
        seconds = pool.checkpoint_interval(job.width * job.run_bytes / _BYTES_PER_SECOND)
        # As one callable, so that Dask does not search the arguments for its own objects.
        task = functools.partial(_train_chunk, orders(chunk.job), chunk.runs, saved, seconds, store.keeps_carries)
        future = client.submit(task, pure=False)
        running[future] = chunk, share_done
        future.add_done_callback(done.put)

    try:
        while waiting or running:
            for _ in range(min(len(waiting), _TASKS_FOR_A_THREAD * threads(client) - len(running))):
                chunk = waiting.popleft()
                submit(chunk, store.read(chunk), 0.0)
            try:
                future = done.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue  # Workers may have joined meanwhile.
            chunk, shown = running.pop(future)
            arrays, share_done = future.result()
            if not checkpoint.is_finished(arrays):
                submit(chunk, arrays, share_done)
            store.write(chunk, arrays)
            progress((share_done - shown) * len(chunk.runs))
            listeners.after_checkpoint(chunk, arrays)
    except KeyboardInterrupt:
        return False
    except KilledWorker:
        raise InputError(
            "Several workers died on one chunk, perhaps for lack of memory. Give them more, or give a smaller chunk."
        ) from None
    except (CancelledError, CommClosedError):
        raise InputError("The cluster has gone, or cancelled the work. With `out`, the same call resumes.") from None
    finally:
        for future in running:
            future.release()
    return True
