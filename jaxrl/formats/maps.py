"""Grid worlds drawn as text. Text that could be a cell or a row is either read or refused, and never skipped."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrl.core.errors import InputError
from jaxrl.envs.grid import GridWorld
from jaxrl.envs.layout import MAX_CELLS, Cell
from jaxrl.formats import numerals
from jaxrl.formats.reading import refuse_setting

# The map is read in lower case. The letters f, g and h are Frozen Lake's: frozen, goal and hole.
_OPEN = (".", "_", "f")
_WALL = ("#", "w")
_START = ("s",)
_EXIT_REWARDS = {"+": 1.0, "g": 1.0, "-": -1.0, "h": 0.0}
_SYMBOLS = {*_OPEN, *_WALL, *_START, *_EXIT_REWARDS}
# The reward of an exit, or with ! in front that of a hazard.
_NUMBER = re.compile(r"!?[-+]?(\d+([.,]\d*)*|[.,]\d+)(e[-+]?\d+)?")
_WORD = re.compile(r"[^\W\d_]{2,}")
# What a spreadsheet or an editor may leave at the ends of a line.
_PADDING = " \t,;\u00a0"
_ALLOWED_CELLS = (
    ". (open), # (wall), S (start), a number (an exit that pays it), + or - (an exit that pays ±1), "
    "or !number (a hazard)"
)


class _Row(NamedTuple):
    line_number: int  # From 1.
    cells: list[str]


def _is_cell(text: str) -> bool:
    return text in _SYMBOLS or bool(_NUMBER.fullmatch(text))


def _has_words(line: str) -> bool:
    """Whether the line has a run of letters that could not be cells, as "sffg" could."""
    return any(not _SYMBOLS.issuperset(word) for word in _WORD.findall(line))


def _split_without_separator(line: str) -> list[str]:
    """Split at spaces, or into characters if the line is one word that is not a number."""
    words = line.strip(_PADDING).split()
    if len(words) == 1 and not _NUMBER.fullmatch(words[0]):
        return list(words[0])
    return words


def _splitter(lines: Sequence[str]) -> Callable[[str], list[str]]:
    """One way to split every line, from the first separator that stands between two cells."""
    text = "\n".join(line.strip(_PADDING) for line in lines)
    if ";" in text or "\t" in text:
        separator = ";" if ";" in text else "\t"
    elif ", " in text:
        # A comma directly before a digit may be a decimal mark.
        separator = r",(?!\d)" if re.search(r"\d,\d", text) else ","
    elif "," in text and " " not in text:
        separator = ","
    else:
        return _split_without_separator
    return lambda line: [cell.strip() for cell in re.split(separator, line)]


def _is_title(line: str, cells: list[str], width: int, has_gap_below: bool) -> bool:
    """A title is mostly words, and is too short or too long for a row, or has an empty line under it."""
    filled = [cell for cell in cells if cell]
    valid_count = sum(map(_is_cell, filled))
    stripped = line.strip(_PADDING)
    if len(line.split()) == 1 and len(filled) > 1 and "".join(filled) == stripped:
        # One word could be a row with no spaces, so it must have nothing but letters and digits.
        is_mostly_words = stripped.isalnum() and 2 * valid_count < len(filled)
    else:
        is_mostly_words = 2 * valid_count <= len(filled)
    return _has_words(line) and is_mostly_words and (has_gap_below or len(filled) != width)


def _is_blank(line: str) -> bool:
    return not line.strip(_PADDING)


def _read_rows(text: str, source: str) -> list[_Row]:
    """The rows under any title. Those of a spreadsheet may have empty cells."""
    lines = text.lower().replace("−", "-").replace('"', "").splitlines()
    filled_lines = [index for index, line in enumerate(lines) if not _is_blank(line)]
    if not filled_lines:
        raise InputError(f"{source} has no rows. Its cells may be: {_ALLOWED_CELLS}.")
    # Lines with no words cannot be titles, so they decide the separator and the width.
    grid_lines = [index for index in filled_lines if not _has_words(lines[index])] or filled_lines
    split = _splitter([lines[index] for index in grid_lines])
    width = sum(1 for cell in split(lines[grid_lines[-1]]) if cell)
    is_single_spaced = len(grid_lines) == 1 or grid_lines[-1] == grid_lines[-2] + 1

    first_row = filled_lines[0]
    for index, next_index in itertools.pairwise(filled_lines):
        if index == grid_lines[0]:
            break
        has_gap_below = is_single_spaced and any(map(_is_blank, lines[index : grid_lines[0]]))
        if not _is_title(lines[index], split(lines[index]), width, has_gap_below):
            break
        refuse_setting(lines[index], f"{source}, line {index + 1}")
        if next_index == index + 1 and set(lines[next_index].strip()) in ({"-"}, {"_"}):
            raise InputError(
                f"{source}, line {next_index + 1} could underline the title. Remove it, or leave an empty line above."
            )
        first_row = next_index
    # A line of nothing but separators may be a row of empty cells, so such lines above the first row are kept.
    while first_row > 0 and _is_blank(lines[first_row - 1]):
        first_row -= 1
    rows = [_Row(index + 1, split(lines[index])) for index in range(first_row, len(lines))]
    # A line with no cell in it could be a row of empty ones only if it has enough separators.
    return [row for row in rows if not all(map(_is_blank, row.cells)) or len(row.cells) >= max(width, 2)]


def _without_margins(rows: list[_Row]) -> list[_Row]:
    """Drop empty rows and columns round the edge, unless an empty cell could be meant as an open one."""
    has_empty_cells = not all(all(row.cells) for row in rows)
    if not has_empty_cells:
        return rows
    marks_open_cells = any(cell in _OPEN for row in rows for cell in row.cells)
    if not marks_open_cells:
        return rows
    used_rows = [index for index, row in enumerate(rows) if any(row.cells)]
    rows = rows[used_rows[0] : used_rows[-1] + 1]
    used_columns = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    inside = slice(min(used_columns), max(used_columns) + 1)
    return [_Row(row.line_number, row.cells[inside]) for row in rows]


def _is_numbering(cells: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2 or 1, 2, 3, and so on, or the same backwards."""
    if len(cells) < 2 or not all(map(str.isdecimal, cells)):
        return False
    numbers = [int(cell) for cell in cells]
    if numbers[0] >= numbers[-1]:
        numbers.reverse()
    return numbers[0] in (0, 1) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _check_rows(rows: list[_Row], source: str) -> None:
    """Refuse all but a rectangle of valid cells. Numbers along an edge are refused, as they would be read as exits."""
    top_line = rows[0].line_number
    width = len(rows[0].cells)
    if width * len(rows) > MAX_CELLS:
        raise InputError(f"{source} has {width:,} × {len(rows):,} cells, and a grid may have {MAX_CELLS:,}.")
    for line_number, cells in rows[0], rows[-1]:
        if _is_numbering(cells) or (not cells[0] and _is_numbering(cells[1:])):
            raise InputError(
                f"{source}, line {line_number} seems to number the columns. "
                "Remove it, or write exits with a sign, as in +1."
            )
    for line_number, cells in rows:
        for column, cell in enumerate(cells, 1):
            if not cell:
                raise InputError(f"{source}, line {line_number}: cell {column} is empty. Write . for an open cell.")
            if not _is_cell(cell):
                hint = " If the line is a title, leave an empty one under it." if line_number == top_line else ""
                raise InputError(
                    f"{source}, line {line_number}: {cell!r} is not a cell.{hint} Allowed: {_ALLOWED_CELLS}."
                )
        if len(cells) != width:
            raise InputError(f"{source}, line {line_number}: {len(cells)} cells, but line {top_line} has {width}.")
    left_edge = [row.cells[0] for row in rows]
    right_edge = [row.cells[-1] for row in rows]
    if _is_numbering(left_edge) or _is_numbering(right_edge):
        raise InputError(
            f"{source} seems to number its rows. Remove the numbers, or write exits with a sign, as in +1."
        )


def _decimal_marks(rows: list[_Row], text: str) -> set[str]:
    """The point, unless a comma in a cell or a semicolon between cells suggests a locale with a decimal comma."""
    numbers = [cell for row in rows for cell in row.cells if cell not in _SYMBOLS]
    if ";" in text or any("," in number for number in numbers):
        return numerals.decimal_marks(numbers)
    return {"."}


def _parse_reward(cell: str, decimal_marks: set[str], location: str) -> float:
    try:
        if re.match(r"0\d", cell):
            raise InputError(f"is {cell}, which seems to be part of a number. Write it without grouping.")
        return numerals.parse(cell.removeprefix("!"), decimal_marks)
    except InputError as error:
        raise InputError(f"{location}: a reward {error}") from None
    except ValueError:
        raise InputError(f"{location}: a reward is {cell}, which is not a number.") from None


def parse(text: str, source: str = "The map") -> GridWorld:
    """The grid world that `text` draws. `source` names the text in errors."""
    if len(text) > 16 * MAX_CELLS:
        raise InputError(f"{source} is too long: a grid may have {MAX_CELLS:,} cells.")
    rows = _without_margins(_read_rows(text, source))
    _check_rows(rows, source)
    width, height = len(rows[0].cells), len(rows)
    lines = text.splitlines()
    decimal_marks = _decimal_marks(rows, text)

    def reward(cell: str, line_number: int) -> float:
        location = f"{source}, line {line_number}"
        # In a row with no separators, 10 would be read as the two cells 1 and 0.
        if width > 1 and not re.search(r"[\s,;]", lines[line_number - 1].strip(_PADDING)):
            raise InputError(f"{location}: {cell!r} is not a cell. Put spaces between the cells of a map with numbers.")
        return _parse_reward(cell, decimal_marks, location)

    walls: list[Cell] = []
    starts: list[Cell] = []
    exits: dict[Cell, float] = {}
    hazards: dict[Cell, float] = {}
    for rows_above, (line_number, cells) in enumerate(rows):
        for column, cell in enumerate(cells, 1):
            position = column, height - rows_above  # (1, 1) is the bottom left.
            if cell in _WALL:
                walls.append(position)
            elif cell in _START:
                starts.append(position)
            elif cell in _EXIT_REWARDS:
                exits[position] = _EXIT_REWARDS[cell]
            elif cell.startswith("!"):
                hazards[position] = reward(cell, line_number)
            elif cell not in _OPEN:
                exits[position] = reward(cell, line_number)
    if not starts:
        raise InputError(f"{source} has no start. Mark one with S.")
    return GridWorld(width, height, walls, exits, starts, hazards)
