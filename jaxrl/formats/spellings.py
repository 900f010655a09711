"""Labels that differ only in how they are spelt."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_UNSEEN = re.compile("[\u00ad\u0300-\u036f\u200b-\u200f\u2060\ufeff\"'‘’“”]")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
# With an exponent, with digits that are only rounding, or a zero with a sign.
_ODD_FLOAT = re.compile(r"(?<![\w.])(?:-?\d+(?:\.\d*)?e[-+]?\d{1,2}|-?\d+\.\d{13,}|-0(?:\.0*)?)(?![\w.])")
_BRACKETS = re.compile(r"^[(\[]|[)\]]$", re.MULTILINE)
_LEADING_ZEROS = re.compile(r"(?<![\d.])\+?0+(?=\d)|(?<![\w.])\+(?=\d)")
_TRAILING_ZEROS = re.compile(r"(?<=\d)(?:\.0*|(\.\d*[1-9])0+)(?!\d)")
_BETWEEN_DIGITS = re.compile(r"(?<=\d) +(?=\d)")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W_][^\W\d_])[_-](?=[^\W_])")


def plain(labels: Sequence[str]) -> list[str]:
    """Each without case, accents, spaces, quotes, outer brackets, the marks that join words, and needless zeros."""
    # As one text, since there may be a million.
    text = "\n".join(" ".join(label.split()) for label in labels)
    text = _UNSEEN.sub("", unicodedata.normalize("NFKD", text).casefold().replace("−", "-"))
    text = _NUMPY_SCALAR.sub(r"\1", text)
    text = _ODD_FLOAT.sub(lambda found: np.format_float_positional(float(f"{float(found[0]) + 0:.12g}")), text)
    text = _TRAILING_ZEROS.sub(r"\1", _LEADING_ZEROS.sub("", _BRACKETS.sub("", text)))
    text = _BETWEEN_LETTERS.sub("", _BETWEEN_DIGITS.sub(",", text))
    return text.replace(" ", "").split("\n")


def alike(labels: Sequence[str]) -> list[list[int]]:
    """The positions of each set of labels that may be one."""
    spelt = plain(labels)
    if len(set(spelt)) == len(spelt):
        return []
    groups: dict[str, list[int]] = {}
    for position, text in enumerate(spelt):
        groups.setdefault(text, []).append(position)
    return [group for group in groups.values() if len(group) > 1]
