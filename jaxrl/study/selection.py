"""Choosing the best configuration, and estimating its score without selection bias.

Scores and `diverged` are [configuration, seed] unless stated. A task is an environment with its fields. `tasks` gives
each configuration's, numbered from 0, and only scores on the same task can be compared directly. A higher score is
better, and `diverged` includes any run that has no finite score.
"""

import dataclasses

import numpy as np
import scipy  # It loads `scipy.special` at the first use, which commands that only plan never make.

from jaxrl.study import statistics

# Cross-validation over the seeds is repeated with this many random partitions into folds.
_FOLDS = 4
_PARTITIONS = 50
# Seeds are held out in blocks, so that a million seeds cost no more than this many.
_MAX_SEED_BLOCKS = 64
# Limits the memory of the means for every candidate in every split.
_MEANS_AT_ONCE = 2**23


def ranking(
    scores: np.ndarray, diverged: np.ndarray, tasks: np.ndarray, tie_breaks: np.ndarray | None = None
) -> np.ndarray:
    """The configurations, by their ranks within their tasks: every task's best, then every second best, and so on.

    Rank goes by fewest diverged runs, then by best score, and then by the highest of any `tie_breaks`. Those that have
    no score come last. Here all the arguments are [configuration].
    """
    last_keys = [] if tie_breaks is None else [-tie_breaks]
    by_task = np.lexsort([*last_keys, -scores, diverged, ~np.isfinite(scores), tasks])
    task_starts = np.searchsorted(tasks[by_task], tasks[by_task])
    ranks = np.arange(len(tasks)) - task_starts
    return by_task[np.argsort(ranks, kind="stable")]


def best_and_tied(
    scores: np.ndarray,
    estimates: np.ndarray,
    diverged: np.ndarray,
    tasks: np.ndarray,
    tie_breaks: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each configuration is its task's best, and whether it may be as good.

    That is a one-sided paired t-test over the seeds, at 5% with Bonferroni's correction for a task's comparisons.
    `estimates`, `diverged` and `tie_breaks` are [configuration].
    """
    task_sizes = np.bincount(tasks)
    best_of_task = ranking(estimates, diverged, tasks, tie_breaks)[: len(task_sizes)]
    best_rows = best_of_task[tasks]
    is_best = (best_rows == np.arange(len(tasks))) & np.isfinite(estimates)
    shortfall, error, count = statistics.mean_and_error(scores[best_rows] - scores)
    comparisons = np.maximum(task_sizes[tasks] - 1, 1)
    margin = scipy.special.stdtrit(count - 1, 1 - 0.05 / comparisons) * error
    is_worse = shortfall > margin + statistics.ROUNDING * np.abs(estimates)
    return is_best, (count > 0) & ~is_worse


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Candidates that are compared on the same seeds.

    Attributes:
        selection_scores: what the winner is chosen by, [candidate, seed]. Across tasks these are normalised.
        diverged: how many runs diverged, [candidate, seed].
        rows: the configuration that stands for each, [candidate].
        tie_breaks: of candidates with equal scores, the one with the highest of these wins, [candidate].
    """

    selection_scores: np.ndarray
    diverged: np.ndarray
    rows: np.ndarray
    tie_breaks: np.ndarray | None = None

    @classmethod
    def within_task(cls, scores: np.ndarray, diverged: np.ndarray, rows: np.ndarray) -> "Comparison":
        """Of the configurations `rows`, by their scores."""
        return cls(scores[rows], diverged[rows], rows)

    @classmethod
    def across_tasks(
        cls,
        scores: np.ndarray,
        diverged: np.ndarray,
        tasks: np.ndarray,
        settings: np.ndarray,
        tie_breaks: np.ndarray | None = None,
    ) -> "Comparison":
        """Of hyperparameter settings, by the mean of their normalised scores over the tasks.

        `settings` numbers each configuration's. The candidates are those that have a score in the most tasks, and each
        is represented by its first configuration with a score.
        """
        normalised = _normalise_within_tasks(scores, tasks)
        totals = _sum_by_setting(np.nan_to_num(normalised), settings)
        counts = _sum_by_setting(~np.isnan(normalised), settings)
        means = np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)
        divergences = _sum_by_setting(diverged, settings)

        has_no_score = np.isnan(scores).all(axis=1)
        scored_settings, _ = np.unique(np.column_stack([settings, tasks])[~has_no_score], axis=0).T
        tasks_scored = np.bincount(scored_settings, minlength=len(totals))
        is_candidate = tasks_scored == tasks_scored.max()

        scored_first = np.argsort(has_no_score, kind="stable")
        _, first_of_setting = np.unique(settings[scored_first], return_index=True)
        rows = scored_first[first_of_setting]
        if tie_breaks is not None:
            by_task = np.nan_to_num(_normalise_within_tasks(tie_breaks[:, None], tasks))
            tie_breaks = _sum_by_setting(by_task, settings)[is_candidate, 0]
        return cls(means[is_candidate], divergences[is_candidate], rows[is_candidate], tie_breaks)

    def winner(self) -> int | None:
        """The best candidate's row, or None if no candidate has a score."""
        means = statistics.row_means(self.selection_scores)
        best = ranking(means, self.diverged.sum(axis=1), np.zeros(len(means), int), self.tie_breaks)[0]
        return int(self.rows[best]) if np.isfinite(means[best]) else None

    def winners_return(self, scores: np.ndarray, bounds: np.ndarray) -> tuple[float, float, float]:
        """The mean score that the winner can be expected to have, and a 95% interval for it, by cross-validation.

        Many times over, a quarter of the seeds is scored on the candidate that wins on the rest. The interval is that
        of the candidates so chosen, widened by the variance that comes from choosing. If they are always the same one,
        both are its row's. `bounds` are the least and the most that each mean can be, [configuration, 2].
        """
        winner = self.winner()
        seeds = scores.shape[1]
        if winner is None or (seeds == 1 and len(self.rows) > 1):
            return np.nan, np.nan, np.nan
        held_out, split_winners = self._cross_validate()
        chosen_rows, choice_of_split = np.unique(split_winners, return_inverse=True)
        block_totals, block_counts = _block_totals_and_counts(scores[chosen_rows])
        total = np.sum(block_totals[choice_of_split] * held_out)
        count = np.sum(block_counts[choice_of_split] * held_out)
        if not count:
            return np.nan, np.nan, np.nan
        estimate = total / count
        frequencies = np.bincount(choice_of_split) / len(choice_of_split)
        low, high = _winners_interval(estimate, scores[chosen_rows], frequencies, scores[winner], bounds[chosen_rows])
        return float(estimate), float(low), float(high)

    def _cross_validate(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each split holds out each block of seeds, [split, block], and the row that wins without them."""
        totals, counts = _block_totals_and_counts(self.selection_scores)
        divergences = _block_sums(self.diverged)
        candidates, blocks = totals.shape
        folds = min(_FOLDS, blocks)
        rng = np.random.default_rng(0)
        fold_of_block = rng.permuted(np.tile(np.arange(blocks) % folds, (_PARTITIONS, 1)), axis=1)
        held_out = (fold_of_block[:, None] == np.arange(folds)[:, None]).reshape(-1, blocks)

        def winners(included: np.ndarray) -> np.ndarray:
            """For each split, the best candidate on its included blocks. Ties are broken at random."""
            scored_runs = counts @ included.T  # [candidate, split]
            diverged_runs = np.where(scored_runs > 0, divergences @ included.T, np.inf)
            means = totals @ included.T / np.maximum(scored_runs, 1)
            means = np.where(diverged_runs == diverged_runs.min(axis=0), means, -np.inf)
            is_best = means == means.max(axis=0)
            return np.argmax(is_best * (1 + rng.random(means.shape)), axis=0)

        splits = len(held_out)
        piece_count = min(splits, 1 + splits * candidates // _MEANS_AT_ONCE)
        pieces = np.array_split(1.0 - held_out, piece_count)
        return held_out, self.rows[np.concatenate([winners(included) for included in pieces])]


def _normalise_within_tasks(scores: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """(score − lowest) / (highest − lowest) over each task's runs, or 0 where they all score the same."""
    lowest, highest = np.full((2, tasks.max() + 1), np.nan)
    np.fmin.at(lowest, tasks, np.fmin.reduce(scores, axis=1))
    np.fmax.at(highest, tasks, np.fmax.reduce(scores, axis=1))
    spread = highest - lowest
    scores_differ = spread > statistics.ROUNDING * np.abs(highest)
    return (scores - lowest[tasks, None]) / np.where(scores_differ, spread, np.inf)[tasks, None]


def _sum_by_setting(values: np.ndarray, settings: np.ndarray) -> np.ndarray:
    """From [configuration, seed] to [setting, seed]."""
    sums = np.zeros((settings.max() + 1, values.shape[1]))
    np.add.at(sums, settings, values)
    return sums


def _winners_interval(
    estimate: float, chosen_scores: np.ndarray, frequencies: np.ndarray, winner_scores: np.ndarray, bounds: np.ndarray
) -> tuple[float, float]:
    """The 95% interval round a cross-validated estimate.

    Args:
        chosen_scores: of the candidates that won in some split, [candidate, seed].
        frequencies: the share of the splits that each won, [candidate].
        winner_scores: of the candidate that wins on all the seeds, [seed].
        bounds: the least and the most that each one's mean can be, [candidate, 2].
    """
    pooled_scores = chosen_scores.reshape(1, -1)
    if statistics.all_agree(pooled_scores)[0]:
        return np.nan, np.nan
    _, difference_error, count = statistics.mean_and_error(chosen_scores - winner_scores)
    if statistics.is_two_valued(chosen_scores).any() and statistics.is_two_valued(pooled_scores)[0]:
        # As with the selection term below, the variance doubles if the splits never choose the overall winner.
        effective_seeds = np.sum(~np.isnan(winner_scores)) / (1 + frequencies @ (difference_error > 0))
        return statistics.binomial_interval(
            estimate, effective_seeds, np.nanmin(chosen_scores), np.nanmax(chosen_scores)
        )
    means, low, high = statistics.interval(chosen_scores, bounds=bounds)
    has_interval = np.isfinite(low)
    if not has_interval.any():
        return np.nan, np.nan
    # Half-widths add in squares, as standard deviations do.
    squared_below = np.average((low - means)[has_interval] ** 2, weights=frequencies[has_interval])
    squared_above = np.average((high - means)[has_interval] ** 2, weights=frequencies[has_interval])
    difference_half_width = np.nan_to_num(scipy.special.stdtrit(count - 1, 0.975) * difference_error)
    selection_term = frequencies @ difference_half_width**2 / 2
    least, most = statistics.possible_means(chosen_scores, bounds)
    return (
        max(estimate - np.sqrt(squared_below + selection_term), np.nanmin(least)),
        min(estimate + np.sqrt(squared_above + selection_term), np.nanmax(most)),
    )


def _block_totals_and_counts(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum and the number of the scores that are not NaN, each [row, block]."""
    return _block_sums(np.nan_to_num(scores)), _block_sums(~np.isnan(scores))


def _block_sums(values: np.ndarray) -> np.ndarray:
    """Sums over blocks of consecutive seeds: from [row, seed] to [row, block]."""
    seeds = values.shape[1]
    blocks = min(seeds, _MAX_SEED_BLOCKS)
    block_starts = np.arange(blocks) * seeds // blocks
    return np.add.reduceat(values, block_starts, axis=1, dtype=float)
