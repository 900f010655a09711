"""Scores and Elo ratings, with 95% intervals, from the games of a round robin.

The two games that share an opening, one in each seat, count as one observation. The intervals come from the Bayesian
bootstrap, with one more observation that is lost for a player's lower bound and won for the upper. For wins and losses
alone, that is the interval of Clopper and Pearson, so a clean sweep does not look certain.
"""

from collections.abc import Mapping

import numpy as np

_DRAWS = 4000
_TAIL = 0.025
_POINTS_PER_NAT = 400 / np.log(10)
_NEWTON_STEPS = 30
# For two players, the first one's mean score in each pair of games.
PairScores = Mapping[tuple[int, int], np.ndarray]


def elo(scores: np.ndarray, games: int) -> np.ndarray:
    """The likeliest ratings, with a mean of 0, from mean scores [..., player, opponent] over so many games each.

    A lead of d points expects a score of 1 / (1 + 10^(−d/400)). Each pair is given one more game, a draw, which keeps
    the rating of an unbeaten player finite.
    """
    count = scores.shape[-1]
    is_pair = ~np.eye(count, dtype=bool)
    observed = np.where(is_pair, (games * scores + 0.5) / (games + 1), 0)
    ratings = np.zeros(scores.shape[:-1])
    for _ in range(_NEWTON_STEPS):
        expected = is_pair / (1 + np.exp(ratings[..., None, :] - ratings[..., None]))
        variances = expected * (1 - expected)
        # Adding a constant to all ratings changes nothing, so the matrix needs the last term to be invertible.
        curvature = variances.sum(axis=-1)[..., None] * np.eye(count) - variances + 1 / count
        gradient = (observed - expected).sum(axis=-1)
        ratings += np.clip(np.linalg.solve(curvature, gradient[..., None])[..., 0], -1, 1)
    return _POINTS_PER_NAT * (ratings - ratings.mean(axis=-1, keepdims=True))


def _mean_score(scores: np.ndarray) -> np.ndarray:
    return scores.sum(axis=-1) / (scores.shape[-1] - 1)


def _as_matrices(by_pair: Mapping[tuple[int, int], np.ndarray], count: int) -> np.ndarray:
    """From each pair's mean scores, [draw], to [draw, player, opponent]."""
    matrices = np.zeros((len(next(iter(by_pair.values()))), count, count))
    for (first, second), means in by_pair.items():
        matrices[:, first, second] = means
        matrices[:, second, first] = 1 - means
    return matrices


def _drawn_means(rng: np.random.Generator, scores: np.ndarray, added: list[float]) -> np.ndarray:
    values, counts = np.unique(np.append(scores, added), return_counts=True)
    return rng.dirichlet(counts, _DRAWS) @ values


def columns(pair_scores: PairScores, count: int) -> dict[str, np.ndarray]:
    """`score` and `elo`, each with `_low` and `_high`, [player]."""
    rng = np.random.default_rng(0)
    games = 2 * len(next(iter(pair_scores.values())))
    (observed,) = _as_matrices({pair: scores.mean(keepdims=True) for pair, scores in pair_scores.items()}, count)
    usual, with_loss, with_win = (
        _as_matrices({pair: _drawn_means(rng, scores, added) for pair, scores in pair_scores.items()}, count)
        for added in ([], [0.0], [1.0])
    )
    # The added observation is the earlier player's, so for the later one a loss is a win.
    is_earlier = np.arange(count)[:, None] < np.arange(count)[None]
    worse = np.where(is_earlier, with_loss, with_win)
    better = np.where(is_earlier, with_win, with_loss)

    def bounds(draws: np.ndarray, quantile: float) -> tuple[np.ndarray, np.ndarray]:
        ratings = []
        for player in range(count):
            scores = usual.copy()
            scores[:, :, player] = 1 - draws[:, player]
            scores[:, player] = draws[:, player]
            ratings.append(elo(scores, games)[:, player])
        return np.quantile(_mean_score(draws), quantile, axis=0), np.quantile(ratings, quantile, axis=1)

    score_low, elo_low = bounds(worse, _TAIL)
    score_high, elo_high = bounds(better, 1 - _TAIL)
    ratings = elo(observed, games)
    return {
        "score": _mean_score(observed),
        "score_low": score_low,
        "score_high": score_high,
        "elo": ratings,
        "elo_low": np.minimum(elo_low, ratings),
        "elo_high": np.maximum(elo_high, ratings),
    }
