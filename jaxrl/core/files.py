"""Writing files without ever leaving half of one, or a formula."""

import os
import re
import uuid
from pathlib import Path

from jaxrl.core.errors import InputError

PARTIAL = ".partial"
_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[=+\-@]|[\t\r]")


def write(path: Path, content: bytes) -> None:
    """Replace the file at once, or if that fails leave it as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def as_plain_text(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
