"""Opening a folder for a study, which takes over the runs of any smaller one that is there.

Those runs become the larger study's first checkpoints, and from then on it is resumed like any other.
"""

import dataclasses
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import checkpoint, identity
from jaxrl.engine.results import Arrays
from jaxrl.engine.store import Chunk
from jaxrl.study import matching, storage
from jaxrl.study.archives import load_arrays
from jaxrl.study.checkpoints import Checkpoints
from jaxrl.study.encoding import Encoder
from jaxrl.study.folder import CARRIES, Folder, Manifest, differences, new_manifest
from jaxrl.study.gathering import group_checkpoint, group_positions
from jaxrl.study.grouping import MOST_CARRY_BYTES, Grouping
from jaxrl.study.plan import Plan

_KEEP_BUFFERS = "keep_buffers=True or --keep-buffers"
_LIMIT = f"{MOST_CARRY_BYTES // 10**6} MB"


def with_earlier_reports(plan: Plan, folder: Folder, reports_given: bool) -> Plan:
    """With the reports that the study in the folder has, and then those asked for, or more at the same spacing."""
    asked = plan.run_options.budget
    held = [storage.budget_in(manifest) for manifest in (folder.unfinished(), folder.finished()) if manifest]
    earlier = next((budget for budget in held if budget.unit == asked.unit and budget.total <= asked.total), None)
    if earlier is None:
        return plan
    if earlier.total < asked.total:
        budget = earlier.followed_by(asked) if reports_given else earlier.extended_to(asked.total)
        if reports_given and not np.array_equal(budget.marks, asked.marks):
            warnings.warn(
                f"The study in {folder.path} keeps the {earlier.reports:,} reports of its first {earlier.total:,} "
                f"{earlier.unit}s, and those asked for follow them: {budget.reports:,} in all.",
                stacklevel=4,
            )
    elif not reports_given or asked.spacing == earlier.spacing or np.array_equal(asked.marks, earlier.marks):
        budget = earlier
    else:
        return plan
    return dataclasses.replace(plan, run_options=dataclasses.replace(plan.run_options, budget=budget))


def _is_of_this_release(manifest: Manifest) -> bool:
    return manifest.get("release") == identity.of_release()


def open_study(folder: Folder, grouping: Grouping, objective: str | None = None) -> Manifest:
    """Make the study the folder's unfinished one, if it is not yet, and give its manifest.

    With no `objective`, it keeps the one that the folder has.
    """
    encode = Encoder()
    described = storage.description(grouping.plan, encode)
    unfinished = folder.unfinished()
    if objective is None:
        objective = (unfinished or folder.finished() or {}).get("objective") or grouping.usual_objective
    if unfinished is not None and not _is_of_this_release(unfinished):
        storage.require_same(folder, described, unfinished)
        message = f"The checkpoints in {folder.path} are from another release of jaxrl, so their runs start again."
        warnings.warn(message, stacklevel=1)
        folder.tidy(keep_unfinished=False)
        unfinished = None
    earlier = unfinished or folder.finished()
    differing = differences(described, earlier) if earlier else []
    growth = _Growth(folder, earlier, grouping, encode) if earlier and differing else None
    folder.refuse_foreign_files()
    if unfinished is not None and growth is None:
        has_same_objective = unfinished.get("objective") == objective
        unfinished["objective"] = objective
        if not (has_same_objective and Checkpoints(folder.checkpoints, unfinished).has_outline()):
            _begin(folder, unfinished, grouping)
        return unfinished

    if growth is not None:
        growth.choose_widths()
    manifest = new_manifest(described, storage.notes([job.width for job in grouping.jobs]), earlier)
    manifest["objective"] = objective
    try:
        if growth is not None:
            growth.hand_over(Checkpoints(folder.checkpoints, manifest))
        _begin(folder, manifest, grouping)
    finally:
        # This removes the checkpoints of the smaller study, or after a failure those of the larger.
        folder.tidy()
    return manifest


def _begin(folder: Folder, manifest: Manifest, grouping: Grouping) -> None:
    """Whoever reads the unfinished study needs the bounds for its intervals."""
    storage.begin(folder, manifest, grouping.outline_with_bounds(range(len(grouping.jobs))), grouping.leaf_names)


class _Growth:
    """From the study with this `manifest`, finished or not, to that of `grouping`, which `encode` has described."""

    def __init__(self, folder: Folder, manifest: Manifest, grouping: Grouping, encode: Encoder) -> None:
        self.folder = folder
        self.manifest = manifest
        self.grouping = grouping
        self.is_from_finished = "files" in manifest
        if self.is_from_finished:
            self.earlier = storage.load_finished(folder, manifest, encode.using)
        else:
            self.earlier = storage.load_outline(Checkpoints(folder.checkpoints, manifest), encode.using)
        self.match = matching.match(folder, manifest, self.earlier, grouping)
        self.groups = group_positions(self.earlier.places)

        self.options = grouping.plan.run_options
        self.is_longer = self.options.budget.total > self.earlier.run_options.budget.total
        self.needs_carries = self.is_longer or self.options.keep_buffers != self.earlier.run_options.keep_buffers
        if self.needs_carries and not _is_of_this_release(manifest):
            raise InputError(
                f"The study in {folder.path} was saved by another release of jaxrl, so its runs cannot go on from "
                f"where they stopped. Run it in a new folder, with {_KEEP_BUFFERS} if it is large, "
                "or begin a new study from what it learned, with start_from or --from."
            )

    def choose_widths(self) -> None:
        """Runs that go on and runs that begin are in different chunks, so the more numerous decide."""
        if not self.is_from_finished:
            return
        jobs = self.grouping.jobs
        configs = np.bincount(self.grouping.places[self.match.positions, 0], minlength=len(jobs))
        for job, earlier_runs in zip(jobs, (configs * len(self.match.seed_places)).tolist(), strict=True):
            job.choose_width(max(job.runs - earlier_runs, earlier_runs if self.needs_carries else 1))

    def hand_over(self, checkpoints: Checkpoints) -> None:
        """Write the earlier runs as checkpoints of the larger study."""
        notices = set()
        if any(self.manifest.get(name) != checkpoints.manifest[name] for name in ("tracer", "device")):
            notices.add("was run by another release of jaxrl or JAX, or on another device, which may round differently")
        for group, arrays in self._earlier_checkpoints():
            if checkpoint.has_carry(arrays):
                if not self.grouping.keeps_carries:
                    notices.add(f"will not keep what more steps need, which passes {_LIMIT}, without {_KEEP_BUFFERS}")
            elif self.needs_carries:
                self._refuse_unless_asked_to_train_again()
                notices.add("did not keep what its runs need to go on, so they are trained again from their first step")
                continue
            for chunk, part in self._renumbered(group, arrays):
                checkpoints.write_file(chunk, part)
        for notice in sorted(notices):
            warnings.warn(f"The study in {self.folder.path} {notice}.", stacklevel=1)

    def _refuse_unless_asked_to_train_again(self) -> None:
        if not self.options.keep_buffers:
            raise InputError(
                f"The study in {self.folder.path} did not keep what its runs need to go on, such as replay buffers and "
                f"optimisers' moments. A sweep keeps that in `out` if it takes up to {_LIMIT}, and `save` never does. "
                f"Give {_KEEP_BUFFERS} to train them again from their first step, and keep it from then on."
            )

    def _earlier_checkpoints(self) -> Iterator[tuple[int, Arrays]]:
        if not self.is_from_finished:
            yield from Checkpoints(self.folder.checkpoints, self.manifest).saved(with_carry=True)
            return
        has_carries = _is_of_this_release(self.manifest) and (self.folder.path / CARRIES).exists()
        carries = load_arrays(self.folder.checked(self.manifest, CARRIES)) if has_carries else {}
        for group, positions in enumerate(self.groups):
            job = self.grouping.jobs[self.grouping.places[self.match.positions[positions[0]], 0]]
            learned = job.carry_shapes.learned
            kept = learned if self.earlier.run_options.keep_buffers else without_training_parts(learned)
            like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), kept)
            yield group, group_checkpoint(self.earlier, group, like, carries)

    def _renumbered(self, group: int, arrays: Arrays) -> Iterator[tuple[Chunk, Arrays]]:
        """A checkpoint of an earlier group's runs as chunks of the larger study."""
        rows, seeds = np.divmod(arrays[checkpoint.RUNS], len(self.match.seed_places))
        job_numbers, places = self.grouping.places[self.match.positions[self.groups[group][rows]]].T
        runs = places.astype(np.int64) * len(self.options.seeds) + self.match.seed_places[seeds]
        if self.is_longer:
            arrays = checkpoint.extended(arrays, self.options.budget.reports)
        for number in np.unique(job_numbers).tolist():
            job = self.grouping.jobs[number]
            earlier_names = checkpoint.leaf_names(job.carry_shapes, self.earlier.run_options.keep_buffers)
            new_names = dict(zip(earlier_names, job.leaf_names, strict=True))
            renamed = {new_names.get(name, name): array for name, array in arrays.items()} | {checkpoint.RUNS: runs}
            of_job = np.flatnonzero(job_numbers == number)
            width = len(of_job) if checkpoint.is_finished(arrays) else job.width
            for first in range(0, len(of_job), width):
                taken = of_job[first : first + width]
                yield Chunk(number, runs[taken]), checkpoint.take(renamed, taken)
