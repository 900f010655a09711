"""Training in stages: a chain of studies, in which each run may go on from a run of the study before.

A stage is an ordinary study in a folder of its own, so it is saved, resumed and loaded like any other.
"""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.engine import backends, checkpoint, cluster, identity, memory
from jaxrl.engine.budget import Budget
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays
from jaxrl.engine.store import Chunk, Store
from jaxrl.study import objectives, storage
from jaxrl.study.archives import load_arrays
from jaxrl.study.encoding import Encoder
from jaxrl.study.folder import CARRIES, TUNING, Description, Folder, differences, new_manifest
from jaxrl.study.gathering import gathered_carries, group_checkpoint
from jaxrl.study.grouping import Grouping, check_names
from jaxrl.study.plan import Plan
from jaxrl.study.results import Results
from jaxrl.study.study import Study
from jaxrl.study.sweep import Resources, Train, sweep_in_folder, trainer

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client

# The folder of the last stage's study, with its winner's fresh runs.
RESULT = "result"


def checked_grouping(plan: Plan, objective: str | None) -> Grouping:
    """Of the whole budget. It refuses all that a sweep would, before any folder is made."""
    if jax.process_count() > 1:
        raise InputError("Tuning runs in one process. To use several machines, give a cluster.")
    backends.check_name(plan.run_options.backend)
    check_names(plan.space.names, [])
    grouping = Grouping.of(plan, None, None, None)
    if objective is not None:
        objectives.check(objective, grouping.experiments)
    size = sum(job.result_bytes + job.carry_bytes for job in grouping.jobs)
    memory.check_results_fit(sum(job.runs for job in grouping.jobs), size)
    return grouping


def stage_ends(grouping: Grouping, targets: Sequence[float]) -> list[int]:
    """For each target, the first report at or after it. There are fewer if some stage would have no update."""
    budget = grouping.plan.run_options.budget
    least = 1
    if budget.unit == "step":
        least = max(job.agent.collection.steps_per_update for job in grouping.jobs)
    marks = budget.marks
    ends = marks[np.searchsorted(marks, np.maximum(targets, least))].tolist()
    # Of the ends that come after equally many updates, this keeps the last.
    return list({end // least: end for end in ends}.values())


def until(plan: Plan, end: int) -> Plan:
    """With the budget cut short at one of its reports."""
    whole = plan.run_options.budget
    if end == whole.total:
        return plan
    marks = whole.marks[whole.marks <= end]
    budget = Budget.of(end, None, marks) if whole.unit == "step" else Budget.of(None, end, marks)
    return dataclasses.replace(plan, run_options=dataclasses.replace(plan.run_options, budget=budget))


def on_seeds(plan: Plan, seeds: np.ndarray) -> Plan:
    return dataclasses.replace(plan, run_options=dataclasses.replace(plan.run_options, seeds=tuple(seeds.tolist())))


@dataclasses.dataclass(frozen=True, eq=False)
class _Finished:
    """A stage that the next can go on from. Its carries are read only if that has training left to do."""

    grouping: Grouping
    study: Results
    folder: Folder | None
    read_carries: Callable[[], Arrays]

    def hand_over(self, parents: np.ndarray, following: Grouping, chunks: Sequence[Chunk], store: Store) -> None:
        """Write the first checkpoints of these chunks. Each run goes on from its parent row's run of the same seed."""
        carries = self.read_carries()
        options = following.plan.run_options
        seeds = len(options.seeds)

        @functools.cache
        def of_group(group: int) -> Arrays:
            kept = self.grouping.jobs[group].kept
            like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), kept)
            return group_checkpoint(self.study, group, like, carries)

        for chunk in chunks:
            configs, seed_places = np.divmod(chunk.runs, seeds)
            rows = np.asarray(following.groups[chunk.job])[configs]
            groups, places = self.study.places[parents[rows]].T
            job = following.jobs[chunk.job]
            if groups.min() < groups.max() or not _have_same_carry(job, self.grouping.jobs[groups[0]]):
                raise InputError(
                    f"The state of {job.agent.class_name} has another form with its new settings, so its runs cannot "
                    "go on. Tune only fields from which prepare() sets no static one."
                )
            inherited = checkpoint.take(of_group(int(groups[0])), places.astype(np.int64) * seeds + seed_places)
            inherited[checkpoint.RUNS] = chunk.runs
            store.write(chunk, checkpoint.extended(inherited, options.budget.reports))


def _have_same_carry(first: Job, second: Job) -> bool:
    return jax.tree.flatten(first.carry_shapes) == jax.tree.flatten(second.carry_shapes)


def _held_carries(store: Store, grouping: Grouping) -> Arrays:
    return gathered_carries(store.each(), grouping.jobs)


def _saved_carries(folder: Folder) -> Arrays:
    manifest = folder.manifest()
    if manifest.get("release") != identity.of_release():
        raise InputError(
            f"{folder.path} was saved by another release of jaxrl, so its runs cannot go on. Give another folder."
        )
    if not folder.has_file(manifest, CARRIES):
        raise InputError(
            f"The runs in {folder.path} cannot go on, because {CARRIES} is missing or changed. "
            "Delete that folder and those of the stages before it, and the same call trains them again."
        )
    return load_arrays(folder.path / CARRIES)


class Stages:
    """Runs one stage after another.

    Attributes:
        studies: those of the stages so far, by name. After Ctrl-C the last may be unfinished.
        steps: all that their runs took, not counting those that they inherited.
    """

    def __init__(self, objective: str | None, resources: Resources, client: "Client | None", runs_at_once: int) -> None:
        """Every stage's chunks are as wide as suits `runs_at_once`, so that one compiled program serves them all."""
        self.studies: dict[str, Study] = {}
        self.steps = 0
        self._objective = objective
        self._resources = resources
        self._client = client
        self._runs_at_once = max(runs_at_once, resources.chunk or 0)
        self._latest: _Finished | None = None

    def named(self, prefix: str) -> list[Study]:
        """The studies whose names begin so."""
        return [study for name, study in self.studies.items() if name.startswith(prefix)]

    def run(self, name: str, plan: Plan, parents: np.ndarray | None, is_continued: bool) -> Study:
        """Train a stage, or load it if it is done. Raises `KeyboardInterrupt` if it was interrupted.

        Args:
            parents: for each row, the row of the latest stage that it goes on from. None starts from the first step.
            is_continued: whether another stage will go on from this one.
        """
        grouping = self._grouping(plan, is_continued)
        train = self._trainer(grouping, parents)
        out = self._resources.out
        folder = None if out is None else Folder(Path(out) / name)
        read_carries: Callable[[], Arrays]
        if folder is None:
            # A store that dropped carries would drop the inherited ones too, and its runs would start again.
            store = Store(keeps_carries=True)
            train(store.chunks(grouping.jobs), store)
            results = grouping.results(store)
            read_carries = functools.partial(_held_carries, store, grouping)
        else:
            results = sweep_in_folder(grouping, folder, train, self._objective)
            read_carries = functools.partial(_saved_carries, folder)

        study = Study.of(results).with_objective(self._objective)
        self.studies[name] = study
        steps = study.finals["steps"]
        if parents is not None:
            assert self._latest is not None
            steps = np.maximum(steps - self._latest.study.finals["steps"][parents], 0)
        self.steps += int(steps.sum())
        if not study.complete:
            raise KeyboardInterrupt
        if parents is not None:
            self._drop_latest_carries()
        self._latest = _Finished(grouping, study, folder, read_carries)
        return study

    def _grouping(self, plan: Plan, is_continued: bool) -> Grouping:
        processors = None if self._client is None else cluster.threads(self._client)
        grouping = Grouping.of(plan, None, self._resources.chunk, processors)
        for job in grouping.jobs:
            job.choose_width(self._runs_at_once)
        marked = dataclasses.replace(grouping.plan, start_hash=plan.start_hash)
        return dataclasses.replace(grouping, plan=marked, is_continued=is_continued)

    def _trainer(self, grouping: Grouping, parents: np.ndarray | None) -> Train:
        train = trainer(grouping, self._resources, self._client)
        earlier = self._latest
        if parents is None or earlier is None:
            return train

        def train_further(chunks: Sequence[Chunk], store: Store) -> bool:
            if new_chunks := [chunk for chunk in chunks if chunk.key not in store.results]:
                earlier.hand_over(parents, grouping, new_chunks, store)
            return train(chunks, store)

        return train_further

    def _drop_latest_carries(self) -> None:
        """They may hold replay buffers, and nothing needs them once the stage after them is saved."""
        if self._latest is not None and self._latest.folder is not None:
            (self._latest.folder.path / CARRIES).unlink(missing_ok=True)

    def save_result(self, study: Study, tables: Mapping[str, "pd.DataFrame"]) -> None:
        """`tables` are by the names of their files. One that is there already may have been edited, so it stays."""
        if self._resources.out is None:
            return
        out = Path(self._resources.out)
        study.save(out / RESULT)
        for name, table in tables.items():
            if not (out / name).exists():
                files.write(out / name, storage.as_csv({str(title): list(column) for title, column in table.items()}))


@contextlib.contextmanager
def opened(
    whole: Grouping, settings: Mapping[str, object], objective: str | None, resources: Resources, runs_at_once: int
) -> Iterator[Stages]:
    """Connects to any cluster and locks any folder. Ctrl-C ends the block with a warning, once a stage has begun.

    `settings` are the method's own, as JSON. With `whole` and the objective, they decide every stage.
    """
    with contextlib.ExitStack() as held:
        client = None if resources.cluster is None else held.enter_context(cluster.connected(resources.cluster))
        if resources.out is not None:
            described = {**settings, "objective": objective, **storage.description(whole.plan, Encoder())}
            held.enter_context(_claimed(resources.out, described))
        stages = Stages(objective or whole.usual_objective, resources, client, runs_at_once)
        try:
            yield stages
        except KeyboardInterrupt:
            if not stages.studies:
                raise
            advice = "Give `out` to be able to resume." if resources.out is None else "Run it again to resume."
            warnings.warn(f"Interrupted after {stages.steps:,} steps. {advice}", stacklevel=5)


@contextlib.contextmanager
def _claimed(out: str | os.PathLike[str], described: Description) -> Iterator[None]:
    """Be the one writer of a folder that is new, or that the same call began."""
    path = Path(out)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Tuning needs a folder.")
    names = sorted(each.name for each in path.glob("*") if not each.name.startswith("."))
    if names and TUNING not in names:
        raise InputError(f"{path} holds other files, such as {names[0]}. Give a new or empty folder.")
    with files.sole_writer(path):
        if (path / TUNING).exists():
            _require_same_call(path, described)
        else:
            files.write(path / TUNING, json.dumps(new_manifest(described, {}, None), indent=1).encode())
        yield


def _require_same_call(path: Path, described: Description) -> None:
    try:
        differing = differences(described, json.loads((path / TUNING).read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path / TUNING} is damaged. Give another folder.") from None
    if differing == ["code"]:
        raise storage.changed_code_error(Folder(path))
    if differing:
        named = "method" if "method" in differing else ", ".join(differing)
        raise InputError(f"{path} holds a different search: it differs in {named}. Give another folder.")
