"""Running a study."""

import contextlib
import dataclasses
import importlib
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.metrics import EPISODE_LENGTH
from jaxrl.core.resources import scipy_import_lock
from jaxrl.engine import backends, cluster, identity, memory
from jaxrl.engine.budget import count_of
from jaxrl.engine.listeners import Listeners
from jaxrl.engine.pool import Pool
from jaxrl.engine.store import Chunk, Store
from jaxrl.study import event_files, growth, objectives, progress, storage
from jaxrl.study.checkpoints import Checkpoints
from jaxrl.study.encoding import Encoder
from jaxrl.study.event_files import EventFiles
from jaxrl.study.folder import Description, Folder, Manifest, differences
from jaxrl.study.gathering import gathered_carries
from jaxrl.study.grouping import Grouping, check_names
from jaxrl.study.plan import Plan
from jaxrl.study.results import Results
from jaxrl.study.starting import Source
from jaxrl.study.watching import Callback, LatestReturns, LiveCurves

if TYPE_CHECKING:
    from distributed import Client

# How long the other processes of a job wait for the first to open the folder.
_OPENING_SECONDS = 600
_POLL_SECONDS = 0.2
SEEDS = 2**32


def seeds_of(seeds: Any) -> range | tuple[int, ...]:
    """A count means the seeds from 0."""
    if not isinstance(seeds, range) and np.ndim(seeds) == 0:
        return range(count_of("seeds", seeds, SEEDS))
    # A range may be huge, and its two ends say all.
    listed = np.asarray([*seeds[:1], *seeds[1:][-1:]] if isinstance(seeds, range) else seeds)
    is_whole_numbers = listed.ndim == 1 and listed.size and listed.dtype.kind in "iu"
    if not is_whole_numbers or listed.min() < 0 or listed.max() >= SEEDS or len(np.unique(listed)) < len(listed):
        raise InputError(f"seeds must be a count, or different whole numbers from 0 to {SEEDS - 1:,}.")
    return seeds if isinstance(seeds, range) else tuple(listed.tolist())


def _import_for_tables() -> None:
    """The libraries that a study's table needs, and that would otherwise be waited for afterwards."""
    with scipy_import_lock:
        importlib.import_module("scipy.special")
    importlib.import_module("pandas")


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where and how a study runs, none of which changes its results. `jaxrl.sweep` says what each means."""

    out: str | os.PathLike[str] | None = None
    cluster: "str | Client | None" = None
    chunk: int | None = None
    progress: bool = True
    callback: Callback | None = None
    tensorboard: str | os.PathLike[str] | None = None


# Trains some chunks into a store, and gives False if it was interrupted.
Train = Callable[[Sequence[Chunk], Store], bool]


def sweep(
    plan: Plan,
    resources: Resources,
    start_from: Source | None = None,
    reports_given: bool = True,
    objective: str | None = None,
) -> Results:
    """A study in the folder keeps the spacing of its reports unless `reports_given`, and its objective if none is."""
    backends.check_name(plan.run_options.backend)
    check_names(plan.space.names, [])
    if jax.process_count() > 1 and resources.out is None:
        raise InputError("A study over several processes needs `out`: a folder that they all see.")
    if jax.process_count() > 1 and resources.cluster is not None:
        raise InputError("Give a cluster or --distributed, not both.")
    folder = None if resources.out is None else Folder(resources.out)
    _check_watching(plan, resources, folder)
    if folder is not None:
        folder.refuse_unless_empty_or_a_study()
        plan = growth.with_earlier_reports(plan, folder, reports_given)
    runs = math.prod(plan.space.shape) * len(plan.run_options.seeds)
    memory.check_results_fit(runs, runs * 8 * plan.run_options.budget.reports)

    with contextlib.ExitStack() as held:
        client = None if resources.cluster is None else held.enter_context(cluster.connected(resources.cluster))
        processors = None if client is None else cluster.threads(client)
        grouping = Grouping.of(plan, start_from, resources.chunk, processors)
        if objective is not None:
            _check_objective(objective, grouping)
        events = None
        if resources.tensorboard is not None:
            events = EventFiles(resources.tensorboard, grouping.outline, folder)
            held.callback(events.close)
        train = trainer(grouping, resources, client, events)
        if folder is None:
            store = Store()
            train(store.chunks(grouping.jobs), store)
            study = grouping.results(store).with_objective(objective or grouping.usual_objective)
        elif jax.process_index() == 0:
            study = sweep_in_folder(grouping, folder, train, objective)
        else:
            study = _ranked(_help_first_process(grouping, folder, train), objective)
        if events is not None and study.complete:
            events.write(study)
    if not study.complete:
        advice = "Give `out` to be able to resume." if folder is None else "Run it again to resume."
        warnings.warn(
            f"Interrupted: {study.finals['finished'].sum():,} of {runs:,} runs finished. {advice}", stacklevel=3
        )
    return study


def _check_watching(plan: Plan, resources: Resources, folder: Folder | None) -> None:
    if not (resources.callback is None or callable(resources.callback)):
        raise InputError(f"callback must be a function that takes a report, not {resources.callback!r}.")
    if jax.process_count() > 1 and not (resources.callback is None and resources.tensorboard is None):
        raise InputError(
            "With --distributed no process sees all the reports, so there can be no callback or tensorboard. "
            "Use a cluster, or write the event files afterwards by running the finished study again in one process."
        )
    if resources.tensorboard is not None:
        event_files.check(resources.tensorboard, plan, folder)


def _check_objective(objective: str, grouping: Grouping) -> None:
    objectives.check(objective, [job.example for job in grouping.jobs])
    is_episode_length = objectives.named(objective, grouping.outline.metrics).name == EPISODE_LENGTH.name
    if is_episode_length and not any(job.has_episode_length for job in grouping.jobs):
        raise InputError("This study cannot be ranked by episode_length, because its runs do not record that.")


def _ranked(study: Results, objective: str | None) -> Results:
    """With no `objective`, it keeps its own."""
    return study if objective is None else study.with_objective(objective)


def trainer(
    grouping: Grouping, resources: Resources, client: "Client | None", events: EventFiles | None = None
) -> Train:
    """What cannot fit in memory is refused here, before any folder is made."""
    jobs = grouping.jobs
    memory.check_results_fit(sum(job.runs for job in jobs), sum(job.result_bytes for job in jobs))
    room = memory.Memory(jobs, with_checkpoints=resources.out is not None) if client is None else None

    def train(chunks: Sequence[Chunk], store: Store) -> bool:
        pending = [chunk for chunk in chunks if not store.is_finished(chunk)]
        with contextlib.ExitStack() as held:
            listeners = Listeners()
            if resources.callback is not None or events is not None:
                live = held.enter_context(_live_curves(grouping, resources.callback, events, chunks, store))
                listeners = listeners._replace(on_reports=live.record)
            latest = LatestReturns(grouping)
            shows_bar = resources.progress and bool(pending) and progress.can_draw()
            if shows_bar:
                listeners = listeners._replace(on_returns=latest.record)
            advance = held.enter_context(
                progress.bar(sum(len(chunk.runs) for chunk in pending), shows_bar, latest.text)
            )
            if room is not None:
                return Pool(jobs, pending, store, room, advance, listeners).run(while_compiling=_import_for_tables)
            assert client is not None
            return cluster.run(client, jobs, pending, store, advance, listeners)

    return train


@contextlib.contextmanager
def _live_curves(
    grouping: Grouping, callback: Callback | None, events: EventFiles | None, chunks: Sequence[Chunk], store: Store
) -> Iterator[LiveCurves]:
    live = LiveCurves(grouping, callback)
    live.restore(chunks, store)
    if events is not None:
        # Otherwise the thread that writes the events could import SciPy while another does.
        _import_for_tables()
    with contextlib.nullcontext() if events is None else events.following(live):
        try:
            yield live
        finally:
            live.stop_calling()


def _own_share(chunks: Sequence[Chunk]) -> Sequence[Chunk]:
    return chunks[jax.process_index() :: jax.process_count()]


def _checkpoints(grouping: Grouping, folder: Folder, manifest: Manifest) -> Checkpoints:
    # Chunks that are already there keep their width, whatever this machine would choose.
    for job, width in zip(grouping.jobs, manifest["tile_widths"], strict=True):
        job.width = width
    return Checkpoints(folder.checkpoints, manifest, grouping.keeps_carries)


def _loaded(grouping: Grouping, folder: Folder) -> Results:
    return storage.load_finished(folder, folder.manifest()).with_plan(grouping.plan)


def sweep_in_folder(grouping: Grouping, folder: Folder, train: Train, objective: str | None = None) -> Results:
    """Find, mend, resume, grow or begin the study."""
    described = storage.description(grouping.plan, Encoder())
    if (
        folder.has_results_of(described)
        and folder.is_tidy()
        and objective in (None, folder.manifest().get("objective"))
    ):
        return _loaded(grouping, folder)
    with folder.writing():
        if folder.has_results_of(described):
            study = _ranked(_loaded(grouping, folder), objective)
            storage.refresh(folder, study)
            return study
        manifest = growth.open_study(folder, grouping, objective)
        store = _checkpoints(grouping, folder, manifest)
        chunks = store.chunks(grouping.jobs)
        if train(_own_share(chunks), store):
            _wait_until(lambda: store.collect(chunks))
        study = grouping.results(store).with_objective(manifest["objective"])
        if study.complete:
            storage.complete(folder, manifest, study, gathered_carries(store.each(), grouping.jobs))
        return study


def _help_first_process(grouping: Grouping, folder: Folder, train: Train) -> Results:
    """Write the checkpoints of this process's chunks. The first holds the lock, and writes all else."""
    described = storage.description(grouping.plan, Encoder())
    manifest = _opened_by_first_process(folder, described)
    if manifest is not None:
        store = _checkpoints(grouping, folder, manifest)
        has_trained = train(_own_share(store.chunks(grouping.jobs)), store)
        if not (has_trained and _wait_until(lambda: folder.has_results_of(described))):
            return grouping.results(store)
    return storage.load(folder.path).with_plan(grouping.plan)


def _opened_by_first_process(folder: Folder, described: Description) -> Manifest | None:
    """The manifest of the unfinished study, or None if it is finished."""
    deadline = time.monotonic() + _OPENING_SECONDS
    while not folder.has_results_of(described):
        manifest = folder.unfinished()
        if manifest and manifest.get("release") == identity.of_release() and not differences(described, manifest):
            return manifest
        if time.monotonic() > deadline:
            raise InputError(f"Process 0 has not begun this study in {folder.path}. All processes must see one folder.")
        time.sleep(_POLL_SECONDS)
    return None


def _wait_until(condition: Callable[[], bool]) -> bool:
    """For the other processes, and False if that was interrupted. JAX ends this process if one of them dies."""
    try:
        while not condition():
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        return False
    return True
