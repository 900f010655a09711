"""Pictures, as `jaxrl.plots`. Importing this loads Matplotlib."""

from jaxrl.study.plots import curves, heatmap, sensitivity
from jaxrl.study.worlds import animate, grid, rewards

__all__ = ["animate", "curves", "grid", "heatmap", "rewards", "sensitivity"]
