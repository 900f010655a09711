"""The curves that come from scoring a chunk's policies in their model: the return, and the policy loss."""

from typing import NamedTuple

import numpy as np

from jaxrl.engine.results import Arrays
from jaxrl.engine.yardstick import Yardstick

# Policies wait until there are this many for each run, or until they take this much memory.
_MOST_WAITING = 16
_MOST_BYTES = 2**24


class _Waiting(NamedTuple):
    """A report whose scores are still to be written: the `runs` with new `policies`, and who `has_diverged`, [run]."""

    report: int
    runs: np.ndarray
    policies: np.ndarray
    has_diverged: np.ndarray


class ExactCurves:
    """Writes to the `rows` of `curves`, each [run, report], which are up to date only after `flush`.

    Between close reports few greedy policies change, and many runs come to the same few. So only those that have
    changed are scored, many reports' at a time.
    """

    def __init__(self, curves: Arrays, rows: np.ndarray) -> None:
        self._curves = curves
        self._rows = rows
        self._latest = {name: np.full(len(curve), np.nan) for name, curve in curves.items()}
        self._policies: np.ndarray | None = None
        self._yardstick: Yardstick | None = None
        self._waiting: list[_Waiting] = []
        self._count = 0

    def add(self, report: int, policies: np.ndarray, yardstick: Yardstick, has_diverged: np.ndarray) -> None:
        """`policies` is [run, state] or [run, state, action]."""
        runs = self._rows
        if yardstick is self._yardstick:
            runs = runs[(policies != self._policies).reshape(len(policies), -1).any(axis=1)[runs]]
        else:
            self.flush()
        self._yardstick = yardstick
        self._policies = policies
        self._waiting.append(_Waiting(report, runs, policies[runs], has_diverged))
        self._count += len(runs)
        if self._count >= _MOST_WAITING * len(policies) or self._count * policies[0].nbytes >= _MOST_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._yardstick is None or not self._waiting:
            return
        runs = np.concatenate([each.runs for each in self._waiting])
        policies = np.concatenate([each.policies for each in self._waiting])
        for name, scores in self._yardstick.scores(list(self._curves), runs, policies).items():
            latest = self._latest[name]
            for each in self._waiting:
                latest[each.runs], scores = np.split(scores, [len(each.runs)])
                values = np.where(each.has_diverged, np.nan, latest)
                with np.errstate(over="ignore"):  # A loss too large for float32 becomes infinite.
                    self._curves[name][self._rows, each.report] = values[self._rows]
        self._waiting.clear()
        self._count = 0
