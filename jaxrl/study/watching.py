"""A study's curves while it runs, put together from its chunks' reports."""

import dataclasses
import threading
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.core.metrics import ONLINE_RETURN
from jaxrl.engine.listeners import curves_in
from jaxrl.engine.results import Arrays, blank
from jaxrl.engine.store import Chunk, Store
from jaxrl.study.grouping import Grouping
from jaxrl.study.results import Results


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """One configuration at one report, as a sweep's `callback` gets it.

    Attributes:
        settings: its value on each axis, as in the study's table.
        seeds: all those of the study, [seed].
        at: the step or the episode, as `unit` says.
        values: each curve's, as in `study.data`, [seed].
    """

    settings: dict[str, str | float]
    seeds: np.ndarray
    unit: str
    at: int
    values: dict[str, np.ndarray]


Callback = Callable[[Report], object]


class _Places:
    """Where a chunk's runs are in the study."""

    def __init__(self, grouping: Grouping) -> None:
        self._groups = list(map(np.array, grouping.groups))
        self.shape = len(grouping.configs), len(grouping.plan.run_options.seeds)

    def of(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Each run's configuration, and its place among the seeds."""
        rows, seeds = np.divmod(chunk.runs, self.shape[1])
        return self._groups[chunk.job][rows], seeds


class LatestReturns:
    """The last online return of each run that has had one, for the progress bar."""

    def __init__(self, grouping: Grouping) -> None:
        self._places = _Places(grouping)
        self._returns = np.full(self._places.shape, np.nan, np.float32)

    def record(self, chunk: Chunk, returns: np.ndarray) -> None:
        configs, seeds = self._places.of(chunk)
        has_value = np.isfinite(returns)
        self._returns[configs[has_value], seeds[has_value]] = returns[has_value]

    def text(self) -> str:
        """The lowest and the highest of the configurations' means."""
        has_value = ~np.isnan(self._returns)
        counts = has_value.sum(axis=1)
        if not counts.any():
            return ""
        means = self._returns.sum(axis=1, dtype=float, where=has_value)[counts > 0] / counts[counts > 0]
        ends = dict.fromkeys([f"{means.min():.4g}", f"{means.max():.4g}"])
        return f"online return {' to '.join(ends)}"


class LiveCurves:
    """Holds every run's reports so far. `callback` gets each one once all its configuration's seeds have made it."""

    def __init__(self, grouping: Grouping, callback: Callback | None) -> None:
        self._outline = grouping.outline
        self._callback = callback
        self._places = _Places(grouping)
        self._settings = grouping.plan.labels.columns()
        self._seeds = np.asarray(grouping.plan.run_options.seeds)
        self._budget = grouping.plan.run_options.budget
        self._marks = self._budget.marks.tolist()
        self._curves: Arrays = {}
        # The reports that each run has made, [configuration, seed].
        self._reported = np.zeros(self._places.shape, np.int32)
        # Those that all of a configuration's runs have made, [configuration].
        self._shared = np.zeros(len(grouping.configs), np.int32)
        self._lock = threading.Lock()

    def restore(self, chunks: Sequence[Chunk], store: Store) -> None:
        """Take in the reports that were made before this call, which the callback does not get again."""
        for chunk in chunks:
            saved = store.results[chunk.key] if store.is_finished(chunk) else store.read(chunk)
            if saved is not None and ONLINE_RETURN.name in (curves := curves_in(saved)):
                self._write(chunk, 0, curves)
        self._shared = self._reported.min(axis=1)

    def record(self, chunk: Chunk, first_report: int, curves: Arrays) -> None:
        with self._lock:
            configs = np.unique(self._write(chunk, first_report, curves))
            before = self._shared[configs]
            self._shared[configs] = self._reported[configs].min(axis=1)
            if self._callback is None:
                return
            try:
                for config, first in zip(configs.tolist(), before.tolist(), strict=True):
                    for report in range(first, self._shared[config]):
                        self._call(config, report, sorted(curves))
            except BaseException:
                self.stop_calling()
                raise

    def stop_calling(self) -> None:
        """Chunks may still report while they stop."""
        self._callback = None

    def _call(self, config: int, report: int, names: Sequence[str]) -> None:
        settings = {name: values[config] for name, values in self._settings.items()}
        values = {name: self._curves[name][config, :, report].copy() for name in names}
        if (callback := self._callback) is not None:
            callback(Report(settings, self._seeds.copy(), self._budget.unit, self._marks[report], values))

    def _write(self, chunk: Chunk, first_report: int, curves: Arrays) -> np.ndarray:
        """Gives each run's configuration."""
        configs, seeds = self._places.of(chunk)
        reported = first_report + curves[ONLINE_RETURN.name].shape[1]
        for name, values in curves.items():
            if name not in self._curves:
                self._curves[name] = blank(values, (*self._places.shape, self._budget.reports), name)
            self._curves[name][configs, seeds, first_report:reported] = values
        self._reported[configs, seeds] = reported
        return configs

    def so_far(self) -> tuple[Results, np.ndarray]:
        """The study with all its runs under way, and the reports that all seeds have made, [configuration]."""
        shared = self._shared.copy()
        shape = self._places.shape
        finals = {
            "finished": np.zeros(shape, bool),
            "steps": np.ones(shape, int),
            "diverged_at": np.full(shape, -1),
            "return": np.full(shape, np.nan),
        }
        # No lock is taken, since a slow callback may hold it. Reports before `shared` no longer change.
        curves = {ONLINE_RETURN.name: np.full((*shape, 1), np.nan)} | self._curves.copy()
        backends = [("", "it is running")] * len(shared)
        return dataclasses.replace(self._outline, curves=curves, finals=finals, backends=backends), shared
