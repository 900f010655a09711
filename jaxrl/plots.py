"""Pictures, as `jaxrl.plots`. Importing this loads Matplotlib."""

from typing import Any

from matplotlib.animation import FuncAnimation

from jaxrl.interface.adapters import as_environment
from jaxrl.registry import names
from jaxrl.registry.names import EnvironmentArgument
from jaxrl.study import environment_plots
from jaxrl.study.environment_plots import grid, rewards
from jaxrl.study.heatmaps import heatmap
from jaxrl.study.plots import curves, sensitivity

__all__ = ["animate", "curves", "grid", "heatmap", "rewards", "sensitivity"]


def animate(env: EnvironmentArgument, policy: Any = "optimal", seed: int = 0, most_frames: int = 200) -> FuncAnimation:
    """One episode. In a notebook, show it with `HTML(animation.to_jshtml())`; or call its `save`.

    Args:
        policy, seed: as for `rollout`.
        most_frames: a longer episode is cut short.
    """
    return environment_plots.episode(as_environment(names.environment(env)), policy, seed, most_frames)
