"""How well the agents for games play, with their defaults. A study's two seeds share one core."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxrl as rl
from bench import judges
from bench.timing import Row, timed

_SEEDS = 2


def _trained(agent: str, game: str, steps: int) -> tuple[list[rl.Policy], str]:
    """Each seed's policy, and what the training was."""
    seconds, study = timed(lambda: rl.sweep(agent, game, seeds=_SEEDS, steps=steps, progress=False))
    return [study.run_at(0, seed).policy for seed in range(_SEEDS)], f"{steps:,} moves in {seconds:.0f} s"


def _row(work: str, unit: str, by_seed: Any, training: str) -> Row:
    check = f"seeds {min(by_seed):.3g} to {max(by_seed):.3g}; {training}"
    return Row(work, _SEEDS, unit, float(np.mean(by_seed)), check=check)


def _scores(game: str, policies: list[rl.Policy], opponent: Any, games: int) -> list[float]:
    return [100 * rl.match(game, [policy, opponent], games=games).summary["score"][0] for policy in policies]


def td_gammon() -> Iterator[Row]:
    policies, training = _trained("td-gammon", "backgammon", 3_200_000)
    points = np.array([judges.against_pubeval(policy, 1000) for policy in policies])
    yield _row("`td-gammon` against pubeval", "% won", 100 * np.mean(points > 0, axis=1), training)
    yield _row("the same", "points a game", points.mean(axis=1), training)


def samuel() -> Iterator[Row]:
    policies, training = _trained("samuel", "checkers", 60_000)
    untrained = rl.sweep(
        rl.agent("samuel", learning_rate=0), "checkers", seeds=1, steps=1024, reports=1, progress=False
    )
    yield _row(
        "`samuel` against its starting weights", "% score", _scores("checkers", policies, untrained, 200), training
    )
    yield _row(
        "`samuel` against a count of material", "% score", _scores("checkers", policies, "minimax", 200), training
    )


def tic_tac_toe() -> Iterator[Row]:
    seconds, study = timed(lambda: rl.sweep("alphazero", "tic-tac-toe", seeds=_SEEDS, steps=100_000, progress=False))
    by_seed = study.curves["exploitability"][0, :, -1]
    yield _row("`alphazero` at tic-tac-toe", "exploitability", by_seed, f"100,000 moves in {seconds:.0f} s")


def connect_four() -> Iterator[Row]:
    policies, training = _trained("alphazero", "connect-four", 1_000_000)
    scores = _scores("connect-four", policies, "minimax:5", 200)
    yield _row("`alphazero` at Connect Four, against `minimax:5`", "% score", scores, training)
    yield _row("its mistakes", "% of moves", list(map(judges.connect_four_mistakes, policies)), training)
    yield Row("those of `minimax:5`", 1, "% of moves", judges.connect_four_mistakes("minimax:5"))


def go() -> Iterator[Row]:
    policies, training = _trained("alphazero", "pgx:go_5x5", 30_000)
    scores = _scores("pgx:go_5x5", policies, "random", 200)
    yield _row("`alphazero` at 5×5 Go, against `random`", "% won", scores, training)
