"""Summaries over seeds. Scores are [configuration, seed], with NaN for a run that has not finished."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jaxrl.core.errors import unknown

COSTS = ("policy_loss", "rms_error")
STATISTICS = ("mean", "median", "iqm")
UNBOUNDED = np.array([-np.inf, np.inf])
# Scores that differ by less than this share of their size are equal.
ROUNDING = 1e-9
_RESAMPLES, _MOST_DRAWN, _ENOUGH_SEEDS, _ROWS_AT_ONCE = 1000, 1000, 8, 4096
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


def _statistic(ordered: np.ndarray, statistic: str) -> np.ndarray:
    return ordered[:, 0] + (ordered - ordered[:, :1]) @ _order_weights(statistic, ordered.shape[1])


def _bootstrap(ordered: np.ndarray, statistic: str, seed: int) -> Interval:
    count = ordered.shape[1]
    estimate = _statistic(ordered, statistic)
    if count == 1:
        return estimate, estimate * np.nan, estimate * np.nan
    # Resamples vary less than fresh samples would, and their spread is itself an estimate.
    widening = special.stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1))
    centred, resampling = ordered - estimate[:, None], _resampling(statistic, count, seed)
    if count < _ENOUGH_SEEDS:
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


def estimate(scores: np.ndarray) -> np.ndarray:
    """Each row's mean, rounded as `interval` rounds it."""
    return _by_count(scores, lambda ordered: [_statistic(ordered, "mean")] * 3)[0]


def interval(scores: np.ndarray, statistic: str = "mean", seed: int = 0, bounds: np.ndarray = UNBOUNDED) -> Interval:
    """The statistic of each row and its 95% interval. `bounds` are the least and the most that each can be."""
    if statistic not in STATISTICS:
        raise unknown("statistic", statistic, STATISTICS)
    centre, low, high = _by_count(scores, lambda ordered: _bootstrap(ordered, statistic, seed))
    if statistic == "mean":
        low, high = _exact_if_two_valued(scores, low, high)
    return centre, *_limited(scores, low, high, bounds)


def _by_count(scores: np.ndarray, summarise: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Three numbers for each row, from its sorted values."""
    ordered, counts = np.sort(scores.astype(float), axis=1), np.sum(~np.isnan(scores), axis=1)
    result = np.full((3, len(scores)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        rows = np.flatnonzero(counts == count)
        for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            result[:, some] = summarise(ordered[some, :count])
    return result


def _extremes(values: np.ndarray) -> Interval:
    """Along axis 1: the least, the most, and the number of values."""
    return np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1), np.sum(~np.isnan(values), axis=1)


def all_agree(values: np.ndarray) -> np.ndarray:
    """Whether each row has several values, which differ by no more than rounding."""
    least, most, count = _extremes(values)
    return (count > 1) & (most - least <= ROUNDING * np.abs(most))


def is_two_valued(values: np.ndarray) -> np.ndarray:
    """Whether each row is of successes and failures. Few seeds may have two values by chance, so then only 0 and 1."""
    least, most, count = _extremes(values)
    near = ROUNDING * np.maximum(np.abs(least), np.abs(most))
    failures = np.sum(values <= (least + near)[:, None], axis=1)
    successes = np.sum(values >= (most - near)[:, None], axis=1)
    return (failures + successes == count) & ((count >= _ENOUGH_SEEDS) | ((least == 0) & (most == 1)))


def binomial_interval(mean: Any, count: Any, least: Any, most: Any) -> tuple[Any, Any]:
    """Clopper and Pearson's, for the mean of `count` values that are each `least` or `most`."""
    successes = count * np.clip((mean - least) / (most - least), 0, 1)
    low = np.nan_to_num(special.betaincinv(successes, count - successes + 1, 0.025), nan=0)
    high = np.nan_to_num(special.betaincinv(successes + 1, count - successes, 0.975), nan=1)
    return least + (most - least) * low, least + (most - least) * high


def _exact_if_two_valued(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A rare failure or a rare success misleads the other intervals."""
    rows = is_two_valued(values)
    least, most, count = _extremes(values[rows])
    low, high = low.copy(), high.copy()
    low[rows], high[rows] = binomial_interval(mean_and_error(values[rows])[0], count, least, most)
    return low, high


def possible_means(values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that an interval may reach: the values' own range, or with few of them `bounds`.

    Among 8 seeds, the mean of a symmetric distribution lies outside their range less than once in a hundred.
    """
    least, most, count = _extremes(values)
    few = count < _ENOUGH_SEEDS
    return np.where(few, np.fmin(least, bounds[..., 0]), least), np.where(few, np.fmax(most, bounds[..., 1]), most)


def needs_bounds(seeds: int) -> bool:
    return 1 < seeds < _ENOUGH_SEEDS


def _limited(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Seeds that all agree do not show how much others might differ, so they get no interval."""
    least, most = possible_means(values, bounds)
    agree = all_agree(values)
    return np.where(agree, np.nan, np.maximum(low, least)), np.where(agree, np.nan, np.minimum(high, most))


def mean_and_error(values: np.ndarray) -> Interval:
    """Along axis 1: the mean, its standard error, and the number of values."""
    present = ~np.isnan(values)
    count = present.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.sum(values, 1, float, where=present) / count
        variance = np.sum((values - np.expand_dims(mean, 1)) ** 2, 1, where=present) / (count - 1)
        return mean, np.sqrt(variance / count), count


def band(values: np.ndarray, bounds: np.ndarray = UNBOUNDED) -> Interval:
    """For curves, [row, seed, report], which have too many points to resample: means, and Student's 95% intervals."""
    rows, seeds, reports = values.shape
    points = values.transpose(0, 2, 1).reshape(-1, seeds)
    mean, error, count = mean_and_error(points)
    reach = special.stdtrit(count - 1, 0.975) * error
    low, high = _exact_if_two_valued(points, mean - reach, mean + reach)
    low, high = _limited(points, low, high, np.broadcast_to(bounds, (rows, 2)).repeat(reports, axis=0))
    return mean.reshape(rows, reports), low.reshape(rows, reports), high.reshape(rows, reports)


def median_cost(costs: np.ndarray, diverged: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """The median of something better low, with each diverged run counted as infinitely bad."""
    ordered = np.sort(np.where(finished, np.where(diverged, np.inf, costs), np.nan).astype(float), axis=1)
    count, rows = finished.sum(axis=1), np.arange(len(ordered))
    return (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2


def chance_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a run of the first scores more than a run of the second, counting a tie as half."""
    first, second = first[~np.isnan(first)], np.sort(second[~np.isnan(second)])
    if not (len(first) and len(second)):
        return np.nan
    return float(
        np.mean(np.searchsorted(second, first, "left") + np.searchsorted(second, first, "right")) / 2 / len(second)
    )
