"""Writing files safely: atomically, and with no text that a spreadsheet would run as a formula."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core.errors import InputError

DRAFT_SUFFIX = ".partial"
# Text that begins with =, +, - or @ and is not just a number, or that begins with a tab or a carriage return.
_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[=+\-@]|[\t\r]")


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


def as_plain_text(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
