"""Pictures, as `jaxrl.plots`. Importing this loads Matplotlib."""

from typing import Any

from matplotlib.animation import FuncAnimation

from jaxrl.interop import names
from jaxrl.study import worlds
from jaxrl.study.plots import curves, heatmap, sensitivity
from jaxrl.study.worlds import grid, rewards

__all__ = ["animate", "curves", "grid", "heatmap", "rewards", "sensitivity"]


def animate(env: Any, policy: Any = "optimal", seed: int = 0, most_frames: int = 200) -> FuncAnimation:
    """One episode. In a notebook, show it with `HTML(animation.to_jshtml())`; or call its `save`."""
    return worlds.episode(names.environment(env), policy, seed, most_frames)
