"""Finite problems from a CSV table of transitions."""

import itertools
from pathlib import Path

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.envs.tabular import Tabular
from jaxrl.formats import extra_columns, spellings
from jaxrl.formats.reading import has_header, read_sheet
from jaxrl.formats.sheets import Sheet

_COLUMNS = "state", "action", "next_state", "probability", "reward"
# Columns that people expect to have an effect, by their usual names, and what to do instead.
_ADVICE_FOR_IGNORED_COLUMNS = {
    ("discount", "gamma"): "Give discount=VALUE",
    ("start", "initial", "isstart", "isinitial"): "Give start=LABEL",
    ("cost", "costs", "penalty"): "Take it into reward",
}


def is_table(text: str) -> bool:
    """Whether the text has the header of a table of transitions, or most of it."""
    return has_header(text, _COLUMNS, least=3)


def read(path: str | Path) -> Tabular:
    """The environment in a file with a row for each outcome of each action in each state."""
    sheet = read_sheet(path, _COLUMNS)
    extra = extra_columns.select(sheet, [*_COLUMNS, "terminated"])
    if not sheet.has("terminated"):
        extra_columns.refuse_misnamed_terminated(extra)
    for names, advice in _ADVICE_FOR_IGNORED_COLUMNS.items():
        if name := extra_columns.first_named_like(extra, names):
            raise InputError(f"{path} has a column {name!r}, which would be ignored. {advice}, and remove the column.")
    states, (state, next_state) = sheet.factorise("state", "next_state")
    actions, (action,) = sheet.factorise("action")
    _refuse_misspellings(sheet, "state", states, [state, next_state], action)
    _refuse_misspellings(sheet, "action", actions, [action], state)
    probability, reward = sheet.numbers("probability", "reward")
    terminated = sheet.flags("terminated") if sheet.has("terminated") else False
    place = sheet.place
    del sheet, extra  # The text is no longer needed, and is large.
    return Tabular.from_rows(
        state, action, next_state, probability, reward, terminated, states=states, actions=actions, place=place
    )


def _refuse_misspellings(
    sheet: Sheet, kind: str, labels: list[str], columns: list[np.ndarray], paired_with: np.ndarray
) -> None:
    """A slip in spelling would make a new state or action, and a state with no rows ends the episode.

    Similar labels are accepted where they must be different: two states that both have rows for one action, or two
    actions of one state.

    Args:
        kind: "state" or "action".
        columns: those that hold these labels, as indices. The first is the row's own state or action.
        paired_with: each row's action if the labels are states, and its state if they are actions.
    """
    groups = spellings.similar_groups(labels)
    partners: dict[int, set[int]] = {label: set() for group in groups for label in group}
    rows = np.isin(columns[0], list(partners))
    for label, partner in zip(columns[0][rows].tolist(), paired_with[rows].tolist(), strict=True):
        partners[label].add(partner)
    for group in groups:
        for first, second in itertools.combinations(group, 2):
            either_has_rows = partners[first] or partners[second]
            if not (either_has_rows and partners[first].isdisjoint(partners[second])):
                continue
            mentions_second = np.any([column == second for column in columns], axis=0)
            row = int(np.argmax(mentions_second))
            if partners[second]:
                problem = f"{labels[second]!r} is spelt much like {labels[first]!r}"
            else:
                problem = f"{labels[second]!r} has no rows, but {labels[first]!r} has"
            raise InputError(
                f"{sheet.place(row)}: {problem}. If they are one {kind}, spell them alike. If not, rename one."
            )
