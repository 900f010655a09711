"""A study's folder: its manifest, its locks, and its tiles while it is unfinished. `docs/formats.md` describes it."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.engine.pool import Store
from jaxrl.engine.results import Arrays

FORMAT = 1
MANIFEST, _LOCK, _TILES = "study.json", ".lock", "unfinished"


def packed(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpacked(content: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Folder(Store):
    keeps = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def damaged(self, name: str, how: str) -> InputError:
        return InputError(f"The study in {self.path} is damaged: {name} {how}.")

    def manifest(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).is_file():
            raise InputError(f"{self.path} is not a saved study: it has no {MANIFEST}.")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{self.path} is in format {manifest['format']}, and this jaxrl reads up to {FORMAT}. Upgrade it."
                )
            intact = manifest["identity"] == digest(json.dumps(manifest["study"], sort_keys=True).encode())
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise self.damaged(MANIFEST, "cannot be read") from None
        if not intact:
            raise self.damaged(MANIFEST, "has been changed")
        return manifest

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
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

    def open(self, study: Any, notes: dict[str, Any]) -> dict[str, Any]:
        """Claim the folder for the study with this description, or find that it is already that study's."""
        identity = digest(json.dumps(study, sort_keys=True).encode())
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. A study needs a folder.")
        others = [each.name for each in self.path.glob("*") if not each.name.startswith(".")]
        if others and not (self.path / MANIFEST).exists():
            raise InputError(f"{self.path} holds other files, such as {others[0]}. Give a new or empty folder.")
        with self._locked(self.path / _LOCK, wait=True):
            if not (self.path / MANIFEST).exists():
                self._write_manifest({"format": FORMAT, "identity": identity, **notes, "study": study})
            manifest = self.manifest()
        if manifest["identity"] != identity:
            differing = ", ".join(
                name for name in study if json.dumps(study[name]) != json.dumps(manifest["study"].get(name))
            )
            raise InputError(f"{self.path} holds a different study (it differs in: {differing}). Give another folder.")
        return manifest

    def complete(self, contents: dict[str, bytes], notes: dict[str, Any]) -> None:
        """The manifest is written last, so a study is complete only once all its files are."""
        with self._locked(self.path / _LOCK, wait=True):
            if "files" not in (manifest := self.manifest()):
                for name, content in contents.items():
                    files.write(self.path / name, content)
                self._write_manifest(
                    manifest | notes | {"files": {name: digest(content) for name, content in contents.items()}}
                )
            self.tidy()

    def tidy(self) -> None:
        shutil.rmtree(self.path / _TILES, ignore_errors=True)
        for draft in self.path.glob(f".*{files.PARTIAL}"):
            draft.unlink(missing_ok=True)

    def content(self, manifest: dict[str, Any], name: str) -> bytes:
        if not (self.path / name).is_file():
            raise self.damaged(name, "is missing")
        content = (self.path / name).read_bytes()
        if digest(content) != manifest["files"].get(name):
            raise self.damaged(name, "has been changed")
        return content

    def is_complete(self) -> bool:
        return (self.path / "data.nc").exists() and "files" in self.manifest()

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        with self._locked(self.path / _TILES / f"{name}.lock", wait=False) as claimed:
            yield claimed and not self.is_complete()

    def read(self, name: str) -> Arrays | None:
        try:
            return unpacked((self.path / _TILES / f"{name}.npz").read_bytes())
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
            return None  # A damaged tile is simply run again.

    def write(self, name: str, arrays: Arrays) -> None:
        files.write(self.path / _TILES / f"{name}.npz", packed(arrays))
