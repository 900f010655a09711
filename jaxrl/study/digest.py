"""A study as people read it, in a terminal, a notebook or a report."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core import display
from jaxrl.study.statistics import COSTS

if TYPE_CHECKING:
    from jaxrl.study.results import Study


def digest(study: "Study") -> tuple[dict[str, Any], list[str]]:
    """A shorter table, best first if it is long, and the sentences that go with it."""
    summary, count = study.summary, len(study.backends)
    rows = study.ranking if count > display.MOST_ROWS else np.arange(count)
    ends = zip(summary["return_low"][rows], summary["return_high"][rows], strict=True)
    columns: dict[str, Any] = {name: [summary[name][row] for row in rows] for name in study.space.names}
    columns["return"] = [float(f"{value:.4g}") for value in summary["return"][rows]]
    columns["95% interval"] = ["-" if np.isnan(low) else f"{low:.4g} to {high:.4g}" for low, high in ends]
    columns |= {name: np.round(summary[name][rows], 4) for name in (*COSTS, "diverged") if name in summary}
    steps = " to ".join(dict.fromkeys(f"{extreme(summary['steps']):,}" for extreme in (np.min, np.max)))
    notes = [f"{study.diverged.size:,} runs ({len(study.procedure.seeds):,} a row) of {steps} steps."]
    if not study.complete:
        notes.append(f"Interrupted: {summary['runs'].sum():,} of them finished.")
    if study.diverged.any():
        notes.append(
            "Diverged: a number became infinite or NaN, or an action or a state was illegal. "
            "Lower the rates, or try check_env and check_agent on your own code."
        )
    if count > 1:
        columns["best"] = np.where(summary["best"], "best", np.where(summary["tied"], "tied", ""))[rows].tolist()
        estimate, low, high = study.best_return()
        if np.isfinite(low):
            notes.append(f"On seeds that did not choose it, the best returns {estimate:.4g} ({low:.4g} to {high:.4g}).")
    return columns, notes + [f"Back end {name}: {reason}." for name, reason in dict.fromkeys(study.backends) if name]
