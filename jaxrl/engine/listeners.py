"""Telling whoever watches a study of its chunks' reports."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl.core.metrics import ONLINE_RETURN
from jaxrl.engine import checkpoint
from jaxrl.engine.results import Arrays, section
from jaxrl.engine.store import Chunk
from jaxrl.engine.training import Training

# To read a report scores its policies, which is far cheaper for several reports at once. So a run with many passes them
# on together, this often.
_MANY_REPORTS = 100
_BATCHING_SECONDS = 0.25


def curves_in(saved: Arrays) -> Arrays:
    """The reports that a checkpoint's runs have made, [run, report]. If they are unfinished, it must have its carry."""
    reported = None if checkpoint.is_finished(saved) else int(saved[checkpoint.REPORTED][0])
    return {name: curve[:, :reported] for name, curve in section(saved, "curves").items()}


class Listeners(NamedTuple):
    """Each may be called from several threads at once.

    Attributes:
        on_returns: takes a chunk and its runs' latest online returns, [run], which cost nothing to read.
        on_reports: takes a chunk, a report's number, and each curve's values from that report on, [run, report].
    """

    on_returns: Callable[[Chunk, np.ndarray], None] | None = None
    on_reports: Callable[[Chunk, int, Arrays], None] | None = None

    def after_checkpoint(self, chunk: Chunk, saved: Arrays) -> None:
        """For a chunk that is trained elsewhere."""
        curves = curves_in(saved)
        if ONLINE_RETURN.name not in curves or not curves[ONLINE_RETURN.name].size:
            return
        if self.on_returns is not None:
            self.on_returns(chunk, curves[ONLINE_RETURN.name][:, -1])
        if self.on_reports is not None:
            self.on_reports(chunk, 0, curves)


NOBODY = Listeners()


class ChunkReporter:
    """Passes on the reports of a chunk that is trained in this process."""

    def __init__(self, listeners: Listeners, chunk: Chunk, training: Training) -> None:
        self._listeners = listeners
        self._chunk = chunk
        self._training = training
        self._waiting: list[int] = []
        self._interval = _BATCHING_SECONDS if training.budget.reports >= _MANY_REPORTS else 0
        self._due = time.monotonic()

    def after_report(self, report: int) -> None:
        if self._listeners.on_returns is not None:
            returns = self._training.curves[ONLINE_RETURN.name]
            self._listeners.on_returns(self._chunk, returns[: len(self._chunk.runs), report])
        self._waiting.append(report)
        self.pass_on_if_due()

    def pass_on_if_due(self) -> None:
        if self._listeners.on_reports is None or not self._waiting:
            return
        is_last = self._waiting[-1] == self._training.budget.reports - 1
        if time.monotonic() < self._due and not is_last:
            return
        reports = self._waiting
        self._waiting = []
        values = list(map(self._training.values_at, reports))
        curves = {name: np.stack([each[name] for each in values], axis=1) for name in values[0]}
        self._listeners.on_reports(self._chunk, reports[0], curves)
        self._due = time.monotonic() + self._interval
