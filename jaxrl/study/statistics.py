"""Summaries over seeds. Scores are [configuration, seed], with NaN for a run that has not finished."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy  # It loads `scipy.special` at the first use, which commands that only plan never make.

from jaxrl.core.errors import unknown

STATISTICS = ("mean", "median", "iqm")
# The bounds of a score about which nothing is known.
UNBOUNDED = np.array([-np.inf, np.inf])
# Scores that differ by less than this share of their size are equal.
ROUNDING = 1e-9
_RESAMPLES = 1000
# With more seeds than this, a resample has only this many, and its spread is scaled down to match (m out of n).
_MAX_RESAMPLE_SIZE = 1000
# With fewer seeds than this, their range and the tails of their bootstrap distribution cannot be trusted.
_ENOUGH_SEEDS = 8
_ROWS_AT_ONCE = 4096
# An estimate, and the low and high ends of its 95% confidence interval.
Interval = tuple[np.ndarray, np.ndarray, np.ndarray]


def _order_weights(statistic: str, count: int) -> np.ndarray:
    """Each statistic is a weighted sum of the sorted values: the mean of all, of the middle half, or of the middle."""
    trimmed_from_each_end = {"mean": 0, "iqm": count // 4, "median": (count - 1) / 2}[statistic]
    # The value of rank i covers [i, i + 1]. Its weight is the length of the part that is not trimmed.
    ranks = np.arange(count)
    starts = np.maximum(ranks, trimmed_from_each_end)
    ends = np.minimum(ranks + 1, count - trimmed_from_each_end)
    weights = np.clip(ends - starts, 0, 1)
    return weights / weights.sum()


@functools.lru_cache(maxsize=8)
def _resampling_matrix(statistic: str, count: int, seed: int) -> Any:
    """The matrix that gives each resample's statistic from the sorted values, [resample, count]. Sparse if large."""
    resample_size = min(count, _MAX_RESAMPLE_SIZE)
    draws = np.random.default_rng(seed).integers(count, size=(_RESAMPLES, resample_size))
    rows = np.repeat(np.arange(_RESAMPLES), resample_size)
    columns = np.sort(draws, axis=1).ravel()
    weights = np.tile(_order_weights(statistic, resample_size), _RESAMPLES)
    if count <= 4 * _MAX_RESAMPLE_SIZE:
        return np.bincount(rows * count + columns, weights, _RESAMPLES * count).reshape(_RESAMPLES, count)
    from scipy import sparse

    return sparse.csr_array((weights, (rows, columns)), (_RESAMPLES, count))


def _statistic(sorted_scores: np.ndarray, statistic: str) -> np.ndarray:
    """Measured from each row's lowest score, so that equal scores give exactly that score."""
    above_lowest = sorted_scores - sorted_scores[:, :1]
    return sorted_scores[:, 0] + above_lowest @ _order_weights(statistic, sorted_scores.shape[1])


def _bootstrap(sorted_scores: np.ndarray, statistic: str, seed: int) -> Interval:
    """An expanded percentile interval for each row, or with few seeds estimate ± t × bootstrap standard error."""
    count = sorted_scores.shape[1]
    estimate = _statistic(sorted_scores, statistic)
    if count == 1:
        return estimate, estimate * np.nan, estimate * np.nan
    # In place of 1.96: resamples vary less than fresh samples would, and their spread is itself an estimate.
    critical_value = scipy.special.stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1))
    centred = sorted_scores - estimate[:, None]
    resampling = _resampling_matrix(statistic, count, seed)
    if count < _ENOUGH_SEEDS:
        variance = np.sum(centred @ np.cov(resampling.T) * centred, axis=1)
        half_width = critical_value * np.sqrt(np.maximum(variance, 0))
        return estimate, estimate - half_width, estimate + half_width
    size_correction = np.sqrt(min(1, _MAX_RESAMPLE_SIZE / count))
    deviations = np.sort((resampling @ centred.T).T * size_correction, axis=1)
    tail_count = int(scipy.special.ndtr(-critical_value) * _RESAMPLES)
    # The mean's interval is never narrower than Student's on either side.
    least_half_width = critical_value * deviations.std(axis=1) if statistic == "mean" else 0
    low = estimate + np.minimum(deviations[:, tail_count], -least_half_width)
    high = estimate + np.maximum(deviations[:, -1 - tail_count], least_half_width)
    return estimate, low, high


def row_means(scores: np.ndarray) -> np.ndarray:
    """Each row's mean, with the same rounding error as `interval` gives it."""
    means, _, _ = _summarise_rows(scores, lambda sorted_scores: [_statistic(sorted_scores, "mean")] * 3)
    return means


def interval(scores: np.ndarray, statistic: str = "mean", seed: int = 0, bounds: np.ndarray = UNBOUNDED) -> Interval:
    """The statistic of each row and its 95% interval. `bounds` are the least and the most that each can be."""
    if statistic not in STATISTICS:
        raise unknown("statistic", statistic, STATISTICS)
    centre, low, high = _summarise_rows(scores, lambda sorted_scores: _bootstrap(sorted_scores, statistic, seed))
    if statistic == "mean":
        low, high = _binomial_where_two_valued(scores, low, high)
    low, high = _clip_interval(scores, low, high, bounds)
    return centre, low, high


def _summarise_rows(scores: np.ndarray, summarise: Callable[[np.ndarray], Sequence[np.ndarray]]) -> np.ndarray:
    """Three numbers for each row, [3, row]. `summarise` gets sorted rows with equally many scores, and no NaN."""
    sorted_scores = np.sort(scores.astype(float), axis=1)  # NaN sorts last.
    counts = np.sum(~np.isnan(scores), axis=1)
    result = np.full((3, len(scores)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        rows = np.flatnonzero(counts == count)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            block = rows[start : start + _ROWS_AT_ONCE]
            result[:, block] = summarise(sorted_scores[block, :count])
    return result


def _range_and_count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along axis 1, ignoring NaN: the least, the most, and the number of values."""
    return np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1), np.sum(~np.isnan(values), axis=1)


def all_agree(values: np.ndarray) -> np.ndarray:
    """Whether each row has several values, which differ by no more than rounding."""
    least, most, count = _range_and_count(values)
    return (count > 1) & (most - least <= ROUNDING * np.abs(most))


def is_two_valued(values: np.ndarray) -> np.ndarray:
    """Whether each row is of successes and failures. Few seeds may have two values by chance, so then only 0 and 1."""
    least, most, count = _range_and_count(values)
    tolerance = ROUNDING * np.maximum(np.abs(least), np.abs(most))
    failures = np.sum(values <= (least + tolerance)[:, None], axis=1)
    successes = np.sum(values >= (most - tolerance)[:, None], axis=1)
    is_zero_or_one = (least == 0) & (most == 1)
    return (failures + successes == count) & ((count >= _ENOUGH_SEEDS) | is_zero_or_one)


def binomial_interval(mean: Any, count: Any, least: Any, most: Any) -> tuple[Any, Any]:
    """The Clopper-Pearson 95% interval for the mean of `count` values that are each `least` or `most`.

    The arguments are numbers, or arrays of one shape.
    """
    successes = count * np.clip((mean - least) / (most - least), 0, 1)
    low = np.nan_to_num(scipy.special.betaincinv(successes, count - successes + 1, 0.025), nan=0)
    high = np.nan_to_num(scipy.special.betaincinv(successes + 1, count - successes, 0.975), nan=1)
    return least + (most - least) * low, least + (most - least) * high


def _binomial_where_two_valued(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give rows of successes and failures the exact interval: the others are too narrow when one outcome is rare."""
    rows = is_two_valued(values)
    least, most, count = _range_and_count(values[rows])
    mean, _, _ = mean_and_error(values[rows])
    low, high = low.copy(), high.copy()
    low[rows], high[rows] = binomial_interval(mean, count, least, most)
    return low, high


def possible_means(values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The limits of each row's interval: the range of its values, or with few of them `bounds`.

    Among 8 seeds, the mean of a symmetric distribution lies outside their range less than once in a hundred.
    """
    least, most, count = _range_and_count(values)
    has_few_seeds = count < _ENOUGH_SEEDS
    lower_limit = np.where(has_few_seeds, np.fmin(least, bounds[..., 0]), least)
    upper_limit = np.where(has_few_seeds, np.fmax(most, bounds[..., 1]), most)
    return lower_limit, upper_limit


def needs_bounds(seeds: int) -> bool:
    """Whether intervals over this many seeds depend on `bounds`."""
    return 1 < seeds < _ENOUGH_SEEDS


def _clip_interval(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Clip to the possible means. Seeds that all agree do not show how much others might differ, so they get NaN."""
    least, most = possible_means(values, bounds)
    agree = all_agree(values)
    return np.where(agree, np.nan, np.maximum(low, least)), np.where(agree, np.nan, np.minimum(high, most))


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along axis 1, ignoring NaN: the mean, its standard error, and the number of values."""
    present = ~np.isnan(values)
    count = present.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.sum(values, axis=1, dtype=float, where=present) / count
        variance = np.sum((values - np.expand_dims(mean, 1)) ** 2, axis=1, where=present) / (count - 1)
        return mean, np.sqrt(variance / count), count


def band(values: np.ndarray, bounds: np.ndarray = UNBOUNDED) -> Interval:
    """For curves, [row, seed, report], which have too many points to resample: means, and Student's 95% intervals."""
    rows, seeds, reports = values.shape
    points = values.transpose(0, 2, 1).reshape(-1, seeds)
    mean, error, count = mean_and_error(points)
    half_width = scipy.special.stdtrit(count - 1, 0.975) * error
    low, high = _binomial_where_two_valued(points, mean - half_width, mean + half_width)
    point_bounds = np.broadcast_to(bounds, (rows, 2)).repeat(reports, axis=0)
    low, high = _clip_interval(points, low, high, point_bounds)
    return mean.reshape(rows, reports), low.reshape(rows, reports), high.reshape(rows, reports)


def median_cost(costs: np.ndarray, diverged: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """Each row's median cost over its finished runs, with a diverged run counted as infinitely costly."""
    costs = np.where(diverged, np.inf, costs)
    sorted_costs = np.sort(np.where(finished, costs, np.nan).astype(float), axis=1)
    count = finished.sum(axis=1)
    rows = np.arange(len(sorted_costs))
    return (sorted_costs[rows, (count - 1) // 2] + sorted_costs[rows, count // 2]) / 2


def chance_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a run of the first scores more than a run of the second, counting a tie as half."""
    first = first[~np.isnan(first)]
    second = np.sort(second[~np.isnan(second)])
    if not (len(first) and len(second)):
        return np.nan
    wins = np.searchsorted(second, first, "left")
    wins_and_ties = np.searchsorted(second, first, "right")
    return float(np.mean(wins + wins_and_ties) / 2 / len(second))
