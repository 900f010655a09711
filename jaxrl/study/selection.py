"""Choosing the best configuration, and scoring it without the luck that got it chosen."""

import dataclasses

import numpy as np
from scipy import special

from jaxrl.study import statistics

_FOLDS, _PARTITIONS, _MOST_BLOCKS = 4, 50, 64
_MEANS_AT_ONCE = 2**23


def ranking(scores: np.ndarray, diverged: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """The configurations, by their places within their tasks: every task's best, then every second best, and so on.

    A place goes by fewest diverged runs and then by best score, with those that have no score last.
    """
    by_task = np.lexsort((-scores, diverged, ~np.isfinite(scores), tasks))
    places = np.arange(len(tasks)) - np.searchsorted(tasks[by_task], tasks[by_task])
    return by_task[np.argsort(places, kind="stable")]


def best_and_tied(
    scores: np.ndarray, estimates: np.ndarray, diverged: np.ndarray, tasks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each configuration is its task's best, and whether it may be as good.

    That is a paired test over the seeds, at 5% over all of a task's comparisons.
    """
    sizes = np.bincount(tasks)
    leaders = ranking(estimates, diverged, tasks)[: len(sizes)][tasks]
    is_best = (leaders == np.arange(len(tasks))) & np.isfinite(estimates)
    behind, error, count = statistics.mean_and_error(scores[leaders] - scores)
    margin = special.stdtrit(count - 1, 1 - 0.05 / np.maximum(sizes[tasks] - 1, 1)) * error
    return is_best, (count > 0) & ~(behind > margin + statistics.ROUNDING * np.abs(estimates))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Candidates that are compared on the same seeds.

    Attributes:
        merits: what they are compared by, [candidate, seed].
        diverged: how many runs diverged, [candidate, seed].
        rows: the row of the table that stands for each, [candidate].
    """

    merits: np.ndarray
    diverged: np.ndarray
    rows: np.ndarray

    @classmethod
    def within_task(cls, scores: np.ndarray, diverged: np.ndarray, rows: np.ndarray) -> "Comparison":
        return cls(scores[rows], diverged[rows], rows)

    @classmethod
    def across_tasks(
        cls, scores: np.ndarray, diverged: np.ndarray, tasks: np.ndarray, settings: np.ndarray
    ) -> "Comparison":
        """Of the settings that have a score in the most tasks. Each stands for its first row.

        A merit is the mean over the tasks of the score, scaled so that each task's runs go from 0 to 1.
        """
        lowest, highest = np.full((2, tasks.max() + 1), np.nan)
        np.fmin.at(lowest, tasks, np.fmin.reduce(scores, axis=1))
        np.fmax.at(highest, tasks, np.fmax.reduce(scores, axis=1))
        spread = highest - lowest
        differs = spread > statistics.ROUNDING * np.abs(highest)
        scaled = (scores - lowest[tasks, None]) / np.where(differs, spread, np.inf)[tasks, None]
        totals, counts, failures = np.zeros((3, settings.max() + 1, scores.shape[1]))
        for sums, terms in (totals, np.nan_to_num(scaled)), (counts, ~np.isnan(scaled)), (failures, diverged):
            np.add.at(sums, settings, terms)
        scored_pairs = np.unique(np.column_stack([settings, tasks])[~np.isnan(scores).all(axis=1)], axis=0)
        coverage = np.bincount(scored_pairs[:, 0], minlength=len(totals))
        kept = coverage == coverage.max()
        merits = np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)
        scored_first = np.argsort(np.isnan(scores).all(axis=1), kind="stable")
        rows = scored_first[np.unique(settings[scored_first], return_index=True)[1]]
        return cls(merits[kept], failures[kept], rows[kept])

    def winner(self) -> int | None:
        """Its row, or None if no candidate has a score."""
        merits = statistics.estimate(self.merits)
        best = ranking(merits, self.diverged.sum(axis=1), np.zeros(len(merits), int))[0]
        return int(self.rows[best]) if np.isfinite(merits[best]) else None

    def winners_return(self, scores: np.ndarray, bounds: np.ndarray) -> tuple[float, float, float]:
        """The mean score that the winner can be expected to have, and a 95% interval for it.

        Many times over, a quarter of the seeds is scored on the candidate that wins on the rest. The interval is that
        of the candidates so chosen, widened by the variance that comes from choosing. If they are always the same one,
        both are its row's.
        """
        winner, seeds = self.winner(), scores.shape[1]
        if winner is None or (seeds == 1 and len(self.rows) > 1):
            return np.nan, np.nan, np.nan
        held_out, chosen = self._splits()
        rows, which = np.unique(chosen, return_inverse=True)
        totals, counts = (np.sum(_blocks(each)[which] * held_out) for each in _totals_and_counts(scores[rows]))
        if not counts:
            return np.nan, np.nan, np.nan
        estimate, shares = totals / counts, np.bincount(which) / len(which)
        low, high = _interval(estimate, scores[rows], shares, scores[winner], bounds[rows])
        return float(estimate), float(low), float(high)

    def _splits(self) -> tuple[np.ndarray, np.ndarray]:
        """The blocks of seeds that each split holds out, [split, block], and the row that wins without them."""
        totals, counts = map(_blocks, _totals_and_counts(self.merits))
        failures, blocks = _blocks(self.diverged), totals.shape[1]
        folds = min(_FOLDS, blocks)
        rng = np.random.default_rng(0)
        partitions = rng.permuted(np.tile(np.arange(blocks) % folds, (_PARTITIONS, 1)), axis=1)
        held_out = (partitions[:, None] == np.arange(folds)[:, None]).reshape(-1, blocks)

        def winners(kept: np.ndarray) -> np.ndarray:
            """Ties are broken at random."""
            scored = counts @ kept.T
            failed = np.where(scored > 0, failures @ kept.T, np.inf)
            means = totals @ kept.T / np.maximum(scored, 1)
            means = np.where(failed == failed.min(axis=0), means, -np.inf)
            return np.argmax((means == means.max(axis=0)) * (1 + rng.random(means.shape)), axis=0)

        pieces = np.array_split(1.0 - held_out, min(len(held_out), 1 + len(held_out) * len(totals) // _MEANS_AT_ONCE))
        return held_out, self.rows[np.concatenate(list(map(winners, pieces)))]


def _interval(
    estimate: float, chosen: np.ndarray, shares: np.ndarray, winners: np.ndarray, bounds: np.ndarray
) -> tuple[float, float]:
    """From the scores of the candidates that were chosen, [candidate, seed], how often each was, and the winner's."""
    if statistics.all_agree(chosen.reshape(1, -1))[0]:
        return np.nan, np.nan
    _, error, count = statistics.mean_and_error(chosen - winners)
    from_choosing = shares @ np.nan_to_num(special.stdtrit(count - 1, 0.975) * error) ** 2 / 2
    if statistics.is_two_valued(chosen).any() and statistics.is_two_valued(chosen.reshape(1, -1))[0]:
        # As in the other case, the variance doubles if the choice always falls on another than the winner.
        seeds = np.sum(~np.isnan(winners)) / (1 + shares @ (error > 0))
        return statistics.binomial_interval(estimate, seeds, np.nanmin(chosen), np.nanmax(chosen))
    means, low, high = statistics.interval(chosen, bounds=bounds)
    known = np.isfinite(low)
    if not known.any():
        return np.nan, np.nan
    below, above = (np.average((end - means)[known] ** 2, weights=shares[known]) for end in (low, high))
    least, most = statistics.possible_means(chosen, bounds)
    return (
        max(estimate - np.sqrt(below + from_choosing), np.nanmin(least)),
        min(estimate + np.sqrt(above + from_choosing), np.nanmax(most)),
    )


def _totals_and_counts(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.nan_to_num(scores), ~np.isnan(scores)


def _blocks(values: np.ndarray) -> np.ndarray:
    """Sums over runs of consecutive seeds, [row, block], so that a million seeds cost no more than a few."""
    seeds = values.shape[1]
    blocks = min(seeds, _MOST_BLOCKS)
    return np.add.reduceat(values, np.arange(blocks) * seeds // blocks, axis=1, dtype=float)
