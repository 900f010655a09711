"""Labels that differ only in how they are spelt."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

# Soft hyphens, combining accents, characters of no width, and quotes.
_IGNORED_CHARACTERS = re.compile("[\u00ad\u0300-\u036f\u200b-\u200f\u2060\ufeff\"'‘’“”]")
# As in np.int64(3), which is how NumPy prints a number inside a tuple.
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
# With an exponent, with digits that are only rounding, or a zero with a sign.
_ODD_FLOAT = re.compile(r"(?<![\w.])(?:-?\d+(?:\.\d*)?e[-+]?\d{1,2}|-?\d+\.\d{13,}|-0(?:\.0*)?)(?![\w.])")
_OUTER_BRACKETS = re.compile(r"^[(\[]|[)\]]$", re.MULTILINE)
_LEADING_ZEROS = re.compile(r"(?<![\d.])\+?0+(?=\d)|(?<![\w.])\+(?=\d)")
_TRAILING_ZEROS = re.compile(r"(?<=\d)(?:\.0*|(\.\d*[1-9])0+)(?!\d)")
_SPACE_BETWEEN_DIGITS = re.compile(r"(?<=\d) +(?=\d)")
# The mark in go_left or go-left.
_WORD_JOINER = re.compile(r"(?<=[^\W_][^\W\d_])[_-](?=[^\W_])")


def _positional_float(match: re.Match[str]) -> str:
    """To 12 digits, with no exponent. Adding 0 turns -0.0 into 0.0."""
    rounded = float(f"{float(match[0]) + 0:.12g}")
    return np.format_float_positional(rounded)


def normalise(labels: Sequence[str]) -> list[str]:
    """Each without case, accents, spaces, quotes, outer brackets, the marks that join words, and needless zeros."""
    # There may be a million labels, so each substitution runs once, on a text with a label on each line.
    text = "\n".join(" ".join(label.split()) for label in labels)
    text = unicodedata.normalize("NFKD", text).casefold().replace("−", "-")
    text = _IGNORED_CHARACTERS.sub("", text)
    text = _NUMPY_SCALAR.sub(r"\1", text)
    text = _ODD_FLOAT.sub(_positional_float, text)
    text = _OUTER_BRACKETS.sub("", text)
    text = _LEADING_ZEROS.sub("", text)
    text = _TRAILING_ZEROS.sub(r"\1", text)
    text = _SPACE_BETWEEN_DIGITS.sub(",", text)
    text = _WORD_JOINER.sub("", text)
    return text.replace(" ", "").split("\n")


def similar_groups(labels: Sequence[str]) -> list[list[int]]:
    """The positions of each set of two or more labels that are equal once normalised."""
    normalised = normalise(labels)
    if len(set(normalised)) == len(normalised):
        return []
    groups: dict[str, list[int]] = {}
    for position, text in enumerate(normalised):
        groups.setdefault(text, []).append(position)
    return [group for group in groups.values() if len(group) > 1]
