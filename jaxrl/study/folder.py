"""A study's folder: its manifest, its locks, and its chunks while it is unfinished.

A chunk is a batch of runs, and is saved as one checkpoint. `docs/formats.md` describes the files.
"""

import contextlib
import hashlib
import json
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.engine import identity
from jaxrl.engine.pool import Store
from jaxrl.engine.results import Arrays
from jaxrl.study.migration import FORMAT, migrated

MANIFEST = "study.json"
TABLE = "table.csv"
DATA = "data.nc"
ARRAYS = "arrays.npz"
_LOCK = ".lock"
_CHUNK_FOLDER = "unfinished"
# What reading a missing or damaged .npz file can raise.
_NPZ_ERRORS = FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError
Manifest = dict[str, Any]
# Writes one of the study's files to the path that it is given.
Writer = Callable[[Path], object]


def _save_arrays(arrays: Arrays, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_arrays(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def identity_of(description: Mapping[str, Any]) -> str:
    """The hash of a study's description."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The keys under which two descriptions of a study differ.

    Axes are compared by name only, because their labels may be paths, which depend on the current folder.
    """

    def as_json(description: Mapping[str, Any], name: str) -> str:
        value = [axis["name"] for axis in description[name]] if name == "axes" else description.get(name)
        return json.dumps(value, sort_keys=True)

    return [name for name in first if as_json(first, name) != as_json(second, name)]


def _is_finished(manifest: Manifest) -> bool:
    return "files" in manifest


class Folder(Store):
    """The folder in which one study is saved. Several processes may work in it at once.

    A finished study's manifest has each file's checksum under `files`. An unfinished one's may list under `written`
    the files that the study wrote itself, and so may overwrite.
    """

    keeps = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def _damage_error(self, name: str, problem: str, remedy: str = "") -> InputError:
        return InputError(f"The study in {self.path} is damaged: {name} {problem}.{remedy}")

    def manifest(self) -> Manifest:
        """Read the manifest, or its copy if it has been lost, and check that it has not been edited."""
        if not (self.path / MANIFEST).is_file():
            if (copy := self._copy_of_manifest()) is not None:
                return copy
            raise InputError(f"{self.path} is not a saved study: it has no {MANIFEST}.")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{self.path} is in format {manifest['format']}, and this jaxrl reads up to {FORMAT}. Upgrade it."
                )
            intact = manifest["identity"] == identity_of(manifest["study"])
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise self._damage_error(MANIFEST, "cannot be read") from None
        if not intact:
            raise self._damage_error(MANIFEST, "has been changed")
        return manifest

    def _copy_of_manifest(self) -> Manifest | None:
        """The file of arrays holds a copy, so that the study outlives the loss of any one file."""
        with contextlib.suppress(*_NPZ_ERRORS, OSError), np.load(self.path / ARRAYS, allow_pickle=False) as archive:
            manifest = json.loads(archive[MANIFEST].tobytes())
            manifest["files"][ARRAYS] = _checksum(self.path / ARRAYS)
            return manifest
        return None

    def _write_manifest(self, manifest: Manifest) -> None:
        files.write(self.path / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())

    @contextlib.contextmanager
    def _lock(self, path: Path, wait: bool) -> Iterator[bool]:
        """Gives whether the lock was acquired. The system releases it when its process dies, however that happens."""
        import filelock

        lock = filelock.FileLock(path, timeout=-1 if wait else 0)
        try:
            lock.acquire()
        except filelock.Timeout:
            yield False
            return
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None
        try:
            yield True
        finally:
            lock.release()

    def open(self, study: dict[str, Any], notes: dict[str, Any]) -> Manifest:
        """Claim the folder for the study with this description, or find that it is already that study's.

        A finished study that has lost its data or its arrays becomes unfinished again. `notes` are further
        entries for a new manifest, which are no part of the study's identity.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. A study needs a folder.")
        self._existing_manifest(study)  # Refuse another study's folder before a lock file is made in it.
        fresh = {"format": FORMAT, "identity": identity_of(study), **notes, "study": study}
        with self._lock(self.path / _LOCK, wait=True):
            existing = self._existing_manifest(study)
            manifest = self._manifest_to_continue(existing, fresh)
            for name in DATA, ARRAYS:
                if not _is_finished(manifest) and self._is_foreign_file(manifest, name):
                    raise InputError(f"{self.path / name} is not as this study wrote it. Move it away, and try again.")
            if manifest is not existing or not (self.path / MANIFEST).exists():
                self._write_manifest(manifest)
        return manifest

    def _manifest_to_continue(self, existing: Manifest | None, fresh: Manifest) -> Manifest:
        """The existing manifest, unless the study has to start again."""
        if existing is None:
            return fresh
        if not _is_finished(existing):
            return fresh if existing["format"] < FORMAT else existing
        if all((self.path / name).exists() for name in (DATA, ARRAYS)):
            return existing
        unchanged_files = [name for name in existing["files"] if self._matches_checksum(existing, name)]
        return fresh | {"written": unchanged_files}

    def _existing_manifest(self, study: dict[str, Any]) -> Manifest | None:
        """None if the folder is empty. A folder that holds anything but this study is refused."""
        file_names = [path.name for path in self.path.glob("*") if not path.name.startswith(".")]
        if not file_names:
            return None
        if not (self.path / MANIFEST).exists() and self._copy_of_manifest() is None:
            raise InputError(f"{self.path} holds other files, such as {file_names[0]}. Give a new or empty folder.")
        manifest = self.manifest()
        differences = _differing_keys(study, migrated(manifest))
        if differences == ["code"]:
            raise InputError(
                f"{self.path} holds a different study: your code or its data has changed, or jaxrl or JAX has and so "
                "they cannot be compared. Give another folder. `jaxrl report` and `load` still open this one."
            )
        if differences:
            named = ", ".join(differences)
            raise InputError(f"{self.path} holds a different study (it differs in: {named}). Give another folder.")
        return manifest

    def _matches_checksum(self, manifest: Manifest, name: str) -> bool:
        return (self.path / name).is_file() and _checksum(self.path / name) == manifest["files"].get(name)

    def _is_foreign_file(self, manifest: Manifest, name: str) -> bool:
        """Whether a file of this name exists, which the unfinished study did not write."""
        return (self.path / name).exists() and name not in manifest.get("written", ())

    def complete(self, writers: Mapping[str, Writer], arrays: Arrays, notes: dict[str, Any]) -> None:
        """Write the finished study's files, unless another process has, and remove the checkpoints."""
        with self._lock(self.path / _LOCK, wait=True):
            manifest = self.manifest()
            if not _is_finished(manifest):
                self._write_results(manifest, writers, arrays, notes)
            self.tidy()

    def _write_results(
        self, manifest: Manifest, writers: Mapping[str, Writer], arrays: Arrays, notes: dict[str, Any]
    ) -> None:
        """The manifest gets its checksums last, so a study is finished only once all its files are."""
        # A table that someone has edited stays. Nothing reads it.
        writers = {name: writer for name, writer in writers.items() if not self._is_foreign_file(manifest, name)}
        # If this process dies part of the way through, the next one must know that it may overwrite these.
        self._write_manifest(manifest | {"written": [*writers, ARRAYS]})
        checksums = {name: self._write_file(name, writer) for name, writer in writers.items()}
        manifest.pop("written", None)
        manifest |= notes | {"files": checksums}
        arrays = arrays | {MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
        manifest["files"][ARRAYS] = self._write_file(ARRAYS, lambda path: _save_arrays(arrays, path))
        self._write_manifest(manifest)

    def restore(self, name: str, writer: Writer) -> None:
        """Write a finished study's file again, if it has been lost."""
        if not (self.path / name).exists():
            with self._lock(self.path / _LOCK, wait=True):
                manifest = self.manifest()
                manifest["files"][name] = self._write_file(name, writer)
                self._write_manifest(manifest)

    def _write_file(self, name: str, writer: Writer) -> str:
        """Gives the new file's checksum."""
        with files.replacing(self.path / name) as draft:
            writer(draft)
        return _checksum(self.path / name)

    def tidy(self) -> None:
        """Remove the checkpoints, locks and drafts, and nothing else."""
        chunk_folder = self.path / _CHUNK_FOLDER
        draft_pattern = f".*{files.DRAFT_SUFFIX}"
        leftovers = list(self.path.glob(draft_pattern))
        for pattern in "[0-9]*-[0-9]*.npz", "[0-9]*-[0-9]*.lock", draft_pattern:
            leftovers.extend(chunk_folder.glob(pattern))
        for path in leftovers:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is missing, or holds someone else's files.
            chunk_folder.rmdir()

    def checked(self, manifest: Manifest, name: str) -> Path:
        """The path of a finished study's file, if that is as it was saved."""
        if not (self.path / name).is_file():
            raise self._damage_error(name, "is missing", " Run the same sweep again to make it.")
        if not self._matches_checksum(manifest, name):
            raise self._damage_error(
                name, "has been changed", " Move it away, and run the same sweep again to make it."
            )
        return self.path / name

    def is_complete(self) -> bool:
        return (self.path / DATA).exists() and _is_finished(self.manifest())

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Gives whether this process may work on a chunk: no other is doing so, and the study is unfinished."""
        with self._lock(self.path / _CHUNK_FOLDER / f"{name}.lock", wait=False) as claimed:
            yield claimed and not self.is_complete()

    def read(self, name: str) -> Arrays | None:
        """A chunk's checkpoint, or None if it has no usable one."""
        try:
            arrays = load_arrays(self.path / _CHUNK_FOLDER / f"{name}.npz")
        except _NPZ_ERRORS:
            return None  # A damaged chunk is simply run again.
        if arrays.pop("release", None) != identity.of_release():
            message = f"The checkpoints in {self.path} are from another release of jaxrl, so their runs start again."
            warnings.warn(message, stacklevel=1)
            return None
        return arrays

    def write(self, name: str, arrays: Arrays) -> None:
        """Save a chunk's checkpoint."""
        with files.replacing(self.path / _CHUNK_FOLDER / f"{name}.npz") as draft:
            _save_arrays(arrays | {"release": np.array(identity.of_release())}, draft)
