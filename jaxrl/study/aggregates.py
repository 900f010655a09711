"""Statistics over several tasks, as in Agarwal and others, "Deep RL at the Edge of the Statistical Precipice" (2021).

An agent's runs are an array of normalised scores for each task, [..., run], where any leading axes are resamples.
Tasks may have different numbers of runs, and each task counts equally. Intervals are 95% percentile intervals from a
stratified bootstrap, which resamples each task's runs apart and keeps the tasks fixed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # It loads `scipy.stats` at the first use.

from jaxrl.study.statistics import Interval

Runs = Sequence[np.ndarray]
# Beyond this many runs of each task, a subset is resampled and its spread is scaled down to match.
_MAX_RESAMPLED_RUNS = 1000
_SCORES_AT_ONCE = 2**21


def _task_means(runs: Runs) -> np.ndarray:
    return np.stack([scores.mean(axis=-1) for scores in runs], axis=-1)


def mean(runs: Runs) -> np.ndarray:
    """The mean of the tasks' means."""
    return _task_means(runs).mean(axis=-1)


def median(runs: Runs) -> np.ndarray:
    """The median of the tasks' means."""
    return np.median(_task_means(runs), axis=-1)


def interquartile_mean(runs: Runs) -> np.ndarray:
    """The mean of all n runs of all tasks, without the lowest ⌊n / 4⌋ and the highest ⌊n / 4⌋."""
    pooled = np.concatenate(runs, axis=-1)
    weights = np.concatenate([np.full(scores.shape[-1], 1 / scores.shape[-1] / len(runs)) for scores in runs])
    trimmed_share = len(weights) // 4 / len(weights)
    order = np.argsort(pooled, axis=-1)
    # In order, the runs' weights divide the range from 0 to 1. Each keeps the part that lies between the cuts.
    ends = np.clip(np.cumsum(weights[order], axis=-1), trimmed_share, 1 - trimmed_share)
    kept_weights = np.diff(ends, axis=-1, prepend=trimmed_share)
    return np.average(np.take_along_axis(pooled, order, axis=-1), axis=-1, weights=kept_weights)


def optimality_gap(runs: Runs) -> np.ndarray:
    """The mean of max(1 − score, 0)."""
    return mean([np.maximum(1 - scores, 0) for scores in runs])


AGGREGATES = {"iqm": interquartile_mean, "median": median, "mean": mean, "optimality_gap": optimality_gap}


def _chance_of_beating(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mann and Whitney's U, as a share of all pairs of runs."""
    count = first.shape[-1]
    ranks = scipy.stats.rankdata(np.concatenate([first, second], axis=-1), axis=-1)
    wins = ranks[..., :count].sum(axis=-1) - count * (count + 1) / 2
    return wins / (count * second.shape[-1])


def aggregates(runs: Runs, resamples: int, seed: int) -> Interval:
    """Each of `AGGREGATES`, in that order, [aggregate]."""
    return _bootstrap(runs, lambda each: np.stack([of(each) for of in AGGREGATES.values()]), resamples, seed)


def probability_of_improvement(first: Runs, second: Runs, resamples: int, seed: int) -> Interval:
    """The mean over the tasks of P(X > Y) + P(X = Y) / 2, for a run X of the first and a run Y of the second."""
    tasks = len(first)

    def probability(both: Runs) -> np.ndarray:
        return np.mean(list(map(_chance_of_beating, both[:tasks], both[tasks:])), axis=0)

    return _bootstrap([*first, *second], probability, resamples, seed)


def performance_profile(runs: Runs, thresholds: np.ndarray, resamples: int, seed: int) -> Interval:
    """The share of the runs that score above each threshold, [threshold]. The interval holds for each one alone."""
    ordered, places = np.unique(thresholds, return_inverse=True)
    rng = np.random.default_rng(seed)
    # A run counts only by the number of thresholds that it passes, so a task's resample is one multinomial draw.
    observed = np.zeros(len(ordered) + 1)
    resampled = np.zeros((resamples, len(ordered) + 1))
    for scores in runs:
        shares = np.bincount(np.searchsorted(ordered, scores), minlength=len(observed)) / len(scores)
        observed += shares / len(runs)
        resampled += rng.multinomial(len(scores), shares, resamples) / len(scores) / len(runs)

    def above_each_threshold(shares: np.ndarray) -> np.ndarray:
        return np.cumsum(shares[..., :0:-1], axis=-1)[..., ::-1][..., places]

    estimate = above_each_threshold(observed)
    if min(map(len, runs)) == 1:
        return estimate, estimate * np.nan, estimate * np.nan
    low, high = np.percentile(above_each_threshold(resampled), [2.5, 97.5], axis=0)
    return estimate, low, high


def _bootstrap(strata: Runs, statistic: Callable[[Runs], np.ndarray], resamples: int, seed: int) -> Interval:
    """A task with one run shows no spread, so then there is no interval."""
    estimate = statistic(strata)
    fewest_runs = min(map(len, strata))
    if fewest_runs == 1:
        return estimate, estimate * np.nan, estimate * np.nan
    rng = np.random.default_rng(seed)
    share = min(1, _MAX_RESAMPLED_RUNS / fewest_runs)
    subsets = [rng.choice(scores, round(share * len(scores)), replace=False) for scores in strata]
    batch = max(1, _SCORES_AT_ONCE // sum(map(len, subsets)))
    resampled = []
    for first in range(0, resamples, batch):
        count = min(batch, resamples - first)
        resampled.append(statistic([rng.choice(scores, (count, len(scores))) for scores in subsets]))
    ends = np.percentile(np.concatenate(resampled, axis=-1), [2.5, 97.5], axis=-1)
    low, high = ends if share == 1 else estimate + (ends - statistic(subsets)) * np.sqrt(share)
    return estimate, low, high
