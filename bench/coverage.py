"""How often the 95% intervals cover the truth, in simulated studies. Run `python -m bench.coverage`."""

import itertools
from collections.abc import Callable

import numpy as np

from jaxrl.study import statistics
from jaxrl.study.selection import Comparison

SEEDS = 8, 16, 64
_STUDIES = 1000
_ROWS = 20_000
_rng = np.random.default_rng(0)
# From the rows and the seeds: each row's true mean, and the scores.
Source = Callable[[int, int], tuple[np.ndarray, np.ndarray]]


def _normal(spread: float, correlation: float) -> Source:
    """`spread` is that of the true means, in standard errors. `correlation` is between rows on one seed."""

    def draw(rows: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
        means = spread * _rng.normal(size=rows) / seeds**0.5
        noise = correlation**0.5 * _rng.normal(size=seeds) + (1 - correlation) ** 0.5 * _rng.normal(size=(rows, seeds))
        return means, means[:, None] + noise

    return draw


def _successes(rate: float) -> Source:
    return lambda rows, seeds: (np.full(rows, rate), 1.0 * (_rng.random((rows, seeds)) < rate))


def _covered(truth: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """In percent of the intervals that are given."""
    return 100 * float(np.mean(((low <= truth) & (truth <= high))[np.isfinite(low)]))


def _of_rows(source: Source, seeds: int) -> float:
    truth, scores = source(_ROWS, seeds)
    return _covered(truth, *statistics.interval(scores)[1:])


def _of_winners(source: Source, rows: int, seeds: int) -> float:
    found = []
    for _ in range(_STUDIES):
        truth, scores = source(rows, seeds)
        comparison = Comparison.within_task(scores, np.zeros(scores.shape, bool), np.arange(rows))
        _, low, high = comparison.winners_return(scores, np.tile(statistics.UNBOUNDED, (rows, 1)))
        found.append((truth[comparison.winner()], low, high))
    return _covered(*np.array(found).T)


def main() -> None:
    normal = [_normal(*case) for case in [(0, 0), (2, 0), (10, 0), (0, 0.8), (1, 0.8)]]
    binary = list(map(_successes, [0.5, 0.7, 0.85, 0.95]))
    print(f"| Scores | Interval | {' | '.join(f'{seeds} seeds' for seeds in SEEDS)} |\n|---|---|--:|--:|--:|")
    for name, alone, sources in ("normal", normal[:1], normal), ("success or failure", binary, binary):
        of_rows = [[_of_rows(source, seeds) for source in alone] for seeds in SEEDS]
        cases = list(itertools.product(sources, (2, 32)))
        of_winners = [[_of_winners(*case, seeds) for case in cases] for seeds in SEEDS]
        for kind, shares in ("a row's", of_rows), ("the winner's", of_winners):
            cells = (" to ".join(dict.fromkeys([f"{min(each):.1f}", f"{max(each):.1f}"])) for each in shares)
            print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
