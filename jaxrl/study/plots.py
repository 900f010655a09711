"""Pictures of a study."""

import warnings
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxrl.core.errors import unknown
from jaxrl.study import statistics

if TYPE_CHECKING:
    from jaxrl.study.results import Study

_MOST_NAMED = 10


def curves(study: "Study", metric: str, ax: Axes | None) -> Axes:
    if metric not in study.curves:
        raise unknown("metric", metric, study.curves)
    ax = ax or plt.subplots(layout="constrained")[1]
    values, budget = study.curves[metric].astype(float), study.procedure.budget
    if metric == "policy_loss":
        with warnings.catch_warnings(action="ignore"):
            centre, low, high = np.nanquantile(values, [0.5, 0.25, 0.75], axis=1, method="inverted_cdf")
    else:
        centre, low, high = statistics.mean_interval(values)
    ranking = np.argsort(-np.nan_to_num(study.summary["return"], nan=-np.inf), kind="stable")
    for config in ranking[_MOST_NAMED:]:
        ax.plot(budget.marks, centre[config], color="0.85", linewidth=0.6, zorder=1)
    for config in np.sort(ranking[:_MOST_NAMED]):
        label = ", ".join(f"{name}={study.summary[name][config]}" for name in study.space.names)
        (line,) = ax.plot(budget.marks, centre[config], label=label)
        ax.fill_between(budget.marks, low[config], high[config], color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=f"{budget.unit}s", ylabel=metric.replace("_", " "))
    if study.space.names:
        ax.legend(fontsize="small")
    return ax
