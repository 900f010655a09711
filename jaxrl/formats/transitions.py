"""Finite problems from a CSV table of transitions."""

import itertools
from pathlib import Path

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.envs.tabular import Tabular
from jaxrl.formats import spare_columns, spellings
from jaxrl.formats.reading import has_header, read_sheet
from jaxrl.formats.sheets import Sheet

_COLUMNS = "state", "action", "next_state", "probability", "reward"
_SETTINGS = {
    "discount gamma": "Give discount=VALUE",
    "start initial isstart isinitial": "Give start=LABEL",
    "cost costs penalty": "Take it into reward",
}


def is_table(text: str) -> bool:
    """Whether a header is there, or most of one."""
    return has_header(text, _COLUMNS, least=3)


def read(path: str | Path) -> Tabular:
    sheet = read_sheet(path, _COLUMNS)
    spare = spare_columns.of(sheet, [*_COLUMNS, "terminated"])
    if not sheet.has("terminated"):
        spare_columns.refuse_endings(spare)
    for names, advice in _SETTINGS.items():
        if name := spare_columns.named_like(spare, names.split()):
            raise InputError(f"{path} has a column {name!r}, which would be ignored. {advice}, and remove the column.")
    states, (state, next_state) = sheet.coded("state", "next_state")
    actions, (action,) = sheet.coded("action")
    _question_spellings(sheet, "state", states, [state, next_state], action)
    _question_spellings(sheet, "action", actions, [action], state)
    probability, reward = sheet.numbers("probability", "reward")
    terminated = sheet.flags("terminated") if sheet.has("terminated") else False
    place = sheet.place
    del sheet, spare  # The text is no longer needed, and is large.
    return Tabular.from_rows(
        state, action, next_state, probability, reward, terminated, states=states, actions=actions, place=place
    )


def _question_spellings(sheet: Sheet, kind: str, labels: list[str], uses: list[np.ndarray], others: np.ndarray) -> None:
    """A slip in spelling would make a new state or action, and a state with no rows ends the episode.

    Two states that both have rows for one action must be different, as must two actions of one state.
    `uses` are the columns with these labels, and `others` is what each row pairs the first of those with.
    """
    groups = spellings.alike(labels)
    partners: dict[int, set[int]] = {label: set() for group in groups for label in group}
    rows = np.isin(uses[0], list(partners))
    for label, other in zip(uses[0][rows].tolist(), others[rows].tolist(), strict=True):
        partners[label].add(other)
    for first, second in itertools.chain.from_iterable(itertools.combinations(group, 2) for group in groups):
        if (partners[first] or partners[second]) and partners[first].isdisjoint(partners[second]):
            row = int(np.argmax(np.any([column == second for column in uses], axis=0)))
            found = f"{labels[second]!r} has no rows, but {labels[first]!r} has"
            if partners[second]:
                found = f"{labels[second]!r} is spelt much like {labels[first]!r}"
            raise InputError(
                f"{sheet.place(row)}: {found}. If they are one {kind}, spell them alike. If not, rename one."
            )
