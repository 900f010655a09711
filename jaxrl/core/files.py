"""Writing files safely: atomically, one process at a time, and with no text that a spreadsheet would run."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core.errors import InputError

DRAFT_SUFFIX = ".partial"
# Text that begins with =, +, - or @ and is not just a number, or that begins with a tab or a carriage return.
_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[=+\-@]|[\t\r]")
# What a file system without `flock` answers, such as Lustre or NFS mounted without locks.
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces the file at once. If anything fails, the file stays as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        # Otherwise a power cut could leave the new name on a file whose content never reached the disk.
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def write(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Lock a folder, or refuse at once if another process has. The system unlocks it when this one dies."""
    import filelock

    with contextlib.ExitStack() as held:
        try:
            try:
                held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except (NotImplementedError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _NO_FLOCK:
                    raise
                # The file's existence is then the lock, so a process that is killed may leave it behind.
                held.enter_context(filelock.SoftFileLock(folder / ".writer", timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is writing in {folder}. Wait for it, or give another folder. "
                f"If none is, delete {error.lock_file}."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
        yield


def as_plain_text(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
