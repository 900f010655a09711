"""Adaptive search through Optuna, a batch at a time. Here a trial is Optuna's word for one configuration tried."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.engine.results import Arrays, blank
from jaxrl.study import statistics, tasks
from jaxrl.study.fresh_runs import unused_seeds, winner_of, with_fresh_runs
from jaxrl.study.results import Results
from jaxrl.study.sampling import Range
from jaxrl.study.space import Axis, SearchSpace, listed


def _suggest(trial: Any, name: str, given: Any) -> Any:
    if isinstance(given, Range):
        return (trial.suggest_int if given.whole else trial.suggest_float)(name, given.low, given.high, log=given.log)
    options = listed(name, given)
    return options[trial.suggest_categorical(name, range(len(options)))]


def _tell(optuna_study: Any, trial: Any, score: float) -> bool:
    """Whether the sampler has more to try. One that has none says so by a call that works only inside `optimize`."""
    try:
        optuna_study.tell(trial, score)
    except RuntimeError as error:
        if "Study.stop" not in str(error):
            raise
        return False
    return True


def search(run: Callable[..., Results], ranges: Mapping[str, Any], trials: int, batch: int, sampler: Any) -> Results:
    """`run` sweeps a space, and may be given other `seeds`. The search follows the objective of its results."""
    with missing_extra("optuna"):
        import optuna

    if not ranges:
        raise InputError("A search needs at least one field.")
    parts: list[Results] = []
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        optuna_study = optuna.create_study(
            direction="maximize", sampler=sampler or optuna.samplers.TPESampler(seed=0, constant_liar=True)
        )
        for first in range(0, trials, batch):
            asked = [optuna_study.ask() for _ in range(min(batch, trials - first))]
            columns = {name: [_suggest(trial, name, given) for trial in asked] for name, given in ranges.items()}
            parts.append(run(SearchSpace((Axis("trial", columns),))))
            if not parts[-1].complete:
                return _joined(parts)
            # A failed trial would be forgotten, and its region tried again.
            ranked = parts[-1].objective_scores
            scores = np.where(ranked.failed.any(axis=1), -np.inf, statistics.row_means(ranked.signed))
            goes_on = [_tell(optuna_study, trial, score) for trial, score in zip(asked, scores.tolist(), strict=True)]
            if not all(goes_on):
                break
    finally:
        optuna.logging.set_verbosity(verbosity)
    return _with_fresh_runs(_joined(parts), run, parts[0].scores.size)


def _with_fresh_runs(study: Results, run: Callable[..., Results], count: int) -> Results:
    """`count` is the runs of one batch, so that the same compiled program serves."""
    row = winner_of(study)
    if row is None:
        return study
    fresh = run(study.plan.space.only(row), seeds=unused_seeds(study.run_options.seeds, count))
    return with_fresh_runs(study, row, fresh)


def _joined(parts: Sequence[Results]) -> Results:
    """The sweeps of all the batches as one study."""

    def concatenated(mappings: list[Arrays]) -> Arrays:
        """A batch that lacks an array gets blanks."""
        examples = {name: array for mapping in mappings for name, array in mapping.items()}
        joined = {}
        for name, example in examples.items():
            blanks = [blank(example, (len(part.places), *example.shape[1:]), name) for part in parts]
            joined[name] = np.concatenate(
                [mapping.get(name, empty) for mapping, empty in zip(mappings, blanks, strict=True)]
            )
        return joined

    def one_axis(spaces: list[SearchSpace]) -> SearchSpace:
        columns = [space.columns() for space in spaces]
        joined = {name: [value for of_part in columns for value in of_part[name]] for name in columns[0]}
        return SearchSpace((Axis("trial", joined),))

    # Each batch numbers its groups from 0, so they are shifted to follow those of the batches before.
    first_groups = np.cumsum([0, *(len(part.learned) for part in parts[:-1])])
    code: dict[str, Any] = {}
    places = []
    for part, first_group in zip(parts, first_groups, strict=True):
        code |= {str(first_group + int(group)): hashes for group, hashes in part.plan.code.items()}
        places.append(part.places + np.array([first_group, 0]))
    space = one_axis([part.plan.space for part in parts])
    plan = dataclasses.replace(parts[0].plan, space=space, labels=one_axis([part.space for part in parts]), code=code)
    return Results(
        plan,
        curves=concatenated([part.curves for part in parts]),
        finals=concatenated([part.finals for part in parts]),
        backends=[backend for part in parts for backend in part.backends],
        places=np.concatenate(places),
        learned=[leaves for part in parts for leaves in part.learned],
        tasks=tasks.find(plan.base, space, with_code=True),
        bounds=np.concatenate([part.bounds for part in parts]),
        metrics=tuple(dict.fromkeys(metric for part in parts for metric in part.metrics)),
        objective=parts[0].objective,
    )
