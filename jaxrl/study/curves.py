"""A metric over a configuration's seeds, at each report. Every point rests on all of the seeds."""

import warnings

import numpy as np

from jaxrl.core.metrics import EPISODES, EVALUATION_RETURN, ONLINE_RETURN, Metric
from jaxrl.study import statistics
from jaxrl.study.configuration import sets_evaluation
from jaxrl.study.objectives import Scores
from jaxrl.study.results import Results


def summarised(study: Results, name: str, rows: np.ndarray) -> statistics.Interval:
    """The mean and its 95% band, or the median and the quartiles, as the metric declares: each [row, report]."""
    metric = study.metric(name)
    values = _of_every_seed(study, metric, rows)
    if metric.over_seeds == "median":
        with warnings.catch_warnings(action="ignore"):
            # NumPy's own averaging gives NaN beside an infinite value.
            below = np.nanquantile(values, [0.5, 0.25, 0.75], axis=1, method="inverted_cdf")
            above = -np.nanquantile(-values, [0.5, 0.75, 0.25], axis=1, method="inverted_cdf")
        median, low, high = (below + above) / 2
        return median, low, high
    # The study's bounds are those of the environment that scores the policy.
    is_scored_where_trained = not any(map(sets_evaluation, study.space.names))
    is_bounded_as_scores = metric == EVALUATION_RETURN or (metric == ONLINE_RETURN and is_scored_where_trained)
    return statistics.band(values, study.bounds[rows] if is_bounded_as_scores else np.array(metric.bounds))


def _of_every_seed(study: Results, metric: Metric, rows: np.ndarray) -> np.ndarray:
    """[row, seed, report], with NaN throughout a report for which some seed has no value.

    The seeds that ended an episode in a window are those with the shorter episodes, and those that have not diverged
    are the luckier. So a seed with no new value keeps its last, and one that has diverged counts as in the table.
    """
    values = study.curves[metric.name][rows].astype(float)
    reports = np.arange(values.shape[2])
    is_recorded = ~np.isnan(values)
    latest_recorded = np.maximum.accumulate(np.where(is_recorded, reports, 0), axis=2)
    filled = np.take_along_axis(values, latest_recorded, axis=2)

    finished = study.finals["finished"][rows]
    diverged = study.diverged[rows]
    last_recorded = np.where(is_recorded.any(axis=2), latest_recorded[..., -1], -1)
    is_after_last = reports > last_recorded[..., None]
    if metric != EPISODES:  # A diverged run goes on counting its episodes.
        filled = np.where(is_after_last & diverged[..., None], _worst(study, metric, rows)[:, None, None], filled)
    filled[is_after_last & ~(finished | diverged)[..., None]] = np.nan

    # Of an interrupted study, the runs that finished, or if none did those that began.
    counted = np.where(finished.any(axis=1, keepdims=True), finished, study.finals["steps"][rows] > 0)[..., None]
    has_every_seed = np.all(~np.isnan(filled) | ~counted, axis=1) & np.any(is_recorded & counted, axis=1)
    return np.where(counted & has_every_seed[:, None], filled, np.nan)


def _worst(study: Results, metric: Metric, rows: np.ndarray) -> np.ndarray:
    """What a diverged run counts as, [row]. NaN ends the curve."""
    if metric == ONLINE_RETURN:
        return study.returns.worst[rows]
    if metric == EVALUATION_RETURN:
        return Scores.of(metric, study.curves, study.finals, study.bounds, study.run_options.budget).worst[rows]
    return np.full(len(rows), metric.worst if metric.over_seeds == "median" else np.nan)
