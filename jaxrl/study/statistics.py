"""Summaries over seeds. Scores are [configuration, seed], with NaN for a run that has not finished."""

import functools
from typing import Any

import numpy as np
from scipy import special

from jaxrl.core.errors import unknown

COSTS = ("policy_loss", "rms_error")
STATISTICS = ("mean", "median", "iqm")
_RESAMPLES, _MOST_DRAWN, _FEWEST_FOR_PERCENTILES, _ROWS_AT_ONCE = 1000, 1000, 8, 4096
_FOLDS = 10
Interval = tuple[np.ndarray, np.ndarray, np.ndarray]


def _order_weights(statistic: str, count: int) -> np.ndarray:
    """Each statistic is a weighted sum of the sorted values: the mean of all, of the middle half, or of the middle."""
    trimmed = {"mean": 0, "iqm": count / 4, "median": (count - 1) / 2}[statistic]
    places = np.arange(count)
    weights = np.clip(np.minimum(places + 1, count - trimmed) - np.maximum(places, trimmed), 0, 1)
    return weights / weights.sum()


@functools.lru_cache(maxsize=8)
def _resampling(statistic: str, count: int, seed: int) -> Any:
    """The matrix that gives each resample's statistic from the sorted values, [resample, count]."""
    drawn = min(count, _MOST_DRAWN)
    picks = np.sort(np.random.default_rng(seed).integers(count, size=(_RESAMPLES, drawn)), axis=1)
    rows, weights = np.repeat(np.arange(_RESAMPLES), drawn), np.tile(_order_weights(statistic, drawn), _RESAMPLES)
    if count <= 4 * _MOST_DRAWN:
        return np.bincount(rows * count + picks.ravel(), weights, _RESAMPLES * count).reshape(_RESAMPLES, count)
    from scipy import sparse

    return sparse.csr_array((weights, (rows, picks.ravel())), (_RESAMPLES, count))


def _bootstrap(ordered: np.ndarray, statistic: str, seed: int) -> Interval:
    count = ordered.shape[1]
    estimate = ordered[:, 0] + (ordered - ordered[:, :1]) @ _order_weights(statistic, count)
    if count == 1:
        return estimate, estimate * np.nan, estimate * np.nan
    # Resamples vary less than fresh samples would, and their spread is itself an estimate.
    widening = special.stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1))
    centred, resampling = ordered - estimate[:, None], _resampling(statistic, count, seed)
    if count < _FEWEST_FOR_PERCENTILES:
        reach = widening * np.sqrt(np.maximum(np.sum(centred @ np.cov(resampling.T) * centred, axis=1), 0))
        return estimate, estimate - reach, estimate + reach
    deviations = np.sort((resampling @ centred.T).T * np.sqrt(min(1, _MOST_DRAWN / count)), axis=1)
    tail = int(special.ndtr(-widening) * _RESAMPLES)
    reach = widening * deviations.std(axis=1) if statistic == "mean" else 0
    return (
        estimate,
        estimate + np.minimum(deviations[:, tail], -reach),
        estimate + np.maximum(deviations[:, -1 - tail], reach),
    )


def interval(scores: np.ndarray, statistic: str = "mean", seed: int = 0) -> Interval:
    """The statistic of each row and its 95% bootstrap interval. One value gives no interval."""
    if statistic not in STATISTICS:
        raise unknown("statistic", statistic, STATISTICS)
    ordered, counts = np.sort(scores.astype(float), axis=1), np.sum(~np.isnan(scores), axis=1)
    result = np.full((3, len(scores)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        rows = np.flatnonzero(counts == count)
        for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            result[:, some] = _bootstrap(ordered[some, :count], statistic, seed)
    return result[0], result[1], result[2]


def _mean_and_error(values: np.ndarray) -> Interval:
    """Along axis 1: the mean, its standard error, and the number of values."""
    present = ~np.isnan(values)
    count = present.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.sum(values, 1, float, where=present) / count
        variance = np.sum((values - np.expand_dims(mean, 1)) ** 2, 1, where=present) / (count - 1)
        return mean, np.sqrt(variance / count), count


def band(values: np.ndarray) -> Interval:
    """The mean over axis 1 and Student's 95% interval, for curves, which have too many points to resample."""
    mean, error, count = _mean_and_error(values)
    reach = special.stdtrit(count - 1, 0.975) * error
    return mean, mean - reach, mean + reach


def median_cost(costs: np.ndarray, diverged: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """The median of something better low, with each diverged run counted as infinitely bad."""
    ordered = np.sort(np.where(finished, np.where(diverged, np.inf, costs), np.nan).astype(float), axis=1)
    count, rows = finished.sum(axis=1), np.arange(len(ordered))
    return (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2


def ranking(scores: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The configurations by fewest diverged runs and then by best score, with those that have no score last."""
    return np.lexsort((-scores, diverged, ~np.isfinite(scores)))


def winner(scores: np.ndarray, diverged: np.ndarray) -> int | None:
    best = int(ranking(scores, diverged)[0])
    return best if np.isfinite(scores[best]) else None


def tied_with(scores: np.ndarray, best: int) -> np.ndarray:
    """Whether each configuration may be as good as the best: a paired test, at 5% over all the comparisons."""
    behind, error, count = _mean_and_error(scores[best] - scores)
    return (count > 0) & ~(behind > special.stdtrit(count - 1, 1 - 0.05 / max(len(scores) - 1, 1)) * error)


def held_out(scores: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """Each seed's score under the winner chosen without that seed's fold, [seed]. Choosing cannot inflate these."""
    result = np.full(scores.shape[1], np.nan)
    for fold in range(min(_FOLDS, len(result))):
        own = np.arange(len(result)) % _FOLDS == fold
        chosen = winner(_mean_and_error(scores[:, ~own])[0], diverged[:, ~own].sum(axis=1)) if len(scores) > 1 else 0
        if chosen is not None:
            result[own] = scores[chosen, own]
    return result


def chance_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a run of the first scores more than a run of the second, counting a tie as half."""
    first, second = first[~np.isnan(first)], np.sort(second[~np.isnan(second)])
    if not (len(first) and len(second)):
        return np.nan
    return float(
        np.mean(np.searchsorted(second, first, "left") + np.searchsorted(second, first, "right")) / 2 / len(second)
    )
