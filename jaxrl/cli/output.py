"""Printing results: tables for people, JSON for programs."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxrl.apprenticeship.inverse import CONVERGED, DISTANCE
from jaxrl.core import display
from jaxrl.core.display import MAX_ROWS
from jaxrl.core.metrics import POLICY_LOSS, RMS_ERROR
from jaxrl.games.matches import Match
from jaxrl.interface.adapters import as_agent
from jaxrl.interface.policy import LogPolicy, Policy
from jaxrl.planning import Solution
from jaxrl.planning.candidates import Candidates
from jaxrl.study.benchmark import Benchmark
from jaxrl.study.objectives import Scores
from jaxrl.study.overview import held_out, overview
from jaxrl.study.run import Run
from jaxrl.study.space import SearchSpace
from jaxrl.study.study import Study

if TYPE_CHECKING:
    from jaxrl.checker.doctor import Finding

Columns = Mapping[str, Sequence[Any]]
_UNLIMITED_WIDTH = 10_000
_MAX_CHANGES_LISTED = 4
_GAIN_NOTE = (
    "The gain is its reward per step, and the bias is the total by which its rewards exceed that.\n"
    "--criterion average asks for these alone."
)


def _as_json_types(value: Any) -> Any:
    """JSON's types, with null for what is not finite."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _as_json_types(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json_types, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(columns: Columns, as_json: bool, wrap: bool = True) -> None:
    """Print a table, or a JSON object for each row. Turn `wrap` off for numbers, which mislead if broken in two."""
    rows = list(zip(*columns.values(), strict=True))
    if as_json:
        print(json.dumps([_as_json_types(dict(zip(columns, row, strict=True))) for row in rows]))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, values in columns.items():
        table.add_column(
            Text(name),
            justify="left" if isinstance(values[0], str) else "right",
            no_wrap=name in ("field", "name"),
        )
    for row in rows[:MAX_ROWS]:
        table.add_row(*(Text(display.text(cell)) for cell in row))
    Console(width=None if wrap else _UNLIMITED_WIDTH).print(table)
    if len(rows) > MAX_ROWS:
        print(f"... and {len(rows) - MAX_ROWS:,} more rows. --json gives them all.")


def _held_out_column(study: Study, scores: Scores) -> list[float | None]:
    estimates = {row: estimate for row, (estimate, _, _) in held_out(study, scores).items()}
    return [estimates.get(config) for config in range(len(study.backends))]


def show_study(study: Study, as_json: bool) -> None:
    if as_json:
        scored = {"held_out_return": study.returns}
        if study.objective is not None:
            scored["held_out_objective"] = study.objective_scores
        show(study.summary | {name: _held_out_column(study, scores) for name, scores in scored.items()}, as_json)
        return
    columns, notes = overview(study)
    show(columns, as_json, wrap=False)
    print("", *notes, sep="\n")


def show_overview(results: Benchmark | Match, as_json: bool) -> None:
    show(results.summary if as_json else results.overview, as_json, wrap=False)
    if not as_json:
        print("", *results.notes, sep="\n")


def show_game_solutions(space: SearchSpace, solutions: Sequence[Any], as_json: bool) -> None:
    """A row for each configuration. A single solution's policy is shown too, unless it is long."""
    columns = space.labelled().columns()
    columns["start_value"] = [solution.start_value for solution in solutions]
    if as_json:
        columns["policy"] = [solution.policy_by_label() for solution in solutions]
    elif len(solutions) == 1 and len(solutions[0].tree.index.hashes) <= MAX_ROWS:
        show(solutions[0].columns(), as_json, wrap=False)
        print()
    show(columns, as_json, wrap=False)
    if not as_json:
        print("\nThat is what player 0 can expect when both play perfectly.")


def show_solutions(space: SearchSpace, solutions: list[Solution], as_json: bool) -> None:
    """A row for each configuration. A single solution is also shown state by state."""
    columns = space.labelled().columns()
    columns["converged"] = [bool(solution.converged) for solution in solutions]
    columns["start_value"] = [float(solution.start_value) for solution in solutions]
    has_gain = any(solution.has_gain for solution in solutions)
    if has_gain:
        columns["start_gain"] = [float(each.start_gain) if each.has_gain else math.nan for each in solutions]
    if as_json:
        columns["values"] = [solution.values_by_label() for solution in solutions]
        if has_gain:
            columns["gain"] = [each.gain_by_label() if each.has_gain else None for each in solutions]
            columns["bias"] = [each.bias_by_label() if each.has_gain else None for each in solutions]
        columns["policy"] = [solution.policy_by_label() for solution in solutions]
    elif len(solutions) == 1:
        show(solutions[0].columns(), as_json, wrap=False)
        print()
    else:
        policies = [solution.policy_by_label() for solution in solutions[:MAX_ROWS]]
        changes = ["", *map(_policy_changes, policies, policies[1:])]
        columns["policy changes from the row above"] = changes + [""] * (len(solutions) - len(changes))
    show(columns, as_json, wrap=False)
    if not as_json and any(not np.isfinite(solution.values).all() for solution in solutions):
        print("\nAt discount 1, a policy that never ends can gain or lose without limit, so utilities do not converge.")
        print(_GAIN_NOTE if has_gain else "Try discount=0.99.")


def _policy_changes(before: dict[str, str], after: dict[str, str]) -> str:
    """The states whose action has changed, with the new actions, or only their number if there are many."""
    changed = [f"{state} {action}" for state, action in after.items() if before.get(state) != action]
    return ", ".join(changed) if len(changed) <= _MAX_CHANGES_LISTED else f"{len(changed):,} states"


def show_safe(space: SearchSpace, models: Candidates, as_json: bool) -> None:
    """The policies with the best weighted value and the best worst-case value, and their values in each model."""
    bayesian = models.bayesian()
    robust = models.robust()
    solutions = {"bayesian": bayesian, "robust": robust}
    columns = space.labelled().columns() | {"weight": list(models.weights)}
    for name, solution in solutions.items():
        columns[f"{name}_start_value"] = list(solution.per_model.start_value)
    policies = {name: solution.policy_by_label() for name, solution in solutions.items()}
    if as_json:
        for name, solution in solutions.items():
            details = {"value": solution.value, "exact": solution.exact, "policy": policies[name]}
            columns[name] = [details] * len(models.envs)
        show(columns, as_json)
        return
    show(columns, as_json, wrap=False)
    print()
    actions = {name: list(policy.values()) for name, policy in policies.items()}
    show({"state": list(policies["robust"]), **actions}, as_json)
    method = "Every deterministic policy was tried." if robust.exact else "They come from a local search."
    print(f"\nWeighted value {bayesian.value:.6g}; worst-case value {robust.value:.6g}. {method}")


def show_learned(space: SearchSpace, learned: list[Policy], as_json: bool) -> None:
    """The estimated utility of each state, with a column for each configuration. From a log, also the best action."""
    settings = space.labelled().columns()
    utilities = [policy.values_by_label() for policy in learned]
    from_log = [policy for policy in learned if isinstance(policy, LogPolicy)]
    # A passive learner chooses nothing.
    policies = [policy.policy_by_label() for policy in from_log if not as_agent(policy.agent).is_passive]
    if as_json:
        details: dict[str, list[Any]] = {
            "values": utilities,
            "policy": policies,
            "converged": [policy.converged for policy in from_log],
            "passes": [policy.passes for policy in from_log],
        }
        show(settings | {name: values for name, values in details.items() if values}, as_json)
        return
    states = list(utilities[0])
    columns: dict[str, Sequence[Any]] = {"state": states}
    for config, by_state in enumerate(utilities):
        title = ", ".join(f"{name}={values[config]}" for name, values in settings.items())
        columns[title if len(learned) > 1 else "utility"] = [by_state.get(state, math.nan) for state in states]
        if policies:
            heading = f"action at {title}" if len(learned) > 1 else "action"
            columns[heading] = [policies[config].get(state, "") for state in states]
    show(columns, as_json, wrap=False)
    if any(policy.passes == 0 and policy.converged for policy in from_log):
        print("\nThis is the limit of replaying the log, on which no learning rate bears. --passes N replays it.")


def _reward_weights(run: Run) -> dict[str, float]:
    """The weight of each feature in the reward that inverse reinforcement learning recovered."""
    features = run.agent.recovered(run.state).labels
    return dict(zip(features, run.state.weights.tolist(), strict=True))


def show_apprentices(study: Study, as_json: bool) -> None:
    """The results of learning from demonstrations. Scores are over all seeds. Policy and weights are the first's."""
    runs = [study.run_at(config, 0) for config in range(len(study.backends))]
    omitted = RMS_ERROR.name, "backend", "steps", "tied", "seeds_agree"
    scores = {name: values for name, values in study.summary.items() if name not in omitted}
    details: dict[str, list[dict[str, Any]]] = {}
    if POLICY_LOSS.name in study.summary:
        details["policy"] = [{} if run.diverged else run.policy_by_label() for run in runs]
    if DISTANCE.name in study.curves:
        details["weights"] = [_reward_weights(run) for run in runs]
        scores[DISTANCE.name] = np.median(study.curves[DISTANCE.name][..., -1], axis=1)
        scores[CONVERGED.name] = np.all(study.curves[CONVERGED.name][..., -1] == 1, axis=1)
    if as_json:
        show(scores | details, as_json)
        return
    if len(runs) == 1:
        titles = {"policy": ("state", "action"), "weights": ("feature", "weight")}
        for name, (by_label,) in details.items():
            if by_label:
                label_title, value_title = titles[name]
                show({label_title: list(by_label), value_title: list(by_label.values())}, as_json, wrap=False)
                print()
    show(scores, as_json, wrap=False)


def show_findings(versions: Mapping[str, str], findings: Iterable["Finding"], as_json: bool) -> list["Finding"]:
    """Each is printed as it comes, so that those before a crash are not lost. Gives them all."""
    if not as_json:
        print(", ".join(f"{name.replace('_', ' ')} {version}" for name, version in versions.items()), end="\n\n")
    shown = []
    for finding in findings:
        shown.append(finding)
        if not as_json:
            print(f"{f'{finding.kind} ({finding.work})':<56}{_verdict(finding)}", flush=True)
    if as_json:
        rows = [{**versions, **each._asdict(), "speed_up": each.speed / each.xla_speed} for each in shown]
        print(json.dumps(_as_json_types(rows)))
    elif any(finding.failed for finding in shown):
        print("\nA kernel failed. Where one does, use backend xla.")
    elif any(finding.fused for finding in shown):
        print("\nEverything that fused agrees with plain XLA.")
    return shown


def _verdict(finding: "Finding") -> str:
    if not finding.fused:
        return f"{'FAILED' if finding.failed else 'not fused'}: {finding.detail}"
    speed_up = finding.speed / finding.xla_speed
    return f"fused: {finding.speed:,.1f} M steps/s, {speed_up:.1f} times plain XLA; {finding.detail}"
