"""Grid worlds drawn as text."""

import re

from jaxrl.core.errors import InputError
from jaxrl.envs.grid import GridWorld
from jaxrl.envs.layout import MOST_CELLS

_OPEN, _WALL, _START = ("", ".", "_", "f"), ("#", "w"), ("s",)
_EXITS = {"+": 1.0, "g": 1.0, "-": -1.0, "h": 0.0}
_SYMBOLS = {*_OPEN, *_WALL, *_START, *_EXITS}
_NUMBER = re.compile(r"!?[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
_ALLOWED = (
    ". (open), # (wall), S (start), a number (an exit that pays it), + or - (an exit that pays ±1), "
    "or !number (a hazard)"
)


def _cells(line: str) -> list[str]:
    """Split at tabs or semicolons, or else at spaces or commas, or else into characters."""
    line = line.lower().replace("−", "-").replace('"', "")
    for separator in ";\t":
        if separator in line.strip():
            return [cell.strip() for cell in line.strip().rstrip(";").split(separator)]
    words = line.split()
    if "," in line and (len(words) == 1 or words[0].endswith(",")):
        return [cell.strip() for cell in line.strip().rstrip(",").split(",")]
    return words if len(words) > 1 or _NUMBER.fullmatch(words[0]) else list(words[0])


def _is_cell(text: str) -> bool:
    return text in _SYMBOLS or bool(_NUMBER.fullmatch(text))


def _is_title(line: str, cells: list[str], width: int) -> bool:
    """Words, unless the line looks like a row with a slip of the pen."""
    valid = sum(map(_is_cell, filter(None, cells)))
    return valid < len(cells) and bool(re.search(r"[^\W\d_]{2}", line)) and (len(cells) != width or 2 * valid < width)


def parse(text: str, source: str = "The map") -> GridWorld:
    if len(text) > 16 * MOST_CELLS:
        raise InputError(f"{source} is too long: a grid may have {MOST_CELLS:,} cells.")
    lines = [
        (number, line, _cells(line)) for number, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;"\u00a0')
    ]
    while lines and _is_title(*lines[0][1:], len(lines[-1][2])):
        del lines[0]
    if not lines:
        raise InputError(f"{source} has no rows. Its cells may be: {_ALLOWED}.")
    width, height = len(lines[0][2]), len(lines)
    if width * height > MOST_CELLS:
        raise InputError(f"{source} has {width:,} × {height:,} cells, and a grid may have {MOST_CELLS:,}.")
    walls, starts, exits, hazards = [], [], {}, {}
    for depth, (number, line, cells) in enumerate(lines):
        if len(cells) != width:
            raise InputError(f"{source}, line {number}: {len(cells)} cells, but line {lines[0][0]} has {width}.")
        compact = "".join(cells) == line.strip().lower()
        for column, cell in enumerate(cells, 1):
            at = column, height - depth
            if not _is_cell(cell) or (compact and width > 1 and cell.isdigit()):
                hint = " Put spaces between the cells of a map with numbers." if cell.isdigit() else ""
                raise InputError(f"{source}, line {number}: {cell!r} is not a cell.{hint} Allowed: {_ALLOWED}.")
            if cell in _WALL:
                walls.append(at)
            elif cell in _START:
                starts.append(at)
            elif cell.startswith("!"):
                hazards[at] = float(cell[1:].replace(",", "."))
            elif cell not in _OPEN:
                exits[at] = _EXITS[cell] if cell in _EXITS else float(cell.replace(",", "."))
    if not starts:
        raise InputError(f"{source} has no start. Mark one with S.")
    return GridWorld(width, height, walls, exits, starts, hazards)
