"""Summaries over seeds. Arrays are [configuration, seed], with NaN for a run that has no value."""

import numpy as np
from scipy import special


def mean_interval(values: np.ndarray, axis: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and Student's 95% interval for it. One value gives no interval."""
    present = ~np.isnan(values)
    count = present.sum(axis)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.sum(values, axis, float, where=present) / count
        variance = np.sum((values - np.expand_dims(mean, axis)) ** 2, axis, where=present) / (count - 1)
        half_width = special.stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
    return mean, mean - half_width, mean + half_width


def median_cost(costs: np.ndarray, diverged: np.ndarray) -> np.ndarray:
    """The median of something better low, with each diverged run counted as infinitely bad."""
    return np.median(np.where(diverged, np.inf, costs), axis=1).astype(float)


def winner(scores: np.ndarray, diverged: np.ndarray) -> int | None:
    """The configuration with the fewest diverged runs, and of those the best score. None if no run finished."""
    candidates = np.flatnonzero(np.isfinite(scores))
    return int(candidates[np.lexsort((-scores[candidates], diverged[candidates]))[0]]) if len(candidates) else None
