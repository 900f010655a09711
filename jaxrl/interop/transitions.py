"""Finite problems from a CSV table of transitions."""

import difflib
from pathlib import Path

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.envs.tabular import Tabular
from jaxrl.interop.reading import read_sheet
from jaxrl.interop.sheets import Sheet, column_name

_COLUMNS = "state", "action", "next_state", "probability", "reward"


def read(path: str | Path) -> Tabular:
    sheet = read_sheet(path, _COLUMNS)
    for name in () if sheet.has("terminated") else sheet.columns.keys() - map(column_name, _COLUMNS):
        if difflib.get_close_matches(name, ["terminated", "done"], cutoff=0.65):
            raise InputError(
                f"{path} has a column {name!r}. If it says which transitions end the episode, call it terminated."
            )
    states, (state, next_state) = sheet.coded("state", "next_state")
    actions, (action,) = sheet.coded("action")
    _refuse_near_misses(sheet, states, int(state.max()) + 1, next_state)
    probability, reward = sheet.numbers("probability", "reward")
    terminated = sheet.flags("terminated") if sheet.has("terminated") else False
    place, sheet = sheet.place, None  # type: ignore[assignment]  # The text is no longer needed, and is large.
    return Tabular.from_rows(
        state, action, next_state, probability, reward, terminated, states=states, actions=actions, place=place
    )


def _refuse_near_misses(sheet: Sheet, labels: list[str], with_rows: int, next_state: np.ndarray) -> None:
    """A state with no rows is terminal, so a successor typed in another case would silently end the episode."""
    terminal = {label.casefold(): number for number, label in enumerate(labels[with_rows:], with_rows)}
    for label in labels[:with_rows] if terminal else ():
        if (number := terminal.get(label.casefold())) is not None:
            raise InputError(
                f"{sheet.place(int(np.argmax(next_state == number)))}: {labels[number]!r} has no rows, "
                f"but {label!r} has. "
                "If they are one state, spell them alike. If not, rename one."
            )
