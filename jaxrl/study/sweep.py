"""Running a study."""

import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.batches import group
from jaxrl.core.errors import InputError
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import backends, checks, identity, loop, memory, scoring
from jaxrl.engine.budget import count_of
from jaxrl.engine.job import Job
from jaxrl.engine.pool import Pool, Store
from jaxrl.engine.results import Arrays, blank, section
from jaxrl.study import progress, storage, tasks
from jaxrl.study.encoding import Encoder, leaf_names
from jaxrl.study.folder import TABLE, Folder
from jaxrl.study.plan import Plan
from jaxrl.study.results import RESERVED, Results
from jaxrl.study.space import configurations
from jaxrl.study.statistics import UNBOUNDED, needs_bounds

SEEDS = 2**32


def seeds_of(seeds: Any) -> range | tuple[int, ...]:
    """A count means the seeds from 0."""
    if not isinstance(seeds, range) and np.ndim(seeds) == 0:
        return range(count_of("seeds", seeds, SEEDS))
    listed = np.asarray([*seeds[:1], *seeds[1:][-1:]] if isinstance(seeds, range) else seeds)
    valid = (
        listed.ndim == 1 and listed.size and listed.dtype.kind in "iu" and listed.min() >= 0 and listed.max() < SEEDS
    )
    if not valid or len(np.unique(listed)) < len(listed):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 to {SEEDS - 1:,}.")
    return seeds if isinstance(seeds, range) else tuple(listed.tolist())


def _check_names(axes: Sequence[str], measures: Sequence[str]) -> None:
    for name in {*RESERVED, "sound", "policy"}.intersection(measures):
        raise InputError(f"The agent's measure {name!r} has the name of another result. Rename it.")
    for name in {*RESERVED, *measures}.intersection(axes):
        raise InputError(f"{name} is also the name of a result. Write it as agent.{name} or env.{name}.")


def sweep(plan: Plan, out: str | os.PathLike[str] | None, chunk: int | None, show_progress: bool) -> Results:
    run_options, runs = plan.run_options, math.prod(plan.space.shape) * len(plan.run_options.seeds)
    backends.check_name(run_options.backend)
    _check_names(plan.space.names, [])
    if out is None and jax.process_count() > 1:
        raise InputError("A study over several processes needs `out`: a folder that they all see.")
    memory.check_results_fit(runs, runs * 8 * run_options.budget.reports)
    configs = configurations(plan.base, plan.space)
    if has_user_code((plan.base, plan.space)):
        checks.check_environments([config.env for config in configs])
    pairs = [(loop.prepared(config.agent, config.env), config.env) for config in configs]
    groups = group(pairs)
    jobs = [Job([pairs[position] for position in positions], run_options, chunk) for positions in groups]
    _check_names(plan.space.names, [name for job in jobs for name in job.measures])
    room = memory.Memory(jobs, with_checkpoints=out is not None)
    code = {str(number): job.code for number, job in enumerate(jobs) if any(job.code.values())}
    plan = dataclasses.replace(plan, code=code)

    folder = None if out is None else Folder(out)
    if folder is not None:
        manifest = folder.open(storage.description(plan, Encoder()), storage.notes([job.width for job in jobs]))
        # Chunks that are already there keep their width, whatever this machine would choose.
        for job, width in zip(jobs, manifest["tile_widths"], strict=False):
            job.width = width
    with progress.bar(runs, show_progress) as advance:
        pool = Pool(jobs, folder or Store(), room, advance)
        uninterrupted = pool.run()
    if folder is not None and folder.is_complete():
        folder.tidy()
        study = storage.load(folder.path).under(plan)
        folder.restore(TABLE, storage.table_writer(study))
        return study
    study = _gathered(plan, groups, jobs, [dict(chunks) for chunks in pool.results])
    if not uninterrupted and not study.complete:
        advice = "Give `out` to be able to resume." if folder is None else "Run it again to resume."
        warnings.warn(
            f"Interrupted: {study.finals['finished'].sum():,} of {runs:,} runs finished. {advice}", stacklevel=3
        )
    elif folder is not None:
        storage.save(study, folder.path)
    return study


def _gathered(
    plan: Plan, groups: Sequence[list[int]], jobs: Sequence[Job], results: Sequence[dict[int, Arrays]]
) -> Results:
    """With blanks for the runs that have no result, and for a curve that a group does not have."""
    seeds, count = len(plan.run_options.seeds), sum(map(len, groups))
    examples = {
        "return": np.zeros(0),
        "steps": np.zeros(0, int),
        "diverged_at": np.zeros(0, int),
        "finished": np.zeros(0, bool),
    }
    merged = {f"finals/{name}": blank(like, (count * seeds,), name) for name, like in examples.items()}
    merged["curves/online_return"] = np.full(
        (count * seeds, plan.run_options.budget.reports),
        np.nan,
        float if jax.config.read("jax_enable_x64") else np.float32,
    )
    places, ran, learned = np.zeros((count, 2), np.int32), [("", "it did not start")] * count, list[Arrays]()
    bounds = np.tile(UNBOUNDED, (count, 1))
    for number, (positions, chunks) in enumerate(zip(groups, results, strict=True)):
        places[positions] = np.column_stack([np.full(len(positions), number), np.arange(len(positions))])
        rows, own = (np.array(positions)[:, None] * seeds + np.arange(seeds)).ravel(), dict[str, np.ndarray]()
        for first, arrays in chunks.items():
            for name, array in arrays.items():
                if name != "backend":
                    some = slice(first, first + len(array))
                    into, where, total = (
                        (own, some, len(rows)) if name.startswith("learned/") else (merged, rows[some], count * seeds)
                    )
                    if name not in into:
                        into[name] = blank(array, (total, *array.shape[1:]), name)
                    into[name][where] = array
        learned.append(dict(zip(leaf_names(jobs[number].kept), section(own, "learned").values(), strict=bool(chunks))))
        if needs_bounds(seeds) and chunks:
            bounds[positions] = scoring.return_bounds([env for _, env in jobs[number].pairs])
        for position in positions if chunks else ():
            ran[position] = tuple(next(iter(chunks.values()))["backend"].tolist())  # type: ignore[assignment]
    shaped = {name: array.reshape(count, seeds, *array.shape[1:]) for name, array in sorted(merged.items())}
    found = tasks.find(plan.base, plan.space, identity.of_environment)
    return Results(plan, section(shaped, "curves"), section(shaped, "finals"), ran, places, learned, found, bounds)
