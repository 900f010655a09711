"""An unfinished study's checkpoints, a file for each chunk."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxrl.core import files
from jaxrl.engine import checkpoint
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays
from jaxrl.engine.store import Chunk, Store
from jaxrl.study.archives import NPZ_ERRORS, load_arrays, save_arrays
from jaxrl.study.folder import Manifest, checkpoint_prefix


def _read(path: Path, is_wanted: Callable[[str], bool]) -> Arrays | None:
    try:
        return load_arrays(path, is_wanted)
    except NPZ_ERRORS:
        return None  # A damaged chunk is simply run again.


def _write(path: Path, arrays: Arrays) -> None:
    with files.replacing(path) as draft:
        save_arrays(arrays, draft)


class Checkpoints(Store):
    """Those of the study with this manifest, in the folder `path`."""

    is_durable = True

    def __init__(self, path: Path, manifest: Manifest, keeps_carries: bool = False) -> None:
        super().__init__(keeps_carries)
        self.path = path
        self.manifest = manifest
        self._prefix = checkpoint_prefix(manifest)
        self._outline = path / f"{self._prefix}outline"

    def _path_of(self, chunk: Chunk) -> Path:
        job, first_run = chunk.key
        return self.path / f"{self._prefix}{job}-{first_run}.npz"

    def has_outline(self) -> bool:
        return self._outline.exists()

    def read_outline(self) -> Arrays:
        """The study's arrays that are known before it runs."""
        return load_arrays(self._outline)

    def write_outline(self, arrays: Arrays) -> None:
        _write(self._outline, arrays)

    def saved(self, with_carry: bool) -> Iterator[tuple[int, Arrays]]:
        """As `each`, from the files."""
        for path in sorted(self.path.glob(f"{self._prefix}[0-9]*-[0-9]*.npz")):
            if arrays := _read(path, lambda name: with_carry or not checkpoint.is_of_carry(name)):
                yield int(path.name.split("-")[1]), arrays

    def chunks(self, jobs: Sequence[Job]) -> list[Chunk]:
        for job, arrays in self.saved(self.keeps_carries):
            super().write(Chunk(job, arrays[checkpoint.RUNS]), arrays)
        return super().chunks(jobs)

    def collect(self, chunks: Sequence[Chunk]) -> bool:
        """Take in the chunks that other processes have finished, and say whether all now are."""
        for chunk in chunks:
            if self.is_finished(chunk):
                continue
            flags = _read(self._path_of(chunk), lambda name: name == checkpoint.FINISHED)
            if flags and checkpoint.is_finished(flags) and (arrays := self.read(chunk)):
                super().write(chunk, arrays)
        return all(map(self.is_finished, chunks))

    def read(self, chunk: Chunk) -> Arrays | None:
        return _read(self._path_of(chunk), lambda name: True)

    def write_file(self, chunk: Chunk, arrays: Arrays) -> None:
        _write(self._path_of(chunk), arrays)

    def write(self, chunk: Chunk, arrays: Arrays) -> None:
        self.write_file(chunk, arrays)
        super().write(chunk, arrays)
