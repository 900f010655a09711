"""Grid worlds drawn as text. Nothing that could be a cell or a row is ever passed over."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrl.core.errors import InputError
from jaxrl.envs.grid import GridWorld
from jaxrl.envs.layout import MOST_CELLS
from jaxrl.formats import numerals
from jaxrl.formats.reading import refuse_setting

_OPEN, _WALL, _START = (".", "_", "f"), ("#", "w"), ("s",)
_EXITS = {"+": 1.0, "g": 1.0, "-": -1.0, "h": 0.0}
_SYMBOLS = {*_OPEN, *_WALL, *_START, *_EXITS}
_NUMBER = re.compile(r"!?[-+]?(\d+([.,]\d*)*|[.,]\d+)(e[-+]?\d+)?")
_WORD = re.compile(r"[^\W\d_]{2,}")
_FILLERS = " \t,;\u00a0"
_ALLOWED = (
    ". (open), # (wall), S (start), a number (an exit that pays it), + or - (an exit that pays ±1), "
    "or !number (a hazard)"
)


class _Row(NamedTuple):
    number: int
    cells: list[str]


def _is_cell(text: str) -> bool:
    return text in _SYMBOLS or bool(_NUMBER.fullmatch(text))


def _has_words(line: str) -> bool:
    return any(not _SYMBOLS.issuperset(word) for word in _WORD.findall(line))


def _unseparated(line: str) -> list[str]:
    """Split at spaces, or else into characters."""
    words = line.split()
    return words if len(words) != 1 or _NUMBER.fullmatch(words[0]) else list(words[0])


def _splitter(lines: Sequence[str]) -> Callable[[str], list[str]]:
    """One way to split every line, from the first separator that stands between two cells."""
    text = "\n".join(line.strip(_FILLERS) for line in lines)
    if ";" in text or "\t" in text:
        separator = ";" if ";" in text else "\t"
    elif ", " in text:
        separator = r",(?!\d)" if re.search(r"\d,\d", text) else ","
    elif "," in text and " " not in text:
        separator = ","
    else:
        return lambda line: _unseparated(line.strip(_FILLERS))
    return lambda line: [cell.strip() for cell in re.split(separator, line)]


def _is_title(line: str, cells: list[str], width: int, stands_apart: bool) -> bool:
    """Words, in a line that is too short or too long for a row, or has an empty line under it."""
    filled = list(filter(None, cells))
    if len(line.split()) == 1 and len(filled) > 1 and "".join(filled) == line.strip(_FILLERS):
        # One word could be a row with no spaces, so it must have nothing but letters and digits.
        is_mostly_words = line.strip(_FILLERS).isalnum() and 2 * sum(map(_is_cell, filled)) < len(filled)
    else:
        is_mostly_words = 2 * sum(map(_is_cell, filled)) <= len(filled)
    return _has_words(line) and is_mostly_words and (stands_apart or len(filled) != width)


def _rows(text: str, source: str) -> list[_Row]:
    """The rows under any title. Those of a spreadsheet may have empty cells."""
    lines = text.lower().replace("−", "-").replace('"', "").splitlines()
    filled = [number for number, line in enumerate(lines) if line.strip(_FILLERS)]
    plain = [number for number in filled if not _has_words(lines[number])] or filled
    if not filled:
        raise InputError(f"{source} has no rows. Its cells may be: {_ALLOWED}.")
    split = _splitter([lines[number] for number in plain])
    width = len(list(filter(None, split(lines[plain[-1]]))))
    is_single_spaced = len(plain) == 1 or plain[-1] == plain[-2] + 1
    first = filled[0]
    for number in filled[: filled.index(plain[0])]:
        stands_apart = is_single_spaced and any(not line.strip(_FILLERS) for line in lines[number : plain[0]])
        if not _is_title(lines[number], split(lines[number]), width, stands_apart):
            break
        refuse_setting(lines[number], f"{source}, line {number + 1}")
        first = filled[filled.index(number) + 1]
        if first == number + 1 and set(lines[first].strip()) in ({"-"}, {"_"}):
            raise InputError(
                f"{source}, line {first + 1} could underline the title. Remove it, or leave an empty line above."
            )
    while first and not lines[first - 1].strip(_FILLERS):
        first -= 1
    rows = (_Row(number + 1, split(lines[number])) for number in range(first, len(lines)))
    # A line with no cell in it could be a row of empty ones only if it has enough separators.
    return [row for row in rows if any(cell.strip(_FILLERS) for cell in row.cells) or len(row.cells) >= max(width, 2)]


def _without_margins(rows: list[_Row]) -> list[_Row]:
    """Empty rows and columns round the edge, where the map has its own mark for an open cell."""
    if all(all(row.cells) for row in rows) or not any(cell in _OPEN for row in rows for cell in row.cells):
        return rows
    used = [place for place, row in enumerate(rows) if any(row.cells)]
    rows = rows[used[0] : used[-1] + 1]
    columns = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    return [_Row(number, cells[min(columns) : max(columns) + 1]) for number, cells in rows]


def _counts(cells: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2 or 1, 2, 3, and so on, or the same backwards."""
    if len(cells) < 2 or not all(map(str.isdecimal, cells)):
        return False
    numbers = list(map(int, cells if int(cells[0]) < int(cells[-1]) else cells[::-1]))
    return numbers[0] in (0, 1) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _check(rows: list[_Row], source: str) -> None:
    width = len(rows[0].cells)
    if width * len(rows) > MOST_CELLS:
        raise InputError(f"{source} has {width:,} × {len(rows):,} cells, and a grid may have {MOST_CELLS:,}.")
    for number, cells in rows[0], rows[-1]:
        if _counts(cells) or (not cells[0] and _counts(cells[1:])):
            raise InputError(
                f"{source}, line {number} seems to number the columns. Remove it, or write exits with a sign, as in +1."
            )
    for number, cells in rows:
        for place, cell in enumerate(cells, 1):
            if not cell:
                raise InputError(f"{source}, line {number}: cell {place} is empty. Write . for an open cell.")
            if not _is_cell(cell):
                hint = " If the line is a title, leave an empty one under it." if number == rows[0].number else ""
                raise InputError(f"{source}, line {number}: {cell!r} is not a cell.{hint} Allowed: {_ALLOWED}.")
        if len(cells) != width:
            raise InputError(f"{source}, line {number}: {len(cells)} cells, but line {rows[0].number} has {width}.")
    if any(_counts([row.cells[edge] for row in rows]) for edge in (0, -1)):
        raise InputError(
            f"{source} seems to number its rows. Remove the numbers, or write exits with a sign, as in +1."
        )


def parse(text: str, source: str = "The map") -> GridWorld:
    if len(text) > 16 * MOST_CELLS:
        raise InputError(f"{source} is too long: a grid may have {MOST_CELLS:,} cells.")
    rows, lines = _without_margins(_rows(text, source)), text.splitlines()
    _check(rows, source)
    marks = numerals.decimal_marks(cell for row in rows for cell in row.cells if cell not in _SYMBOLS)
    if not any("," in cell for row in rows for cell in row.cells) and ";" not in text:
        marks = {"."}

    def paid(cell: str, number: int) -> float:
        if len(rows[0].cells) > 1 and not re.search(r"[\s,;]", lines[number - 1].strip(_FILLERS)):
            raise InputError(
                f"{source}, line {number}: {cell!r} is not a cell. Put spaces between the cells of a map with numbers."
            )
        try:
            if re.match(r"0\d", cell):
                raise InputError(f"is {cell}, which seems to be part of a number. Write it without grouping.")
            return numerals.parse(cell.removeprefix("!"), marks)
        except ValueError as error:
            cause = error if isinstance(error, InputError) else f"is {cell}, which is not a number."
            raise InputError(f"{source}, line {number}: a reward {cause}") from None

    walls, starts, exits, hazards = [], [], {}, {}
    for depth, (number, cells) in enumerate(rows):
        for column, cell in enumerate(cells, 1):
            at = column, len(rows) - depth
            if cell in _WALL:
                walls.append(at)
            elif cell in _START:
                starts.append(at)
            elif cell.startswith("!"):
                hazards[at] = paid(cell, number)
            elif cell not in _OPEN:
                exits[at] = _EXITS[cell] if cell in _EXITS else paid(cell, number)
    if not starts:
        raise InputError(f"{source} has no start. Mark one with S.")
    return GridWorld(len(rows[0].cells), len(rows), walls, exits, starts, hazards)
