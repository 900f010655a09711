"""A metric over a configuration's seeds, at each report. Every point rests on all of the seeds."""

import warnings

import numpy as np

from jaxrl.study import statistics
from jaxrl.study.results import Results

BY_MEDIAN = (*statistics.COSTS, "distance")


def summarised(study: Results, metric: str, rows: np.ndarray) -> statistics.Interval:
    """The mean and its 95% band, or for losses and errors the median and the quartiles: each [row, report]."""
    values = _of_every_seed(study, metric, rows)
    if metric in BY_MEDIAN:
        with warnings.catch_warnings(action="ignore"):
            median, low, high = np.nanquantile(values, [0.5, 0.25, 0.75], axis=1, method="inverted_cdf")
        return median, low, high
    bounds = {"online_return": study.bounds[rows], "episodes": np.array([0, np.inf])}
    return statistics.band(values, bounds.get(metric, statistics.UNBOUNDED))


def _of_every_seed(study: Results, metric: str, rows: np.ndarray) -> np.ndarray:
    """[row, seed, report], with NaN throughout a report for which some seed has no value.

    The seeds that ended an episode in a window are those with the shorter episodes, and those that have not diverged
    are the luckier. So a seed with no new value keeps its last, and one that has diverged counts as in the table.
    """
    values = study.curves[metric][rows].astype(float)
    reports = np.arange(values.shape[2])
    recorded = ~np.isnan(values)
    latest = np.maximum.accumulate(np.where(recorded, reports, 0), axis=2)
    filled = np.take_along_axis(values, latest, axis=2)

    finished, diverged = study.finals["finished"][rows], study.diverged[rows]
    past_its_last = reports > np.where(recorded.any(axis=2), latest[..., -1], -1)[..., None]
    worst = np.full(len(rows), np.inf if metric in BY_MEDIAN else np.nan)
    if metric == "online_return":
        worst = study.lowest_returns[rows]
    if metric != "episodes":
        filled = np.where(past_its_last & diverged[..., None], worst[:, None, None], filled)
    filled[past_its_last & ~(finished | diverged)[..., None]] = np.nan

    # Of an interrupted study, the runs that finished, or if none did those that began.
    counted = np.where(finished.any(axis=1, keepdims=True), finished, study.finals["steps"][rows] > 0)[..., None]
    is_whole = np.all(~np.isnan(filled) | ~counted, axis=1) & np.any(recorded & counted, axis=1)
    return np.where(counted & is_whole[:, None], filled, np.nan)
