"""From the checkpoints of chunks to a study's results, and back."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import ONLINE_RETURN
from jaxrl.engine import checkpoint
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays, blank, section
from jaxrl.study import encoding
from jaxrl.study.migration import added_leaves
from jaxrl.study.results import Results

_FINAL_TYPES = {
    "finals/return": float,
    "finals/reward_rate": float,
    "finals/steps": int,
    "finals/diverged_at": int,
    checkpoint.FINISHED: bool,
}


def group_positions(places: np.ndarray) -> list[np.ndarray]:
    """The positions of each group's configurations."""
    return np.split(np.lexsort(places.T[::-1]), np.cumsum(np.bincount(places[:, 0]))[:-1])


def gathered(outline: Results, leaf_names: Sequence[list[str]], checkpoints: Iterable[tuple[int, Arrays]]) -> Results:
    """The study with the results in `checkpoints`, each given with its group's number. Other runs are left blank.

    `leaf_names` are those under which each group's learned states are stored.
    """
    seeds = len(outline.run_options.seeds)
    configs = len(outline.places)
    groups = group_positions(outline.places)
    by_run = _blank_results(configs * seeds, outline.run_options.budget.reports, outline.plan.float64)
    states: list[Arrays] = [{} for _ in groups]
    backends = [("", "it did not start")] * len(groups)
    for group, arrays in checkpoints:
        runs = arrays[checkpoint.RUNS]
        study_runs = groups[group][runs // seeds] * seeds + runs % seeds
        backends[group] = tuple(arrays[checkpoint.BACKEND].tolist())
        for name, array in arrays.items():
            if name.startswith(("curves/", "finals/")):
                _write_rows(by_run, name, study_runs, array, configs * seeds)
            elif name.startswith(("learned/", "drifted/")):
                kind, number = name.split("/")
                stored_name = leaf_names[group][int(number)] if kind == "learned" else name
                _write_rows(states[group], stored_name, runs, array, len(groups[group]) * seeds)
    by_config = {name: array.reshape(configs, seeds, *array.shape[1:]) for name, array in sorted(by_run.items())}
    return dataclasses.replace(
        outline,
        curves=section(by_config, "curves"),
        finals=section(by_config, "finals"),
        backends=[backends[group] for group in outline.places[:, 0]],
        learned=states,
    )


def gathered_carries(checkpoints: Iterable[tuple[int, Arrays]], jobs: Sequence[Job]) -> Arrays:
    """As `GROUP/carry/...`, [run, ...]. It is empty unless every run has its carry."""
    carries: Arrays = {}
    for group, arrays in checkpoints:
        if not checkpoint.has_carry(arrays):
            return {}
        for name in filter(checkpoint.is_of_carry, arrays):
            stored_name = f"{group}/{name}"
            if stored_name not in carries:
                # Every row gets written, so none need be made blank first.
                carries[stored_name] = np.empty((jobs[group].runs, *arrays[name].shape[1:]), arrays[name].dtype)
            _write_rows(carries, stored_name, arrays[checkpoint.RUNS], arrays[name], jobs[group].runs)
    return carries


def group_checkpoint(study: Results, group: int, like: Any, carries: Arrays) -> Arrays:
    """Of all the runs of one group of a finished study. `like` has the shapes of what it kept of one state."""
    positions = np.flatnonzero(study.places[:, 0] == group)
    runs = len(positions) * len(study.run_options.seeds)
    arrays = {checkpoint.RUNS: np.arange(runs), checkpoint.BACKEND: np.array(study.backends[positions[0]])}
    for kind, results in ("curves", study.curves), ("finals", study.finals):
        arrays |= {f"{kind}/{name}": each[positions].reshape(runs, *each.shape[2:]) for name, each in results.items()}
    arrays |= {f"learned/{number}": leaf for number, leaf in enumerate(learned_leaves(study, group, like))}
    arrays |= {f"drifted/{name}": values for name, values in section(study.learned[group], "drifted").items()}
    return arrays | section(carries, str(group))


def learned_leaves(study: Results, group: int, like: Any) -> list[np.ndarray]:
    """Those of a group's states, [run, ...], in the order of those of `like`, which has the shapes of one."""
    runs = int(np.sum(study.places[:, 0] == group)) * len(study.run_options.seeds)
    names = encoding.leaf_names(like)
    added = {name: np.broadcast_to(leaf, (runs, *leaf.shape)) for name, leaf in added_leaves(names, like).items()}
    stored = added | study.learned[group]
    for name, leaf in zip(names, jax.tree.leaves(like), strict=True):
        if name not in stored or not (keys.is_key(leaf) or stored[name].shape[1:] == leaf.shape):
            raise InputError("The agent's state has changed since the study was saved. Give another folder.")
    return [stored[name] for name in names]


def _blank_results(runs: int, reports: int, float64: bool) -> Arrays:
    """What every study has, even if no run has begun."""
    arrays = {name: blank(np.zeros(0, dtype), (runs,), name) for name, dtype in _FINAL_TYPES.items()}
    arrays[f"curves/{ONLINE_RETURN.name}"] = np.full((runs, reports), np.nan, np.float64 if float64 else np.float32)
    return arrays


def _write_rows(arrays: Arrays, name: str, rows: np.ndarray, values: np.ndarray, total_rows: int) -> None:
    if name not in arrays:
        arrays[name] = blank(values, (total_rows, *values.shape[1:]), name)
    # NumPy's files keep only the bytes of a type such as bfloat16.
    arrays[name][rows] = values.view(arrays[name].dtype) if values.dtype.kind == "V" else values
