"""A study's folder: its manifest, its locks, and its chunks while it is unfinished. `docs/formats.md` describes it."""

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

MANIFEST, TABLE, DATA, ARRAYS = "study.json", "table.csv", "data.nc", "arrays.npz"
_LOCK, _CHUNKS = ".lock", "unfinished"
_UNREADABLE = FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError
Manifest = dict[str, Any]
Writer = Callable[[Path], object]


def _save_arrays(arrays: Arrays, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_arrays(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def identity_of(description: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """An axis's labels do not count: the same file has other names from other folders."""

    def compared(description: Mapping[str, Any], name: str) -> str:
        value = [axis["name"] for axis in description[name]] if name == "axes" else description.get(name)
        return json.dumps(value, sort_keys=True)

    return [name for name in first if compared(first, name) != compared(second, name)]


class Folder(Store):
    """A finished study's manifest lists `files`. An unfinished one's may list as `written` those that are its own."""

    keeps = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def damaged(self, name: str, how: str, remedy: str = "") -> InputError:
        return InputError(f"The study in {self.path} is damaged: {name} {how}.{remedy}")

    def manifest(self) -> Manifest:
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
            raise self.damaged(MANIFEST, "cannot be read") from None
        if not intact:
            raise self.damaged(MANIFEST, "has been changed")
        return manifest

    def _copy_of_manifest(self) -> Manifest | None:
        """The arrays hold one, so that the study outlives the loss of any one file."""
        with contextlib.suppress(*_UNREADABLE, OSError), np.load(self.path / ARRAYS, allow_pickle=False) as archive:
            manifest = json.loads(archive[MANIFEST].tobytes())
            manifest["files"][ARRAYS] = _checksum(self.path / ARRAYS)
            return manifest
        return None

    def _write_manifest(self, manifest: Manifest) -> None:
        files.write(self.path / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())

    @contextlib.contextmanager
    def _locked(self, path: Path, wait: bool) -> Iterator[bool]:
        """The system releases a lock when its process dies, however that happens."""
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

        A finished study that has lost its data or its arrays becomes unfinished again.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. A study needs a folder.")
        self._found(study)  # So that no lock is left in a folder that is not ours.
        fresh = {"format": FORMAT, "identity": identity_of(study), **notes, "study": study}
        with self._locked(self.path / _LOCK, wait=True):
            found = manifest = self._found(study)
            if manifest is None or (manifest["format"] < FORMAT and "files" not in manifest):
                manifest = fresh
            elif "files" in manifest and not all((self.path / name).exists() for name in (DATA, ARRAYS)):
                manifest = fresh | {
                    "written": [name for name in manifest["files"] if self._is_as_saved(manifest, name)]
                }
            for name in DATA, ARRAYS:
                if "files" not in manifest and self._is_anothers(manifest, name):
                    raise InputError(f"{self.path / name} is not as this study wrote it. Move it away, and try again.")
            if manifest is not found or not (self.path / MANIFEST).exists():
                self._write_manifest(manifest)
        return manifest

    def _found(self, study: dict[str, Any]) -> Manifest | None:
        """None if the folder is empty. It may hold nothing but this study."""
        others = [each.name for each in self.path.glob("*") if not each.name.startswith(".")]
        if not others:
            return None
        if not (self.path / MANIFEST).exists() and self._copy_of_manifest() is None:
            raise InputError(f"{self.path} holds other files, such as {others[0]}. Give a new or empty folder.")
        manifest = self.manifest()
        differences = _differences(study, migrated(manifest))
        if differences == ["code"]:
            raise InputError(
                f"{self.path} holds a different study: your code or its data has changed, or jaxrl or JAX has and so "
                "they cannot be compared. Give another folder. `jaxrl report` and `load` still open this one."
            )
        if differences:
            named = ", ".join(differences)
            raise InputError(f"{self.path} holds a different study (it differs in: {named}). Give another folder.")
        return manifest

    def _is_as_saved(self, manifest: Manifest, name: str) -> bool:
        return (self.path / name).is_file() and _checksum(self.path / name) == manifest["files"].get(name)

    def _is_anothers(self, manifest: Manifest, name: str) -> bool:
        return (self.path / name).exists() and name not in manifest.get("written", ())

    def complete(self, writers: Mapping[str, Writer], arrays: Arrays, notes: dict[str, Any]) -> None:
        """The manifest is written last, so a study is complete only once all its files are."""
        with self._locked(self.path / _LOCK, wait=True):
            if "files" not in (manifest := self.manifest()):
                # A table that someone has edited stays. Nothing reads it.
                writers = {name: each for name, each in writers.items() if not self._is_anothers(manifest, name)}
                self._write_manifest(manifest | {"written": [*writers, ARRAYS]})
                manifest.pop("written", None)
                manifest |= notes | {"files": {name: self._written(name, writer) for name, writer in writers.items()}}
                arrays = arrays | {MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
                manifest["files"][ARRAYS] = self._written(ARRAYS, lambda path: _save_arrays(arrays, path))
                self._write_manifest(manifest)
            self.tidy()

    def restore(self, name: str, writer: Writer) -> None:
        """Write a finished study's file again, if it has been lost."""
        if not (self.path / name).exists():
            with self._locked(self.path / _LOCK, wait=True):
                manifest = self.manifest()
                manifest["files"][name] = self._written(name, writer)
                self._write_manifest(manifest)

    def _written(self, name: str, writer: Writer) -> str:
        with files.replacing(self.path / name) as draft:
            writer(draft)
        return _checksum(self.path / name)

    def tidy(self) -> None:
        """Remove the checkpoints, locks and drafts, and nothing else."""
        chunks, drafts = self.path / _CHUNKS, f".*{files.PARTIAL}"
        patterns = "[0-9]*-[0-9]*.npz", "[0-9]*-[0-9]*.lock", drafts
        for path in [*self.path.glob(drafts), *(path for pattern in patterns for path in chunks.glob(pattern))]:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            chunks.rmdir()

    def checked(self, manifest: Manifest, name: str) -> Path:
        """The path of a finished study's file, if that is as it was saved."""
        if not (self.path / name).is_file():
            raise self.damaged(name, "is missing", " Run the same sweep again to make it.")
        if not self._is_as_saved(manifest, name):
            raise self.damaged(name, "has been changed", " Move it away, and run the same sweep again to make it.")
        return self.path / name

    def is_complete(self) -> bool:
        return (self.path / DATA).exists() and "files" in self.manifest()

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        with self._locked(self.path / _CHUNKS / f"{name}.lock", wait=False) as claimed:
            yield claimed and not self.is_complete()

    def read(self, name: str) -> Arrays | None:
        try:
            arrays = load_arrays(self.path / _CHUNKS / f"{name}.npz")
        except _UNREADABLE:
            return None  # A damaged chunk is simply run again.
        if arrays.pop("release", None) != identity.of_release():
            message = f"The checkpoints in {self.path} are from another release of jaxrl, so their runs start again."
            warnings.warn(message, stacklevel=1)
            return None
        return arrays

    def write(self, name: str, arrays: Arrays) -> None:
        with files.replacing(self.path / _CHUNKS / f"{name}.npz") as draft:
            _save_arrays(arrays | {"release": np.array(identity.of_release())}, draft)
