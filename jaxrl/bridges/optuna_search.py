"""Adaptive search through Optuna, a batch of trials at a time."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.engine import identity
from jaxrl.engine.results import blank
from jaxrl.study import tasks
from jaxrl.study.results import FreshRuns, Results
from jaxrl.study.sampling import Range
from jaxrl.study.selection import Comparison
from jaxrl.study.space import Axis, SearchSpace, listed
from jaxrl.study.sweep import SEEDS


def _suggested(trial: Any, name: str, given: Any) -> Any:
    if isinstance(given, Range):
        return (trial.suggest_int if given.whole else trial.suggest_float)(name, given.low, given.high, log=given.log)
    options = listed(name, given)
    return options[trial.suggest_categorical(name, range(len(options)))]


def _told(advisor: Any, trial: Any, score: float) -> bool:
    """Whether the sampler has more to try. One that has none says so by a call that works only inside `optimize`."""
    try:
        advisor.tell(trial, score)
    except RuntimeError as error:
        if "Study.stop" not in str(error):
            raise
        return False
    return True


def search(run: Callable[..., Results], ranges: Mapping[str, Any], trials: int, batch: int, sampler: Any) -> Results:
    """`run` sweeps a space, and may be given other `seeds`."""
    with missing_extra("optuna"):
        import optuna

    if not ranges:
        raise InputError("A search needs at least one field.")
    verbosity, parts = optuna.logging.get_verbosity(), list[Results]()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        advisor = optuna.create_study(
            direction="maximize", sampler=sampler or optuna.samplers.TPESampler(seed=0, constant_liar=True)
        )
        for first in range(0, trials, batch):
            asked = [advisor.ask() for _ in range(min(batch, trials - first))]
            columns = {name: [_suggested(trial, name, given) for trial in asked] for name, given in ranges.items()}
            parts.append(run(SearchSpace((Axis("trial", columns),))))
            if not parts[-1].complete:
                return _joined(parts)
            # A failed trial would be forgotten, and its region tried again.
            scores = np.where(parts[-1].summary["diverged"] > 0, -np.inf, parts[-1].summary["return"])
            goes_on = [_told(advisor, trial, score) for trial, score in zip(asked, scores.tolist(), strict=True)]
            if not all(goes_on):
                break
    finally:
        optuna.logging.set_verbosity(verbosity)
    return _with_fresh_runs(_joined(parts), run, parts[0].scores.size)


def _with_fresh_runs(study: Results, run: Callable[..., Results], count: int) -> Results:
    """Every seed guided the search, so the winner is run on new ones: the next after the highest.

    `count` is the runs of one batch, so that the same compiled program serves.
    """
    row = Comparison.within_task(study.scores, study.diverged, np.arange(len(study.places))).winner()
    if row is None:
        return study
    used = np.asarray(study.run_options.seeds, np.int64)
    following = (used.max() + 1 + np.arange(count + len(used))) % SEEDS
    seeds = following[~np.isin(following, used)][:count]
    return dataclasses.replace(
        study, fresh_runs=FreshRuns(row, seeds, run(study.plan.space.only(row), seeds=seeds).scores[0])
    )


def _joined(parts: Sequence[Results]) -> Results:

    def stacked(mappings: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        examples = {name: array for mapping in mappings for name, array in mapping.items()}
        return {
            name: np.concatenate(
                [
                    each.get(name, blank(like, (len(part.places), *like.shape[1:]), name))
                    for each, part in zip(mappings, parts, strict=True)
                ]
            )
            for name, like in examples.items()
        }

    offsets = np.cumsum([0, *(len(part.learned) for part in parts)])
    columns = [part.plan.space.columns() for part in parts]
    space = SearchSpace(
        (Axis("trial", {name: [value for each in columns for value in each[name]] for name in columns[0]}),)
    )
    code = {
        str(offset + int(group)): hashes
        for part, offset in zip(parts, offsets, strict=False)
        for group, hashes in part.plan.code.items()
    }
    labels = {name: [value for part in parts for value in part.summary[name]] for name in columns[0]}
    plan = dataclasses.replace(parts[0].plan, space=space, labels=SearchSpace((Axis("trial", labels),)), code=code)
    return Results(
        plan,
        stacked([part.curves for part in parts]),
        stacked([part.finals for part in parts]),
        [backend for part in parts for backend in part.backends],
        np.concatenate([part.places + np.array([offset, 0]) for part, offset in zip(parts, offsets, strict=False)]),
        [leaves for part in parts for leaves in part.learned],
        tasks.find(plan.base, space, identity.of_environment),
        np.concatenate([part.bounds for part in parts]),
    )
