"""A study as people read it, in a terminal, a notebook or a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl.core import display
from jaxrl.study.results import Results
from jaxrl.study.selection import Comparison
from jaxrl.study.statistics import COSTS

_MOST_TASKS = 10


def _interval(summary: dict[str, Any], row: int) -> str:
    low, high = summary["return_low"][row], summary["return_high"][row]
    return "all seeds agree" if summary["seeds_agree"][row] else "-" if np.isnan(low) else _ends(low, high)


def _ends(low: float, high: float) -> str:
    """With four digits, or as many more as tell them apart."""
    digits = next((digits for digits in range(4, 10) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 4)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def held_out_returns(study: Results, most: int | None = None) -> dict[int, tuple[float, float, float]]:
    """The fair score of the best row of each task, or of the first `most`."""
    if study.fresh_runs is not None:
        return {study.fresh_runs.row: study.best_return()}
    summary, found = study.summary, {}
    for rows in study.tasks.rows()[:most]:
        for row in rows[summary["best"][rows]].tolist():
            if len(rows) == 1:
                found[row] = summary["return"][row], summary["return_low"][row], summary["return_high"][row]
            else:
                found[row] = study.return_of_winner(Comparison.within_task(study.scores, study.diverged, rows))
    return found


def _winners(study: Results) -> Iterator[str]:
    seeds = "seeds that did not choose it" if study.fresh_runs is None else "fresh seeds"
    for row, (estimate, low, high) in held_out_returns(study, _MOST_TASKS).items():
        task = ", ".join(f"{name}={study.summary[name][row]}" for name in study.tasks.axes if name in study.varied)
        if np.isfinite(low) or study.fresh_runs is not None:
            ends = f" ({_ends(low, high)})" if np.isfinite(low) else ""
            yield f"On {seeds}, the best{f' with {task}' if task else ''} returns {estimate:.4g}{ends}."


def overview(study: Results) -> tuple[dict[str, Any], list[str]]:
    """A shorter table, best first if it is long, and the sentences that go with it."""
    summary, count = study.summary, len(study.backends)
    rows = study.ranking if count > display.MOST_ROWS else np.arange(count)
    columns: dict[str, Any] = {name: [summary[name][row] for row in rows] for name in study.space.names}
    columns["return"] = [float(f"{value:.4g}") for value in summary["return"][rows]]
    columns["95% interval"] = [_interval(summary, row) for row in rows.tolist()]
    columns |= {name: np.round(summary[name][rows], 4) for name in (*COSTS, "diverged") if name in summary}
    steps = " to ".join(dict.fromkeys(f"{extreme(summary['steps']):,}" for extreme in (np.min, np.max)))
    notes = [f"{study.diverged.size:,} runs ({len(study.run_options.seeds):,} a row) of {steps} steps."]
    if not study.complete:
        notes.append(f"Interrupted: {summary['runs'].sum():,} of them finished.")
    if study.diverged.any():
        notes.append(
            "Diverged: a number became infinite or NaN, or an action or a state was illegal. "
            "Lower the rates, or try check_env and check_agent on your own code."
        )
    if "policy_loss" in summary and np.any(np.isnan(summary["policy_loss"]) & (summary["runs"] > 0)):
        notes.append("No policy loss is given where there is no model, or the planner found no finite optimum.")
    if count > study.tasks.count:
        columns["best"] = np.where(summary["best"], "best", np.where(summary["tied"], "tied", ""))[rows].tolist()
        if study.tasks.count > 1:
            notes.append(f"Each of the {study.tasks.count:,} tasks has its own best.")
        notes += _winners(study)
    return columns, notes + [f"Back end {name}: {reason}." for name, reason in dict.fromkeys(study.backends) if name]
