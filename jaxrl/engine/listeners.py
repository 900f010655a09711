"""Telling whoever watches a study of its chunks' reports."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl.core.metrics import ONLINE_RETURN
from jaxrl.engine import checkpoint
from jaxrl.engine.results import Arrays, section
from jaxrl.engine.store import Chunk
from jaxrl.engine.training import Training


def curves_in(saved: Arrays) -> Arrays:
    """The reports that a checkpoint's runs have made, [run, report]. If they are unfinished, it must have its carry."""
    reported = None if checkpoint.is_finished(saved) else int(saved[checkpoint.REPORTED][0])
    return {name: curve[:, :reported] for name, curve in section(saved, "curves").items()}


class Listeners(NamedTuple):
    """Each may be called from several threads at once.

    Attributes:
        on_returns: takes a chunk and its runs' latest online returns, [run], which cost nothing to read.
        on_reports: takes a chunk, a report's number, and each curve's values from that report on, [run, report].
            Policies are then scored at each report, and not in batches.
    """

    on_returns: Callable[[Chunk, np.ndarray], None] | None = None
    on_reports: Callable[[Chunk, int, Arrays], None] | None = None

    def after_report(self, chunk: Chunk, training: Training, report: int) -> None:
        if self.on_returns is not None:
            self.on_returns(chunk, training.curves[ONLINE_RETURN.name][: len(chunk.runs), report])
        if self.on_reports is not None:
            values = training.values_at(report)
            self.on_reports(chunk, report, {name: by_run[:, None] for name, by_run in values.items()})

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
