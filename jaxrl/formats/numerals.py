"""Numbers as people write them: with a decimal comma, grouped, or as fractions and percentages."""

import re
from collections.abc import Iterable

from jaxrl.core.errors import InputError

_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:[\s'’]\d{3})+(?![\d/])")
# An apostrophe in front is how a spreadsheet is told to keep a number as text.
_SPACE_BY_A_SIGN = re.compile(r"^'|(?<=[-+/])\s+|\s+(?=[/%])")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some cell uses where they could not be grouping thousands."""
    lasts = ((text, max(".,", key=text.rfind)) for text in texts if "." in text or "," in text)
    return {mark for text, mark in lasts if not _GROUPED[mark].fullmatch(text)}


def parse(text: str, marks: set[str]) -> float:
    text = text.replace("−", "-").replace("–", "-")
    text = _SPACE_BY_A_SIGN.sub("", _SPACE_BETWEEN_THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text))
    if "_" in text:
        raise ValueError(text)
    if text.endswith("%"):
        return parse(text[:-1], marks) / 100
    if text.count("/") == 1:
        return parse(text.split("/")[0], marks) / parse(text.split("/")[1], marks)
    mark, other = sorted(".,", key=text.rfind, reverse=True)
    if _GROUPED[mark].fullmatch(text):
        if marks == {other} or text.count(mark) > 1:
            return float(text.replace(mark, ""))
        if marks != {mark}:
            raise InputError(
                f"is {text}, in which {mark!r} could mark decimals or thousands. Write it without grouping."
            )
    whole, _, fraction = text.rpartition(mark)
    if other in whole and _GROUPED[other].fullmatch(whole):
        text = f"{whole.replace(other, '')}.{fraction}"
    return float(text.replace(",", "."))
