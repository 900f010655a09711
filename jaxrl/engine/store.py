"""The chunks to train, and where their checkpoints go."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.engine import checkpoint
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays


class Chunk(NamedTuple):
    """Runs that advance together: the number of their job, and their own numbers in it, [run]."""

    job: int
    runs: np.ndarray

    @property
    def key(self) -> tuple[int, int]:
        """No run is in two chunks, so the first tells a chunk from the others."""
        return self.job, int(self.runs[0])


class Store:
    """Holds each chunk's latest results in memory, by the chunk's key.

    Attributes:
        is_durable: whether checkpoints outlive the process, and so are worth making on the way.
        keeps_carries: whether finished runs keep what it takes to train them further.
    """

    is_durable = False

    def __init__(self, keeps_carries: bool = False) -> None:
        self.keeps_carries = keeps_carries
        self.results: dict[tuple[int, int], Arrays] = {}

    def each(self) -> Iterator[tuple[int, Arrays]]:
        """The number of each chunk's job, and its results."""
        # After Ctrl-C, a thread that was compiling may still be writing.
        for (job, _), arrays in self.results.copy().items():
            yield job, arrays

    def chunks(self, jobs: Sequence[Job]) -> list[Chunk]:
        """All the jobs' runs, in order: the chunks that are here, and new ones for the other runs."""
        chunks = [Chunk(job, arrays[checkpoint.RUNS]) for job, arrays in self.each()]
        is_new = [np.ones(job.runs, bool) for job in jobs]
        for chunk in chunks:
            is_new[chunk.job][chunk.runs] = False
        for number, job in enumerate(jobs):
            runs = np.flatnonzero(is_new[number])
            chunks += [Chunk(number, runs[first : first + job.width]) for first in range(0, len(runs), job.width)]
        return sorted(chunks, key=lambda chunk: chunk.key)

    def is_finished(self, chunk: Chunk) -> bool:
        return chunk.key in self.results and checkpoint.is_finished(self.results[chunk.key])

    def read(self, chunk: Chunk) -> Arrays | None:
        """The checkpoint from which a chunk goes on, or None if it starts from its first step."""
        arrays = self.results.get(chunk.key, {})
        return arrays if checkpoint.has_carry(arrays) else None

    def write(self, chunk: Chunk, arrays: Arrays) -> None:
        self.results[chunk.key] = arrays if self.keeps_carries else checkpoint.without_carry(arrays)
