"""Adaptive search through Optuna, a batch of trials at a time."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core.errors import missing_extra
from jaxrl.engine.results import blank
from jaxrl.study.results import Study
from jaxrl.study.sampling import Range
from jaxrl.study.space import Axis, SearchSpace, listed


def _suggested(trial: Any, name: str, given: Any) -> Any:
    if isinstance(given, Range):
        return (trial.suggest_int if given.whole else trial.suggest_float)(name, given.low, given.high, log=given.log)
    options = listed(name, given)
    return options[trial.suggest_categorical(name, range(len(options)))]


def search(
    run: Callable[[SearchSpace], Study], ranges: Mapping[str, Any], trials: int, batch: int, sampler: Any
) -> Study:
    with missing_extra("optuna"):
        import optuna

    verbosity, parts = optuna.logging.get_verbosity(), list[Study]()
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
                break
            for trial, score, diverged in zip(
                asked, parts[-1].summary["return"], parts[-1].summary["diverged"], strict=True
            ):
                # A failed trial would be forgotten, and its region tried again.
                advisor.tell(trial, -np.inf if diverged else float(score))
    finally:
        optuna.logging.set_verbosity(verbosity)
    return _joined(parts)


def _joined(parts: Sequence[Study]) -> Study:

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
    return Study(
        dataclasses.replace(parts[0].plan, space=space, labels=space.labelled(), _recalled={}),
        stacked([part.curves for part in parts]),
        stacked([part.finals for part in parts]),
        [backend for part in parts for backend in part.backends],
        np.concatenate([part.places + np.array([offset, 0]) for part, offset in zip(parts, offsets, strict=False)]),
        [leaves for part in parts for leaves in part.learned],
    )
