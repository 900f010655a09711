"""What a sweep gives the user: its results, with the ways to draw and save them."""

import dataclasses
import os
from typing import TYPE_CHECKING

from jaxrl.core import display
from jaxrl.core.metrics import EXACT_SCORES, ONLINE_RETURN
from jaxrl.study import storage
from jaxrl.study.overview import overview
from jaxrl.study.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Study(Results):
    """The results of a sweep."""

    @classmethod
    def of(cls, results: Results) -> "Study":
        return cls(**{spec.name: getattr(results, spec.name) for spec in dataclasses.fields(results)})

    def plot(self, metric: str = ONLINE_RETURN.name, ax: "Axes | None" = None) -> "Axes":
        """Learning curves, a line and a band for each configuration. `jaxrl.plots` has the other pictures."""
        from jaxrl.study import plots

        if metric == ONLINE_RETURN.name and not self.has_curve(metric):
            # An agent that learns from demonstrations plays no episodes.
            others = (other.name for other in (*self.metrics, *EXACT_SCORES))
            metric = next(filter(self.has_curve, others), metric)
        return plots.curves(self, metric, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `jaxrl.load`, pandas and xarray can read."""
        storage.save(self, path)

    def _repr_html_(self) -> str:
        return display.table(*overview(self))
