"""Running jobs' chunks on worker threads, so that the caller's thread stays free for Ctrl-C."""

import collections
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.structs import shapes_of
from jaxrl.engine import devices
from jaxrl.engine.job import Job
from jaxrl.engine.listeners import NOBODY, ChunkReporter, Listeners
from jaxrl.engine.memory import Memory
from jaxrl.engine.store import Chunk, Store
from jaxrl.engine.training import Training

CHECKPOINT_SECONDS = 10.0
# Checkpoints are spaced so as to take at most this share of the time.
_CHECKPOINT_SHARE = 0.03
_STOPPING_SECONDS = 1.2
_POLL_SECONDS = 0.05

Task = Callable[[], object]


def checkpoint_interval(cost: float) -> float:
    """The seconds between checkpoints that each take so many to make."""
    return max(CHECKPOINT_SECONDS, cost / _CHECKPOINT_SHARE)


class _Stopped(Exception):
    pass


@cleared_with_programs
@functools.cache
def _kinds_of_job() -> set[int]:
    """The hashes of those whose programs are compiled."""
    return set()


def _is_first_of_its_kind(job: Job) -> bool:
    """Whether its programs are still to be compiled. A wrong answer only costs time."""
    shapes, structure = jax.tree.flatten(shapes_of(job.batch))
    kind = hash((structure, *shapes, job.width, *job.watched))
    is_first = kind not in _kinds_of_job()
    _kinds_of_job().add(kind)
    return is_first


class Pool:
    """Trains chunks on this process's devices, from their checkpoints in `store` and into it."""

    def __init__(
        self,
        jobs: Sequence[Job],
        chunks: Sequence[Chunk],
        store: Store,
        memory: Memory,
        progress: Callable[[float], None],
        listeners: Listeners = NOBODY,
    ) -> None:
        self.jobs = jobs
        self.chunks = chunks
        self.store = store
        self.memory = memory
        self.progress = progress
        self.listeners = listeners
        self._pending: queue.SimpleQueue[Chunk] = queue.SimpleQueue()
        self._chunks_left = collections.Counter(chunk.job for chunk in chunks)
        self._counting = threading.Lock()
        self._stop = threading.Event()
        self._errors: list[BaseException] = []
        for chunk in chunks:
            self._pending.put(chunk)

    def run(self, while_compiling: Task = lambda: None) -> bool:
        """False if it was interrupted. `while_compiling` is called if there are programs to wait for."""
        x64 = jax.config.read("jax_enable_x64")
        ended = threading.Semaphore(0)  # Each thread releases it once, as it ends.
        workers = devices.workers()
        tasks: list[tuple[Task, Any]] = [(functools.partial(self._work, device), device) for device in workers]
        if len(workers) > 1 and self.chunks:
            first_job = self.jobs[self.chunks[0].job]
            tasks += [(task, workers[0]) for task in self._preparations(first_job, workers[0], while_compiling)]
        threads = [threading.Thread(target=self._run_task, args=(*task, x64, ended)) for task in tasks]
        running = 0
        try:
            for thread in threads:
                thread.start()
                running += 1
            while running:
                running -= ended.acquire(timeout=_POLL_SECONDS)
        except KeyboardInterrupt:
            # A thread that is compiling cannot be stopped. It ends by itself afterwards.
            self._stop.set()
            deadline = time.monotonic() + _STOPPING_SECONDS
            while running and ended.acquire(timeout=max(0, deadline - time.monotonic())):
                running -= 1
            return False
        finally:
            self._stop.set()
        for error in self._errors:
            # A listener may raise this one, to stop the work as Ctrl-C does.
            if not isinstance(error, KeyboardInterrupt):
                raise error
        return not self._errors

    def _run_task(self, task: Task, device: Any, x64: bool, ended: threading.Semaphore) -> None:
        try:
            # The caller's precision is a setting of its own thread.
            with jax.enable_x64(x64), jax.default_device(device), contextlib.suppress(queue.Empty, _Stopped):
                task()
        except BaseException as error:
            self._errors.append(error)
            self._stop.set()
        finally:
            ended.release()

    def _work(self, device: Any) -> None:
        while not self._stop.is_set():
            chunk = self._pending.get_nowait()
            job = self.jobs[chunk.job]
            with self.memory.reserve(job, device):
                # A policy that cannot be scored is refused before the first step.
                job.compile_returns(device)
                self._train(Training(job, chunk.runs, device, self.store.read(chunk)), chunk)
            with self._counting:
                self._chunks_left[chunk.job] -= 1
                if not self._chunks_left[chunk.job]:
                    job.release()

    def _preparations(self, job: Job, device: Any, while_compiling: Task) -> list[Task]:
        """What to plan and compile while the workers compile the loop. None waits for another, so each has a thread."""

        def example() -> Training:
            return Training(job, np.arange(min(job.width, job.runs)), device, None)

        def compile_reports() -> None:
            example().compile_reports()
            # By now the other threads have done their tracing, and no longer need the interpreter.
            while_compiling()

        if not _is_first_of_its_kind(job):
            return [job.references]
        tasks: list[Task] = [job.references, functools.partial(job.compile_returns, device)]
        if self.memory.has_room_to_spare(job):
            tasks.append(compile_reports)
            if job.draws or job.changes:
                tasks.append(lambda: example().yardstick.references)
            if job.plays_at_reports:
                tasks.append(lambda: example().compile_evaluation())
            if job.loss_at_every_report:
                tasks.append(lambda: example().compile_losses())
        return tasks

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """The chunk that meets a listener's error stops as the others do: after a segment, with a checkpoint."""
        try:
            yield
        except BaseException as error:
            self._errors.append(error)
            self._stop.set()

    def _train(self, training: Training, chunk: Chunk) -> None:
        shown = 0.0  # The share of this chunk that the progress bar has been told of.
        next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        reporter = ChunkReporter(self.listeners, chunk, training)

        def between_segments() -> None:
            nonlocal shown, next_checkpoint
            share_done = training.share_done
            self.progress((share_done - shown) * len(chunk.runs))
            shown = share_done
            with self._stopping_on_error():
                reporter.pass_on_if_due()
            stopping = self._stop.is_set()
            began = time.monotonic()
            if stopping or (self.store.is_durable and began >= next_checkpoint):
                self.store.write(chunk, training.checkpoint(with_carry=self.store.is_durable))
                next_checkpoint = time.monotonic() + checkpoint_interval(time.monotonic() - began)
            if stopping:
                raise _Stopped

        def after_report(report: int) -> None:
            with self._stopping_on_error():
                reporter.after_report(report)

        training.finish(between_segments, after_report)
        self.store.write(chunk, training.checkpoint(with_carry=self.store.keeps_carries))
        self.progress((1 - shown) * len(chunk.runs))
