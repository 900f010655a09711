"""Recorded episodes, from a CSV file, from columns, or from lists of states."""

import csv
import dataclasses
import io
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.core.files import as_plain_text
from jaxrl.core.protocols import is_finite
from jaxrl.core.spaces import Box, Discrete, as_label
from jaxrl.core.trials import UNKNOWN, Trials
from jaxrl.interop.reading import read_sheet
from jaxrl.interop.sheets import Sheet, column_name
from jaxrl.planning.solution import model_of

_RESERVED = {"episode", "step", "t", "time", "action", "reward", "terminated", "truncated", "done"}


def load(env: Any, source: Any, use_model: bool = True) -> Trials:
    """`source` is a path, a mapping of columns, or for discrete states a list of episodes, each a list of states."""
    if isinstance(source, Trials):
        return source
    if isinstance(source, str | os.PathLike):
        needed = ["episode", "state"] if isinstance(env.observation_space, Discrete) else ["episode"]
        return _from_sheet(env, read_sheet(os.fspath(source), needed), use_model)
    if isinstance(source, list | tuple):
        places = [
            (number, as_label(state) if isinstance(state, tuple) else state)
            for number, states in enumerate(source)
            for state in states
        ]
        if not places:
            raise InputError("There are no trials.")
        source = dict(zip(("episode", "state"), zip(*places, strict=True), strict=True))
    return _from_sheet(env, Sheet.of(source), use_model)


def _vectors(sheet: Sheet, space: Box, whole: str, names: list[str], may_be_blank: bool) -> np.ndarray:
    """[row, entry], from one column of vectors or from a column for each entry."""
    names = [whole] if sheet.has(whole) else names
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
    others = [name for name in sheet.columns if name not in _RESERVED and not name.startswith(("next", "action"))]
    if len(others) != space.size or set(others) & set(map(column_name, space.labels)):
        raise InputError(
            f"Expected a column for each of {', '.join(space.labels)}, but found: {', '.join(others) or 'none'}."
        )
    return others


def _observations(sheet: Sheet, space: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's observation, the successor that it states, and whether it states one."""
    if isinstance(space, Discrete):
        sheet.require_filled("state")
        obs = sheet.looked_up("state", space.labels, "state", UNKNOWN)
        after = (
            sheet.looked_up("next_state", space.labels, "state", UNKNOWN)
            if sheet.has("next_state")
            else 0 * obs + UNKNOWN
        )
        return obs, after, after != UNKNOWN
    names = _observation_columns(sheet, space)
    obs, later = _vectors(sheet, space, "state", names, False), [f"next_{name}" for name in names]
    stated = sheet.has("next_state") or all(map(sheet.has, later))
    after = _vectors(sheet, space, "next_state", later, True) if stated else np.full_like(obs, np.nan)
    return obs, after, ~np.isnan(after[:, 0])


def action_columns(space: Box) -> list[str]:
    return ["action"] if space.size == 1 else [f"action_{label}" for label in space.labels]


def _actions(sheet: Sheet, space: Any, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's action, and whether it has one: an episode may end in a row that gives only the final state."""
    if isinstance(space, Box):
        actions = _vectors(sheet, space, "action", action_columns(space), True)
        acts = ~np.isnan(actions[:, 0])
    elif sheet.has("action"):
        labels, texts = space.labels, set(sheet["action"].tolist()) - {""}
        numbered = tuple(map(str, range(space.size)))
        by_number = texts <= set(numbered) and not any(label.isdigit() for label in labels)
        actions = sheet.looked_up("action", numbered if by_number else labels, "action", UNKNOWN)
        acts = actions != UNKNOWN
    else:
        return np.full(len(last), UNKNOWN if space.size > 1 else 0, np.int32), ~last | sheet.has("next_state")
    sheet.require(acts | last, lambda _: "action is empty, but the episode goes on.")
    return actions, acts


def _in_order(sheet: Sheet) -> tuple[Sheet, np.ndarray]:
    """The rows by episode, and by `step` if there is such a column; and their episodes' numbers."""
    _, (episode,) = sheet.coded("episode")
    steps = sheet.numbers("step")[0] if sheet.has("step") else np.arange(len(episode))
    order = np.lexsort((steps, episode))
    ordered = Sheet(
        {name: column[order] for name, column in sheet.columns.items()}, lambda row: sheet.place(order[row])
    )
    again = np.append(False, (np.diff(episode[order]) == 0) & (np.diff(steps[order]) == 0))
    ordered.require(~again, lambda _: "this step of this episode is given twice.")
    return ordered, episode[order]


def _from_sheet(env: Any, sheet: Sheet, use_model: bool) -> Trials:
    sheet, episode = _in_order(sheet)
    last = np.diff(episode, append=UNKNOWN) != 0
    obs, after, stated = _observations(sheet, env.observation_space)
    action, acts = _actions(sheet, env.action_space, last)
    following = np.roll(obs, -1, axis=0)
    same = np.isclose(after, following, rtol=0, atol=1e-4).reshape(len(obs), -1).all(axis=1)
    sheet.require(last | ~stated | same, lambda _: "the next state is not the state of the episode's next row.")
    complete = ~last | stated
    after[~last], after[~complete] = following[~last], obs[~complete]
    reward = sheet.numbers("reward", may_be_blank=True)[0] if sheet.has("reward") else np.full(len(obs), np.nan)
    terminated = sheet.flags("terminated") if sheet.has("terminated") else np.zeros(len(obs), bool)
    if not acts.any():
        raise InputError("The trials hold no steps.")
    rows = np.flatnonzero(acts)
    steps = Sheet({}, lambda step: sheet.place(rows[step]))
    trials = jax.tree.map(
        lambda column: column[rows], Trials(episode, obs, action, reward, after, terminated, complete)
    )
    trials = dataclasses.replace(trials, episode=np.unique(trials.episode, return_inverse=True)[1])
    steps.require(trials.last | ~trials.terminated, lambda _: "the episode has terminated, but more steps follow.")
    return _checked(env, trials, steps) if use_model and is_finite(env) else trials


def _checked(env: Any, trials: Trials, steps: Sheet) -> Trials:
    """Refuse what the model rules out, and fill in the rewards and endings that it settles."""
    model, states, actions = model_of(env), env.observation_space.labels, env.action_space.labels
    obs, action, after = trials.obs, trials.action, trials.next_obs
    steps.require(
        ~model.terminal[obs],
        lambda step: f"state {states[obs[step]]!r} is terminal, so no action is taken in it.",
    )
    steps.require(
        (action == UNKNOWN) | model.available[obs, action],
        lambda step: f"action {actions[action[step]]!r} is not available in state {states[obs[step]]!r}.",
    )
    if model.instant is not None:
        return dataclasses.replace(trials, terminated=trials.terminated | model.terminal[after])
    cases, which = np.unique(np.column_stack([obs, action, after]), axis=0, return_inverse=True)
    taken = (cases[:, 1:2] == np.arange(len(actions))) | (cases[:, 1:2] == UNKNOWN)
    fits = (
        taken[..., None]
        & (model.probabilities[cases[:, 0]] > 0)
        & (model.successors[cases[:, 0]] == cases[:, 2, None, None])
    )

    def impossible(step: int) -> str:
        cause = "no action leads" if action[step] == UNKNOWN else f"action {actions[action[step]]!r} cannot lead"
        return f"{cause} from {states[obs[step]]!r} to {states[after[step]]!r}."

    steps.require(fits.any(axis=(1, 2))[which] | ~trials.complete, impossible)
    rewards = model.rewards[cases[:, 0]]
    low, high = (
        np.min(rewards, (1, 2), where=fits, initial=np.inf),
        np.max(rewards, (1, 2), where=fits, initial=-np.inf),
    )
    settled = np.where((low == high)[which] & trials.complete, low[which], np.nan)
    ends = np.all(model.terminated[cases[:, 0]], axis=(1, 2), where=fits)[which] & trials.complete
    steps.require(trials.last | ~ends, lambda _: "the episode ends with this step, but more follow.")
    reward = np.where(np.isnan(trials.reward), settled, trials.reward)
    return dataclasses.replace(trials, reward=reward, terminated=trials.terminated | ends)


def save(env: Any, trials: Trials, path: Path) -> None:
    def columns_of(space: Any, values: np.ndarray, name: str, names: list[str]) -> dict[str, Any]:
        if isinstance(space, Discrete):
            return {name: np.array(list(map(as_plain_text, space.labels)), object)[values]}
        return dict(zip(map(as_plain_text, names), values.T.astype(str), strict=True))

    seen, actions = env.observation_space, env.action_space
    entries = list(seen.labels) if isinstance(seen, Box) else []
    after = columns_of(seen, trials.next_obs, "next_state", [f"next_{entry}" for entry in entries])
    columns = {
        "episode": trials.episode,
        **columns_of(seen, trials.obs, "state", entries),
        **(columns_of(actions, trials.action, "action", action_columns(actions)) if trials.has_actions else {}),
        "reward": np.where(np.isnan(trials.reward), "", trials.reward.astype(str)),
        **{name: np.where(trials.complete, values, "") for name, values in after.items()},
        "terminated": trials.terminated.astype(int),
    }
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    content = text.getvalue().encode()
    if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(content[: content.index(b"\n") + 1]):
        raise InputError(f"{path} exists and is not a recording of this environment, so it is left as it is.")
    files.write(path, content)
