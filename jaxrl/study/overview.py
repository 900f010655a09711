"""A study as people read it, in a terminal, a notebook or a report."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl.core import display
from jaxrl.core.metrics import EXACT_SCORES, POLICY_LOSS, TRUNCATED_EPISODES
from jaxrl.planning.solution import TOLERANCE
from jaxrl.study import objectives, statistics
from jaxrl.study.objectives import Scores
from jaxrl.study.results import Results
from jaxrl.study.space import MEMBER_AXIS

_MAX_TASKS_WITH_NOTES = 10


def _estimate_columns(study: Results, scores: Scores, rows: np.ndarray, interval_title: str) -> dict[str, Any]:
    """The return or the objective, and its interval."""
    estimates, lows, highs = (column[rows].tolist() for column in _table_columns(study, scores))
    agreements = (statistics.all_agree(scores.values) & ~scores.is_infinite)[rows].tolist()
    intervals = [
        "all seeds agree" if agree else format_interval(low, high)
        for agree, low, high in zip(agreements, lows, highs, strict=True)
    ]
    name = scores.objective.name
    return {name: [float(f"{value:.4g}") for value in estimates], interval_title: intervals}


def _table_columns(study: Results, scores: Scores) -> statistics.Interval:
    name = "return" if scores is study.returns else "objective"
    return study.summary[name], study.summary[f"{name}_low"], study.summary[f"{name}_high"]


def format_interval(low: float, high: float) -> str:
    """With four digits, or as many more as tell the ends apart."""
    if math.isnan(low):
        return "-"
    for digits in range(4, 10):
        if f"{low:.{digits}g}" != f"{high:.{digits}g}":
            return f"{low:.{digits}g} to {high:.{digits}g}"
    return f"{low:.4g} to {high:.4g}"


def held_out(study: Results, scores: Scores, most_tasks: int | None = None) -> dict[int, tuple[float, float, float]]:
    """For the best row of each task: its score on seeds that did not choose it, and the ends of a 95% interval."""
    if study.fresh_runs is not None:
        return {study.fresh_runs.row: study.score_of_winner(study.comparison({}), scores)}
    estimates, lows, highs = _table_columns(study, scores)
    by_row = {}
    for rows in study.tasks.rows()[:most_tasks]:
        best_rows = rows[study.summary["best"][rows]]
        for row in best_rows.tolist():
            if len(rows) == 1:  # Nothing was chosen, so there is no selection bias.
                by_row[row] = estimates[row], lows[row], highs[row]
            else:
                by_row[row] = study.score_of_winner(study.comparison_within_task(rows), scores)
    return by_row


def _held_out_notes(study: Results) -> Iterator[str]:
    seeds = "seeds that did not choose it" if study.fresh_runs is None else "fresh seeds"
    scores = study.objective_scores
    verb = "returns" if scores is study.returns else f"has {scores.objective.name}"
    for row, (estimate, low, high) in held_out(study, scores, _MAX_TASKS_WITH_NOTES).items():
        task = ", ".join(f"{name}={study.summary[name][row]}" for name in study.tasks.axes if name in study.varied)
        subject = f"the best with {task}" if task else "the best"
        if np.isfinite(low):
            yield f"On {seeds}, {subject} {verb} {estimate:.4g} ({format_interval(low, high)})."
        elif study.fresh_runs is not None and np.isfinite(estimate):
            yield f"On {seeds}, {subject} {verb} {estimate:.4g}."


def _objective_notes(study: Results) -> Iterator[str]:
    scores = study.objective_scores
    objective = scores.objective
    meaning = objectives.meaning_of(objective)
    yield f"Ranked by {objective.name}: {meaning}, averaged over seeds; {objective.better} is better."
    if lacking := np.sum(scores.failed & ~study.diverged):
        yield f"{lacking:,} runs have no finite {objective.name}, and rank as diverged runs do."


def _has_choice(study: Results) -> bool:
    """Whether some task has several configurations, so that one of them is best."""
    return len(study.backends) > study.tasks.count


def _rounded(scores: np.ndarray, returns: np.ndarray) -> list[float]:
    """To four decimals, but with three digits at least. What the planner's tolerance or rounding explains is 0."""
    noise = np.fmax(2 * TOLERANCE, 1e-6 * np.abs(returns))
    scores = np.where(np.abs(scores) < noise, 0, scores)
    return [float(f"{score:.3g}") if abs(score) < 0.01 else round(score, 4) for score in scores.tolist()]


def _told_apart(values: list[Any]) -> list[Any]:
    """In full, if a table would show two different ones alike."""
    shown = set(values[: display.MAX_ROWS])
    return values if len(set(map(display.text, shown))) == len(shown) else list(map(str, values))


def _columns(study: Results) -> dict[str, Any]:
    summary = study.summary
    config_count = len(study.backends)
    rows = study.ranking if config_count > display.MAX_ROWS else np.arange(config_count)
    columns: dict[str, Any] = {name: _told_apart([summary[name][row] for row in rows]) for name in study.space.names}
    if study.objective_scores is not study.returns:
        columns |= _estimate_columns(study, study.objective_scores, rows, "its 95% interval")
    columns |= _estimate_columns(study, study.returns, rows, "95% interval")
    for metric in *EXACT_SCORES, TRUNCATED_EPISODES:
        if metric.name in summary:
            # If it is the objective, its mean has this title already.
            title = f"median {metric.name}" if metric.name in columns else metric.name
            columns[title] = _rounded(summary[metric.name][rows], summary["return"][rows])
    columns["diverged"] = summary["diverged"][rows]
    if _has_choice(study):
        columns["best"] = np.select([summary["best"], summary["tied"]], ["best", "tied"], "")[rows].tolist()
    return columns


def _notes(study: Results) -> list[str]:
    summary = study.summary
    fewest_steps, most_steps = np.min(summary["steps"]), np.max(summary["steps"])
    steps = f"{most_steps:,}" if fewest_steps == most_steps else f"{fewest_steps:,} to {most_steps:,}"
    notes = [f"{study.diverged.size:,} runs ({len(study.run_options.seeds):,} a row) of {steps} steps."]
    if not study.complete:
        notes.append(f"Unfinished: {summary['runs'].sum():,} of them finished.")
    if any(axis.name == MEMBER_AXIS and MEMBER_AXIS not in axis.columns for axis in study.space.axes):
        notes.append(
            "These are members of a population, which copy each other. The settings are those of the last interval "
            "alone, so the scores do not show what each setting does."
        )
    if study.objective is not None:
        notes += _objective_notes(study)
    if study.diverged.any():
        notes.append(
            "Diverged: a number became infinite or NaN, or an action or a state was illegal. "
            "Lower the rates, or try check_env and check_agent on your own code."
        )
    if POLICY_LOSS.name in summary and np.any(np.isnan(summary[POLICY_LOSS.name]) & (summary["runs"] > 0)):
        notes.append("No policy loss is given where there is no model, or the planner did not converge.")
    if _has_choice(study):
        if study.tasks.count > 1:
            notes.append(f"Each of the {study.tasks.count:,} tasks has its own best.")
        notes += _held_out_notes(study)
    notes += [f"Back end {name}: {reason}." for name, reason in dict.fromkeys(study.backends) if name]
    return notes


def overview(study: Results) -> tuple[dict[str, Any], list[str]]:
    """The main columns of the table, best first if it is long, and the sentences that go with it."""
    return _columns(study), _notes(study)
