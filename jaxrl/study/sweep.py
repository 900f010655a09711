"""Running a study."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.batches import group
from jaxrl.core.errors import InputError
from jaxrl.engine import backends, loop, pool
from jaxrl.engine.budget import count_of
from jaxrl.engine.job import Job, Procedure
from jaxrl.engine.policy import Policy
from jaxrl.study import progress
from jaxrl.study.results import RESERVED, Study
from jaxrl.study.space import Configuration, Space, configurations

_SEEDS = 2**32


def seeds_of(seeds: Any) -> range | tuple[int, ...]:
    """A count means the seeds from 0."""
    if np.ndim(seeds) == 0:
        return range(count_of("seeds", seeds, _SEEDS))
    listed = np.asarray(seeds)
    valid = (
        listed.ndim == 1 and listed.size and listed.dtype.kind in "iu" and listed.min() >= 0 and listed.max() < _SEEDS
    )
    if not valid or len(np.unique(listed)) < len(listed):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 to {_SEEDS - 1:,}.")
    return seeds if isinstance(seeds, range) else tuple(listed.tolist())


def sweep(base: Configuration, space: Space, procedure: Procedure, show_progress: bool = True) -> Study:
    backends.check_name(procedure.backend)
    for name in RESERVED.intersection(space.names):
        raise InputError(f"{name} is also the name of a result. Write it as agent.{name} or env.{name}.")
    pairs = [(loop.prepared(config.agent, config.env), config.env) for config in configurations(base, space)]
    groups, seeds = group(pairs), len(procedure.seeds)
    jobs = [Job([pairs[position] for position in positions], procedure) for positions in groups]
    with progress.bar(len(pairs) * seeds, show_progress) as advance:
        results = pool.run_all(jobs, advance)
    places = {position: (job, row) for job, positions in enumerate(groups) for row, position in enumerate(positions)}

    def recall(config: int, seed: int) -> tuple[Any, Policy]:
        (job, row), (agent, env) = places[config], pairs[config]
        learned = jax.tree.map(lambda leaf: leaf[row * seeds + seed], results[job].learned)
        return env, Policy(agent, learned, env.observation_space, env.action_space)

    merged = functools.partial(_merged, groups, seeds)
    ran = [jobs[places[config][0]].backend for config in range(len(pairs))]
    return Study(
        space.labelled(),
        procedure,
        merged([each.curves for each in results]),
        merged([each.finals for each in results]),
        [(backend.name, backend.reason) for backend in ran],
        recall,
    )


def _merged(groups: list[list[int]], seeds: int, parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Arrays [configuration, seed, ...], with NaN where a group has no such result."""
    merged: dict[str, np.ndarray] = {}
    for positions, part in zip(groups, parts, strict=True):
        for name, array in part.items():
            if name not in merged:
                filler = np.nan if array.dtype.kind == "f" else 0
                merged[name] = np.full((sum(map(len, groups)), seeds, *array.shape[1:]), filler, array.dtype)
            merged[name][positions] = array.reshape(len(positions), seeds, *array.shape[1:])
    return merged
