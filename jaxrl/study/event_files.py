"""A study's curves as TensorBoard's event files, with a TensorBoard run for each configuration."""

import collections
import contextlib
import json
import math
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError, missing_extra
from jaxrl.study import labels, storage
from jaxrl.study.curves import summarised
from jaxrl.study.encoding import Encoder
from jaxrl.study.folder import Folder, new_manifest
from jaxrl.study.plan import Plan
from jaxrl.study.results import Results
from jaxrl.study.watching import LiveCurves

MAX_CONFIGURATIONS = 1000
WRITING_SECONDS = 1.0
# Writes are spaced so as to take at most this share of the time.
_WRITING_SHARE = 0.03
# It says which study the folder's event files are of.
_OWNER = ".jaxrl.json"
_SUFFIX = ".jaxrl"
_MAX_NAME_LENGTH = 150

# Each curve's value over the seeds, or NaN where it has no point, [report].
Points = dict[str, np.ndarray]


def check(path: object, plan: Plan, folder: Folder | None) -> None:
    """What can be refused before the configurations are made."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"tensorboard must be the path of a folder, not {path!r}.")
    if Path(path).exists() and not Path(path).is_dir():
        raise InputError(f"{path} is a file. Event files need a folder.")
    if folder is not None and folder.path.resolve() == Path(path).resolve():
        raise InputError(f"Event files need a folder of their own, such as {Path(path) / 'tensorboard'}.")
    if (configurations := math.prod(plan.space.shape)) > MAX_CONFIGURATIONS:
        raise InputError(
            f"tensorboard takes up to {MAX_CONFIGURATIONS:,} configurations, each in a folder of its own, "
            f"not {configurations:,}. Use a callback, or `jaxrl report`."
        )
    with missing_extra("tensorboard"):
        import tensorboard.summary.writer.record_writer  # noqa: F401


def run_names(study: Results) -> list[str]:
    """A folder's name for each configuration, from the settings that differ. Any that would be alike are numbered."""
    texts = labels.Labels(study)
    varied = study.varied
    names = [texts.of(row, varied).replace(", ", ",") or "study" for row in range(len(study.places))]
    names = [re.sub(r"[^A-Za-z0-9=,.+-]+", "_", name)[:_MAX_NAME_LENGTH].strip(".") or "_" for name in names]
    # Some file systems ignore case.
    counts = collections.Counter(name.lower() for name in names)
    return [name if counts[name.lower()] == 1 else f"{name}#{row}" for row, name in enumerate(names)]


def _write_events(file: BinaryIO, points: Points, marks: np.ndarray) -> None:
    # TensorBoard's own file writer would keep a thread and an open file for each configuration.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(file)
    if not file.tell():
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    has_point = {name: ~np.isnan(values) for name, values in points.items()}
    for report in np.flatnonzero(np.any(list(has_point.values()), axis=0)):
        event = Event(wall_time=time.time(), step=int(marks[report]))
        for name, values in points.items():
            if has_point[name][report]:
                event.summary.value.add(tag=name, simple_value=values[report])
        writer.write(event.SerializeToString())


def _is_continued_by(written: np.ndarray, values: np.ndarray) -> bool:
    """Whether a curve has changed only after the last of its written points."""
    end = np.flatnonzero(~np.isnan(written)).max(initial=-1) + 1
    return np.array_equal(written[:end], values[:end], equal_nan=True)


class EventFiles:
    """Those of the study with this `outline`, in the folder `path`. `folder` is where the study is saved, if it is.

    Each call of a sweep writes whole curves in new files, and removes those of the study's earlier calls. So no point
    is there twice, whether the study was resumed, or has grown and has other means.
    """

    def __init__(self, path: str | os.PathLike[str], outline: Results, folder: Folder | None) -> None:
        self._path = Path(path)
        earlier = None if folder is None else folder.unfinished() or folder.finished()
        manifest = new_manifest(storage.description(outline.plan, Encoder()), {}, earlier)
        out = None if folder is None else str(folder.path.resolve())
        self._owner = {"hash": manifest["hash"], "identity": manifest["identity"], "out": out}
        self._refuse_other_studies()
        self._configurations = len(outline.places)
        self._names: list[str] = []
        self._marks = outline.run_options.budget.marks
        self._files: dict[int, Path] = {}
        self._written: dict[int, Points] = {}
        self._held = contextlib.ExitStack()

    def _event_files(self) -> list[Path]:
        found = [*self._path.glob("*tfevents*"), *self._path.glob("*/*tfevents*")]
        return [path for path in found if path.is_file()]

    def _is_of_this_study(self) -> bool:
        """As it is now, or before it grew in the same `out`."""
        try:
            owner = json.loads((self._path / _OWNER).read_bytes())
            has_same_out = owner["out"] is not None and owner["out"] == self._owner["out"]
            return owner["hash"] == self._owner["hash"] or (
                has_same_out and owner["identity"] == self._owner["identity"]
            )
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _refuse_other_studies(self) -> None:
        is_of_this_study = self._is_of_this_study()
        for path in self._event_files():
            if not (is_of_this_study and path.suffix == _SUFFIX):
                raise InputError(
                    f"{self._path} holds event files that are not this study's, such as {path}. Give each study a "
                    "folder of its own. TensorBoard shows them together if it is given the folder above."
                )

    def _open(self, study: Results) -> None:
        """This waits for the first write, so that a study that is refused leaves the folder as it was."""
        self._held.enter_context(files.sole_writer(self._path))
        self._refuse_other_studies()
        files.write(self._path / _OWNER, json.dumps(self._owner).encode())
        for path in self._event_files():
            path.unlink()
            with contextlib.suppress(OSError):  # It holds something of the user's.
                path.parent.rmdir()
        self._names = run_names(study)

    def close(self) -> None:
        self._held.close()

    def write(self, study: Results) -> None:
        """All the points of a finished study."""
        with self._warning_of_failure() if self._names else contextlib.nullcontext():
            self._write(study, np.arange(self._configurations), np.full(self._configurations, len(self._marks)))

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """Once training has begun, its results matter more than the event files."""
        try:
            yield
        except InputError as error:
            warnings.warn(str(error), stacklevel=1)

    def _write(self, study: Results, rows: np.ndarray, reported: np.ndarray) -> None:
        """The points of these configurations, up to so many reports, [row]."""
        is_reported = np.arange(len(self._marks)) < reported[:, None]
        centres = {
            name: np.where(is_reported, summarised(study, name, rows)[0], np.nan) for name in study.curves if len(rows)
        }
        try:
            if not self._names:
                self._open(study)
            for place, row in enumerate(rows.tolist()):
                self._write_run(row, {name: values[place] for name, values in centres.items()})
        except OSError as error:
            raise InputError(f"Cannot write event files in {self._path}: {error.strerror}.") from None

    def _write_run(self, row: int, points: Points) -> None:
        written = self._written.get(row, {})
        if not all(name in points and _is_continued_by(values, points[name]) for name, values in written.items()):
            self._files.pop(row).unlink(missing_ok=True)
            written = {}
        if row not in self._files:
            # TensorBoard reads a run's files in the order of their names.
            name = f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"
            self._files[row] = self._path / self._names[row] / name
            self._files[row].parent.mkdir(exist_ok=True)
        new_points = points | {name: np.where(np.isnan(old), points[name], np.nan) for name, old in written.items()}
        with self._files[row].open("ab") as file:
            _write_events(file, new_points, self._marks)
        self._written[row] = points

    @contextlib.contextmanager
    def following(self, live: LiveCurves) -> Iterator[None]:
        """Meanwhile a thread writes the new points. If it fails, the training goes on, with a warning."""
        shown = np.zeros(self._configurations, int)
        has_ended = threading.Event()

        def write_new_points() -> None:
            study, reported = live.so_far()
            rows = np.flatnonzero(reported > shown)
            self._write(study, rows, reported[rows])
            shown[rows] = reported[rows]

        @self._warning_of_failure()
        def keep_writing() -> None:
            cost = 0.0
            while not has_ended.wait(max(WRITING_SECONDS, cost / _WRITING_SHARE)):
                began = time.thread_time()
                write_new_points()
                cost = time.thread_time() - began
            write_new_points()

        # A folder that cannot be written is refused before the first step.
        write_new_points()
        with ThreadPoolExecutor(1) as executor:
            writing = executor.submit(keep_writing)
            try:
                yield
            finally:
                has_ended.set()
            writing.result()
