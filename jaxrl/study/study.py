"""What a sweep gives the user: its results, with the ways to draw and save them."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxrl.core import display
from jaxrl.study import storage
from jaxrl.study.overview import overview
from jaxrl.study.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxrl.study.figures import Target


class Study(Results):
    """The results of a sweep."""

    @classmethod
    def of(cls, results: Results) -> "Study":
        return cls(**{spec.name: getattr(results, spec.name) for spec in dataclasses.fields(results)})

    def plot(self, metric: str | None = None, ax: "Target" = None, *, where: Mapping[str, Any] | None = None) -> "Axes":
        """Learning curves, with a panel for each task: `jaxrl.plots.curves`, beside which are the other pictures."""
        from jaxrl.study import plots

        return plots.curves(self, metric, ax, where=where)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `jaxrl.load`, pandas and xarray can read."""
        storage.save(self, path)

    def _repr_html_(self) -> str:
        return display.table(*overview(self))
