"""Scoring a search's winner. Every seed of the search guided the choice, so the winner is run again on new ones."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jaxrl.study.results import FreshRuns, Results
from jaxrl.study.sweep import SEEDS

AnyResults = TypeVar("AnyResults", bound=Results)


def unused_seeds(used: Sequence[int], count: int) -> np.ndarray:
    """The next after the highest."""
    seeds = np.asarray(used, np.int64)
    following = (seeds.max() + 1 + np.arange(count + len(seeds))) % SEEDS
    return following[~np.isin(following, seeds)][:count]


def winner_of(study: Results) -> int | None:
    """The best of all the rows, or None if none has a score."""
    return study.comparison_within_task(np.arange(len(study.places))).winner()


def with_fresh_runs(study: AnyResults, row: int, fresh: Results) -> AnyResults:
    """`fresh` is the study of that row alone, on unused seeds and with the same objective."""
    ranked = fresh.objective_scores
    objectives = {} if ranked is fresh.returns else {ranked.objective.name: ranked.values[0]}
    seeds = np.asarray(fresh.run_options.seeds, np.int64)
    return dataclasses.replace(study, fresh_runs=FreshRuns(row, seeds, fresh.scores[0], objectives))
