"""The columns of a sheet of recorded episodes: which is which, and what each row says."""

import re
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Box, Discrete, Space
from jaxrl.core.trials import UNKNOWN
from jaxrl.formats import spare_columns, spellings
from jaxrl.formats.sheets import Sheet, column_name

_OWN = "episode", "step", "state", "action", "reward", "next_state", "terminated", "truncated"
_CLOCKS = "t", "time", "timestep", "steps", "frame"
_OTHER_NAMES = {
    "action": r"a|act|.*action.*",
    "reward": r"r|rew|r\(.*|.*(reward|payoff|cost).*",
    "next_state": r"s'|sprime|.*(next|newstate|successor).*|state('|prime|t?\+1|2)",
}
_GROUPS = r"(subject|participant|user|run|seed|session|worker|env)(id)?"
_NO_OBSERVATION = re.compile(r"unnamed.*|(level\d|index|idx|id|row|seed|done|timestamp)|next.*|action.*")


def action_columns(space: Any) -> list[str]:
    return ["action"] if space.size == 1 else [f"action_{label}" for label in space.labels]


def check_labels(space: Space) -> None:
    """Each entry of an observation needs a column of its own."""
    if isinstance(space, Box):
        names = list(map(column_name, [*_OWN[:2], *_OWN[3:5], *_OWN[6:], *space.labels]))
        if clash := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two columns would both be called {clash!r}. Rename that entry of the observation.")


def in_order(sheet: Sheet) -> tuple[Sheet, np.ndarray, np.ndarray]:
    """The rows by episode, and by `step` if there is such a column; their episodes; and their places as given."""
    labels, (episode,) = sheet.coded("episode")
    for first, second, *_ in spellings.alike(labels):
        raise InputError(
            f"{sheet.place(int(np.argmax(episode == second)))}: episode {labels[second]!r} is spelt much like "
            f"{labels[first]!r}. If they are one, spell them alike. If not, rename one."
        )
    steps = sheet.numbers("step")[0] if sheet.has("step") else np.arange(len(episode))
    order = np.lexsort((steps, episode))
    ordered, goes_on = sheet.rows(order), np.diff(episode[order], prepend=UNKNOWN) == 0
    ordered.require(
        ~goes_on | (np.diff(steps[order], prepend=0) != 0), lambda _: "this step of this episode is given twice."
    )
    if name := spare_columns.matching(sheet, _GROUPS):
        same = ~goes_on | (ordered[name] == np.roll(ordered[name], 1, axis=0)).reshape(len(order), -1).all(axis=1)
        ordered.require(same, lambda _: f"{name} changes within an episode. Give each episode its own label.")
    for name in _CLOCKS:
        if sheet.has(name) and not sheet.has("step") and ordered.holds_numbers(name):
            forward = ~goes_on | (np.diff(ordered.numbers(name)[0], prepend=0) >= 0)
            ordered.require(forward, lambda _, name=name: f"{name} goes back. To sort the rows by it, call it step.")  # type: ignore[misc]
    return ordered, episode[order], steps[order]


def _vectors(sheet: Sheet, space: Box, whole: str, names: list[str], may_be_blank: bool) -> np.ndarray:
    """[row, entry], from one column of vectors or from a column for each entry."""
    names = [whole] if sheet.has(whole) and not (len(names) > 1 and all(map(sheet.has, names))) else names
    vectors = np.column_stack(sheet.numbers(*names, may_be_blank=may_be_blank))
    if vectors.shape[1] != space.size:
        raise InputError(f"Expected {space.size} numbers in each {whole}, as the columns {', '.join(space.labels)}.")
    missing = np.isnan(vectors)
    sheet.require(missing.all(axis=1) | ~missing.any(axis=1), lambda _: f"only part of the {whole} is given.")
    return vectors


def _observation_columns(sheet: Sheet, space: Box) -> list[str]:
    """Those with the entries' own names, or else, in order, all that mean nothing else."""
    if all(map(sheet.has, space.labels)) or sheet.has("state"):
        return list(space.labels)
    spare = spare_columns.of(sheet, [*_OWN, *_CLOCKS[:2]])
    others = [name for name in spare.columns if not _NO_OBSERVATION.fullmatch(name)]
    expected = f"Expected a column for each of {', '.join(space.labels)}"
    if len(others) != space.size or set(others) & set(map(column_name, space.labels)):
        raise InputError(f"{expected}, but found: {', '.join(others) or 'none'}.")
    for name in others:
        changes = np.diff(sheet.numbers(name)[0].ravel())
        if name in _CLOCKS or (len(changes) > 1 and np.all(changes == 1)):
            raise InputError(f"{expected}, but {name!r} seems to count the rows. Give the columns those names.")
    labels = list(map(column_name, space.labels))
    for name, label in zip(others, labels, strict=True):
        if max((each for each in labels if each in name and len(each) > 3), key=len, default=label) != label:
            raise InputError(
                f"{expected}, in order, but {name!r} stands in another's place. Give the columns those names."
            )
    numbers = [int(found[1]) for name in others if (found := re.fullmatch(r"\D*(\d+)", name))]
    if (
        len(numbers) == len(others)
        and len({name.rstrip("0123456789") for name in others}) == 1
        and numbers != sorted(numbers)
    ):
        raise InputError(f"{expected}, in order, but found: {', '.join(others)}. Give the columns those names.")
    return others


def observations(sheet: Sheet, space: Space) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Each row's observation, the successor that it states, whether it states one, and the columns read."""
    if isinstance(space, Discrete):
        sheet.require_filled("state")
        obs = sheet.looked_up("state", space.labels, "state", UNKNOWN)
        after = np.full_like(obs, UNKNOWN)
        if sheet.has("next_state"):
            after = sheet.looked_up("next_state", space.labels, "state", UNKNOWN)
        return obs, after, after != UNKNOWN, []
    names = _observation_columns(sheet, space)
    obs, later = _vectors(sheet, space, "state", names, False), [f"next_{name}" for name in names]
    stated = sheet.has("next_state") or any(map(sheet.has, later))
    after = _vectors(sheet, space, "next_state", later, True) if stated else np.full_like(obs, np.nan)
    return obs, after, ~np.isnan(after[:, 0]), names + later


def actions(sheet: Sheet, space: Space, last: np.ndarray, stated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's action, and whether it has one: an episode may end in a row that gives only the final state."""
    if isinstance(space, Box):
        taken = _vectors(sheet, space, "action", action_columns(space), True)
        acts = ~np.isnan(taken[:, 0])
    elif sheet.has("action"):
        taken = sheet.looked_up("action", space.labels, "action", UNKNOWN, or_numbers=True)
        acts = taken != UNKNOWN
    else:
        return np.full(len(last), UNKNOWN if space.size > 1 else 0, np.int32), ~last | stated
    sheet.require(acts | last, lambda _: "action is empty, but the episode goes on.")
    sheet.require(acts | ~stated, lambda _: "action is empty, but the row says where it led.")
    return taken, acts


def refuse_misnamed(sheet: Sheet, read: list[str], model_has_endings: bool) -> None:
    """A column that may be one of the optional ones, under another name, is not passed over."""
    spare = spare_columns.of(sheet, [*_OWN, *_CLOCKS, *read])
    for own, names in _OTHER_NAMES.items():
        if not sheet.has(own) and (name := spare_columns.matching(spare, names)):
            raise InputError(f"{sheet.source} has a column {name!r} and none called {own}. Rename it, or remove it.")
    if not (sheet.has("terminated") or model_has_endings):
        spare_columns.refuse_endings(spare)
