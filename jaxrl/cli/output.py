"""Printing results: tables for people, JSON for programs."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxrl.core import display
from jaxrl.core.display import MOST_ROWS
from jaxrl.engine.policy import Policy
from jaxrl.planning import Solution
from jaxrl.planning.candidates import Candidates
from jaxrl.study.overview import held_out_returns, overview
from jaxrl.study.space import SearchSpace
from jaxrl.study.study import Study

Columns = Mapping[str, Sequence[Any]]
_UNLIMITED_WIDTH = 10_000


def _plain(value: Any) -> Any:
    """JSON's types, with null for what is not finite."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(columns: Columns, as_json: bool, wrap: bool = True) -> None:
    rows = list(zip(*columns.values(), strict=True))
    if as_json:
        print(json.dumps([_plain(dict(zip(columns, row, strict=True))) for row in rows]))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, values in columns.items():
        table.add_column(
            Text(name),
            justify="left" if isinstance(values[0], str) else "right",
            no_wrap=name in ("field", "name"),
        )
    for row in rows[:MOST_ROWS]:
        table.add_row(*(Text(display.text(cell)) for cell in row))
    # A number broken across lines would be misread.
    Console(width=None if wrap else _UNLIMITED_WIDTH).print(table)
    if len(rows) > MOST_ROWS:
        print(f"... and {len(rows) - MOST_ROWS:,} more rows. --json gives them all.")


def show_study(study: Study, as_json: bool) -> None:
    if as_json:
        held_out = {row: found[0] for row, found in held_out_returns(study).items()}
        show(study.summary | {"held_out_return": list(map(held_out.get, range(len(study.backends))))}, as_json)
        return
    columns, notes = overview(study)
    show(columns, as_json, wrap=False)
    print("", *notes, sep="\n")


def show_solutions(space: SearchSpace, solutions: list[Solution], as_json: bool) -> None:
    columns = space.labelled().columns()
    columns["converged"] = [bool(each.converged) for each in solutions]
    columns["start_value"] = [float(each.start_value) for each in solutions]
    if as_json:
        columns["values"] = [each.values_by_label() for each in solutions]
        columns["policy"] = [each.policy_by_label() for each in solutions]
    elif len(solutions) == 1:
        values, policy = solutions[0].values_by_label(), solutions[0].policy_by_label()
        actions = [policy.get(state, "") for state in values]
        show({"state": list(values), "utility": list(values.values()), "action": actions}, as_json, wrap=False)
        print()
    else:
        policies = [each.policy_by_label() for each in solutions[:MOST_ROWS]]
        changes = ["", *map(_changes, policies, policies[1:])]
        columns["policy changes from the row above"] = changes + [""] * (len(solutions) - len(changes))
    show(columns, as_json, wrap=False)
    if not as_json and any(not np.isfinite(each.values).all() for each in solutions):
        print("\nAt discount 1, a policy that never ends can gain or lose without limit. Try discount=0.99.")


def _changes(before: dict[str, str], after: dict[str, str]) -> str:
    changed = [f"{state} {action}" for state, action in after.items() if before.get(state) != action]
    return ", ".join(changed) if len(changed) <= 4 else f"{len(changed):,} states"


def show_safe(space: SearchSpace, models: Candidates, as_json: bool) -> None:
    found = {"bayesian": models.bayesian(), "robust": models.robust()}
    columns = space.labelled().columns() | {"weight": list(models.weights)}
    columns |= {f"{name}_start_value": list(safe.per_model.start_value) for name, safe in found.items()}
    policies = {name: safe.policy_by_label() for name, safe in found.items()}
    if as_json:
        for name, safe in found.items():
            columns[name] = [{"value": safe.value, "exact": safe.exact, "policy": policies[name]}] * len(models.envs)
    show(columns, as_json, wrap=False)
    if not as_json:
        print()
        show(
            {"state": list(policies["robust"])} | {name: list(each.values()) for name, each in policies.items()}, False
        )
        search = "Every deterministic policy was tried." if found["robust"].exact else "They come from a local search."
        print(f"\nWeighted value {found['bayesian'].value:.6g}; worst-case value {found['robust'].value:.6g}. {search}")


def show_learned(space: SearchSpace, learned: list[Policy], as_json: bool) -> None:
    settings = space.labelled().columns()
    states: list[Any] = [policy.observations for policy in learned]
    values = [
        dict(zip(seen.labels, policy.utility(range(seen.size)).tolist(), strict=True))
        for policy, seen in zip(learned, states, strict=True)
    ]
    if as_json:
        show(settings | {"values": values}, as_json)
        return
    titles = [
        ", ".join(f"{name}={column[at]}" for name, column in settings.items()) or "utility"
        for at in range(len(learned))
    ]
    estimates = {
        title: [each.get(state, math.nan) for state in values[0]] for title, each in zip(titles, values, strict=True)
    }
    show({"state": list(values[0]), **estimates}, as_json, wrap=False)


def show_apprentices(study: Study, as_json: bool) -> None:
    """Scores are over all seeds. The policy and the weights are the first seed's."""
    runs = [study.run_at(config, 0) for config in range(len(study.backends))]
    details: dict[str, list[Any]] = {}
    if "policy_loss" in study.summary:
        details["policy"] = [{} if run.diverged else run.policy_by_label() for run in runs]
    scores = {
        name: values
        for name, values in study.summary.items()
        if name not in ("rms_error", "backend", "steps", "tied", "seeds_agree")
    }
    if "distance" in study.curves:
        labels = [run.agent.recovered(run.state).labels for run in runs]
        details["weights"] = [
            dict(zip(names, run.state.weights.tolist(), strict=True)) for names, run in zip(labels, runs, strict=True)
        ]
        scores |= {
            "distance": np.median(study.curves["distance"][..., -1], axis=1),
            "converged": np.all(study.curves["converged"][..., -1] == 1, axis=1),
        }
    if as_json:
        show(scores | details, as_json)
        return
    for name, (first, *others) in details.items():
        if first and not others:
            titles = ("state", "action") if name == "policy" else ("feature", "weight")
            show(dict(zip(titles, (list(first), list(first.values())), strict=True)), as_json, wrap=False)
            print()
    show(scores, as_json, wrap=False)
