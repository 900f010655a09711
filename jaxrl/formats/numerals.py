"""Numbers as people write them: with a decimal comma, grouped, or as fractions and percentages."""

import re
from collections.abc import Iterable

from jaxrl.core.errors import InputError

# For each mark, a whole number whose thousands it separates, as in 1,234,567.
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:[\s'’]\d{3})+(?![\d/])")
# An apostrophe in front is how a spreadsheet is told to keep a number as text.
_SPACE_BY_A_SIGN = re.compile(r"^'|(?<=[-+/])\s+|\s+(?=[/%])")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Which of "." and "," some text uses as a decimal mark, where it could not be grouping thousands."""
    marks = set()
    for text in texts:
        if "." in text or "," in text:
            last_mark = max(".,", key=text.rfind)
            if not _GROUPED[last_mark].fullmatch(text):
                marks.add(last_mark)
    return marks


def parse(text: str, marks: set[str]) -> float:
    """The number in `text`. `marks` are the decimal marks of the same file, which decide what 1,000 means.

    Raises `InputError` if that is ambiguous, with a message to follow the number's name, and `ValueError` if the text
    is not a number.
    """
    text = text.replace("−", "-").replace("–", "-")
    text = _SPACE_BETWEEN_THOUSANDS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    text = _SPACE_BY_A_SIGN.sub("", text)
    if "_" in text:  # Python's float would read 1_0 as 10.
        raise ValueError(text)
    if text.endswith("%"):
        return parse(text.removesuffix("%"), marks) / 100
    if text.count("/") == 1:
        numerator, denominator = text.split("/")
        return parse(numerator, marks) / parse(denominator, marks)
    last_mark, other_mark = sorted(".,", key=text.rfind, reverse=True)
    if _GROUPED[last_mark].fullmatch(text):
        if marks == {other_mark} or text.count(last_mark) > 1:
            return float(text.replace(last_mark, ""))
        if marks != {last_mark}:
            raise InputError(
                f"is {text}, in which {last_mark!r} could mark decimals or thousands. Write it without grouping."
            )
    whole, _, fraction = text.rpartition(last_mark)
    if other_mark in whole and _GROUPED[other_mark].fullmatch(whole):
        text = f"{whole.replace(other_mark, '')}.{fraction}"
    return float(text.replace(",", "."))
