"""A study's folder: its manifests, its lock, and the one moment at which a finished study replaces an earlier one.

`docs/formats.md` describes the files.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.engine.results import Arrays
from jaxrl.study.archives import NPZ_ERRORS, save_arrays
from jaxrl.study.migration import FORMAT, migrated

MANIFEST = "study.json"
TABLE = "table.csv"
DATA = "data.nc"
ARRAYS = "arrays.npz"
CARRIES = "carries.npz"
UNFINISHED = "unfinished"
# It marks the folder of a search in stages, which holds a study's folder for each stage.
TUNING = "tuning.json"
_PREFIX_LENGTH = 12
_FORMAT_1_CHECKPOINTS = "[0-9]*-[0-9]*.npz", "[0-9]*-[0-9]*.lock"
Manifest = dict[str, Any]
Description = dict[str, Any]
# Writes one of the study's files to the path that it is given.
Writer = Callable[[Path], object]


def _hash_of(description: Description) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def new_manifest(description: Description, notes: Mapping[str, Any], earlier: Manifest | None) -> Manifest:
    """A study keeps the identity that it had `earlier`, before it grew. `notes` are no part of that."""
    digest = _hash_of(description)
    identity = earlier["identity"] if earlier else digest
    return {"format": FORMAT, "identity": identity, "hash": digest, **notes, "study": description}


def checkpoint_prefix(manifest: Manifest) -> str:
    """It begins the names of an unfinished study's files, so that those of two sizes of a study never mix."""
    return f"{_hash_in(manifest)[:_PREFIX_LENGTH]}-"


def _hash_in(manifest: Manifest) -> str:
    return manifest["hash" if "hash" in manifest else "identity"]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def differences(description: Description, manifest: Manifest) -> list[str]:
    """The keys under which a study's description differs from the one in a manifest.

    Axes are compared by name only, because their labels may be paths, which depend on the current folder.
    """

    def as_json(description: Description, name: str) -> str:
        value = [axis["name"] for axis in description[name]] if name == "axes" else description.get(name)
        return json.dumps(value, sort_keys=True)

    stored = migrated(manifest)
    return [name for name in description if as_json(description, name) != as_json(stored, name)]


def _write_manifest(path: Path, manifest: Manifest) -> None:
    files.write(path, json.dumps(manifest, indent=1, allow_nan=False).encode())


def _write_file(path: Path, writer: Writer) -> str:
    """Gives the new file's checksum."""
    with files.replacing(path) as draft:
        writer(draft)
    return _checksum(path)


class Folder:
    """The folder in which one study is saved. One process may write in it, while any number read.

    It holds a finished study, an unfinished one, or both while the finished one grows. Only a finished study's
    manifest has `files`, with each one's checksum.

    A study's files are written in a staging folder, the manifest last. From then on they are the finished study,
    wherever each of them is on its way to the top.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / UNFINISHED
        self._staging = self.checkpoints / "staged"

    def _damage_error(self, name: str, problem: str, remedy: str = "") -> InputError:
        return InputError(f"The study in {self.path} is damaged: {name} {problem}.{remedy}")

    def refusal(self, cause: str, remedy: str = "Give another folder.") -> InputError:
        """For a study that the folder cannot take."""
        if self.finished() and self.unfinished():
            remedy += f" To give up the growth that is under way, delete {self.checkpoints}."
        return InputError(f"{self.path} holds a different study: {cause}. {remedy}")

    def _read_manifest(self, path: Path) -> Manifest | None:
        """None if there is none. One that has been edited is refused."""
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        try:
            manifest = json.loads(content)
            is_newer = manifest["format"] > FORMAT
            is_intact = is_newer or _hash_in(manifest) == _hash_of(manifest["study"])
        except (ValueError, KeyError, TypeError):
            raise self._damage_error(MANIFEST, "cannot be read") from None
        if is_newer:
            raise InputError(
                f"{self.path} is in format {manifest['format']}, and this jaxrl reads up to {FORMAT}. Upgrade it."
            )
        if not is_intact:
            raise self._damage_error(MANIFEST, "has been changed")
        return manifest

    def _copy_of_manifest(self) -> Manifest | None:
        """The file of arrays holds a copy, so that the study outlives the loss of any one file."""
        with contextlib.suppress(*NPZ_ERRORS, OSError), np.load(self.path / ARRAYS, allow_pickle=False) as archive:
            manifest = json.loads(archive[MANIFEST].tobytes())
            manifest["files"][ARRAYS] = _checksum(self.path / ARRAYS)
            return manifest
        return None

    def _main_manifest(self) -> Manifest | None:
        staged = self._read_manifest(self._staging / MANIFEST)
        return staged or self._read_manifest(self.path / MANIFEST) or self._copy_of_manifest()

    def manifest(self) -> Manifest:
        """That of the finished study, or of the unfinished one if that is all there is."""
        if (manifest := self._main_manifest()) is None:
            if (self.path / TUNING).exists():
                studies = ", ".join(sorted(path.parent.name for path in self.path.glob(f"*/{MANIFEST}"))) or "none yet"
                raise InputError(f"{self.path} holds a search in stages. Open one of the studies in it: {studies}.")
            raise InputError(f"{self.path} is not a saved study: it has no {MANIFEST}.")
        return manifest

    def finished(self) -> Manifest | None:
        manifest = self._main_manifest()
        return manifest if manifest and "files" in manifest else None

    def unfinished(self) -> Manifest | None:
        if (self._staging / MANIFEST).exists():
            return None
        manifest = self._read_manifest(self.checkpoints / MANIFEST) or self._read_manifest(self.path / MANIFEST)
        return manifest if manifest and "files" not in manifest else None

    def stamp(self) -> object:
        """It changes whenever a writer moves or removes what a reader may be reading."""
        contents = []
        for folder in self._staging, self.checkpoints, self.path:
            with contextlib.suppress(OSError):
                contents.append((folder, (folder / MANIFEST).read_bytes()))
        with contextlib.suppress(OSError):
            return contents, sorted(os.listdir(self._staging))
        return contents

    def _place_of(self, name: str) -> Path:
        is_staged = (self._staging / MANIFEST).exists() and (self._staging / name).exists()
        return (self._staging if is_staged else self.path) / name

    def has_file(self, manifest: Manifest, name: str) -> bool:
        """Whether a finished study's file is as it was saved."""
        path = self._place_of(name)
        return path.is_file() and _checksum(path) == manifest["files"].get(name)

    def checked(self, manifest: Manifest, name: str) -> Path:
        """The path of a finished study's file, if that is as it was saved."""
        if not self._place_of(name).is_file():
            raise self._damage_error(name, "is missing", " Run the same sweep again to make it.")
        if not self.has_file(manifest, name):
            raise self._damage_error(
                name, "has been changed", " Move it away, and run the same sweep again to make it."
            )
        return self._place_of(name)

    def has_results_of(self, description: Description) -> bool:
        """Whether this study is finished here, and has lost neither its data nor its arrays."""
        finished = self.finished()
        if finished is None or differences(description, finished):
            return False
        return all(self._place_of(name).exists() for name in (DATA, ARRAYS))

    def is_tidy(self) -> bool:
        """Whether a finished study leaves a writer nothing to do."""
        has_files = (self.path / MANIFEST).exists() and (self.path / TABLE).exists()
        return has_files and (not self.checkpoints.exists() or self.unfinished() is not None)

    def refuse_unless_empty_or_a_study(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. A study needs a folder.")
        names = [path.name for path in self.path.glob("*") if not path.name.startswith(".")]
        others = [name for name in names if name != UNFINISHED]
        if others and self._main_manifest() is None:
            raise InputError(f"{self.path} holds other files, such as {others[0]}. Give a new or empty folder.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Be the folder's one writer, and first end what a writer that died had left half done."""
        self.refuse_unless_empty_or_a_study()
        with files.sole_writer(self.path):
            if staged := self._read_manifest(self._staging / MANIFEST):
                self._move_in(staged)
            self.tidy()
            yield

    def _is_foreign_file(self, name: str) -> bool:
        """Whether a file of this name exists that is not as the study wrote it."""
        finished = self.finished()
        return (self.path / name).exists() and not (finished and self.has_file(finished, name))

    def refuse_foreign_files(self) -> None:
        """Those that finishing a study would overwrite."""
        for name in filter(self._is_foreign_file, (DATA, ARRAYS, CARRIES)):
            raise InputError(f"{self.path / name} is not as this study wrote it. Move it away, and try again.")

    def begin(self, manifest: Manifest) -> None:
        """Make this the unfinished study, in place of any other."""
        _write_manifest((self.checkpoints if self.finished() else self.path) / MANIFEST, manifest)

    def complete(self, manifest: Manifest, writers: Mapping[str, Writer], arrays: Arrays) -> None:
        """Make this the finished study, in place of any other, and remove the checkpoints."""
        # A table that someone has edited stays. Nothing reads it.
        writers = {name: writer for name, writer in writers.items() if name != TABLE or not self._is_foreign_file(name)}
        checksums = {name: _write_file(self._staging / name, writer) for name, writer in writers.items()}
        manifest = manifest | {"files": checksums}
        arrays = arrays | {MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
        checksums[ARRAYS] = _write_file(self._staging / ARRAYS, lambda path: save_arrays(arrays, path))
        _write_manifest(self._staging / MANIFEST, manifest)
        self._move_in(manifest)
        self.tidy()

    def _move_in(self, staged: Manifest) -> None:
        """It can be stopped anywhere, and begun again."""
        (self.checkpoints / MANIFEST).unlink(missing_ok=True)
        if CARRIES not in staged["files"]:
            (self.path / CARRIES).unlink(missing_ok=True)
        for name in DATA, TABLE, CARRIES, ARRAYS:
            if name in staged["files"] and (self._staging / name).exists():
                (self._staging / name).replace(self.path / name)
        (self._staging / MANIFEST).replace(self.path / MANIFEST)

    def mend(self, table_writer: Writer) -> None:
        """Write a finished study's table and manifest again, if they have been lost."""
        manifest = self.manifest()
        if not (self.path / TABLE).exists():
            manifest["files"][TABLE] = _write_file(self.path / TABLE, table_writer)
        elif (self.path / MANIFEST).exists():
            return
        _write_manifest(self.path / MANIFEST, manifest)

    def tidy(self, keep_unfinished: bool = True) -> None:
        """Remove drafts, and checkpoints that are not the unfinished study's. Nothing of the user's is touched."""
        unfinished = self.unfinished() if keep_unfinished else None
        in_use = (checkpoint_prefix(unfinished), f".{checkpoint_prefix(unfinished)}") if unfinished else ()
        drafts = f"*{files.DRAFT_SUFFIX}"
        leftovers = [self._staging / name for name in (DATA, TABLE, CARRIES, ARRAYS)]
        leftovers += self._staging.glob(f".{drafts}")
        for name in MANIFEST, TABLE:
            leftovers += self.path.glob(f".{name}{drafts}")
        for pattern in "[0-9a-f]" * _PREFIX_LENGTH + "-*", *_FORMAT_1_CHECKPOINTS, f".{drafts}":
            leftovers += (path for path in self.checkpoints.glob(pattern) if not path.name.startswith(in_use))
        for path in leftovers:
            path.unlink(missing_ok=True)
        for folder in self._staging, self.checkpoints:
            with contextlib.suppress(OSError):  # It is missing, or not empty.
                folder.rmdir()
