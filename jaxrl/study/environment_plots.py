"""Pictures of environments: utilities and policies on a grid, recovered rewards, and an episode in motion."""

import operator
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from jaxrl.apprenticeship import recording
from jaxrl.apprenticeship.inverse import InverseAgent
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, Space
from jaxrl.envs.layout import HEADINGS
from jaxrl.interface.adapters import as_environment
from jaxrl.interface.environment import Environment
from jaxrl.planning.solution import Solution, model_of, solve
from jaxrl.study.run import Run

_MAX_ANNOTATED = 100
_MAX_ARROWS = 2500


def _cells(states: Space) -> np.ndarray:
    """The (column, row) of each state."""
    if not isinstance(states, Discrete) or states.coordinates is None or states.coordinates.array.shape[1:] != (2,):
        raise InputError("This picture needs a grid.")
    return states.coordinates.array.astype(int)


def _paint_cells(ax: Axes, cells: np.ndarray, values: np.ndarray) -> AxesImage:
    """Blue for positive values, red for negative ones, and grey for walls."""
    width, height = cells.max(axis=0)
    image = np.full((height, width), np.nan)
    image[cells[:, 1] - 1, cells[:, 0] - 1] = values
    # The scale reaches beyond the values, so that black text stays readable on them.
    limit = 1.6 * np.max(np.abs(values), initial=1e-9, where=np.isfinite(values))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    colours = plt.get_cmap("RdBu").with_extremes(bad="0.45")
    extent = 0.5, width + 0.5, 0.5, height + 0.5
    return ax.imshow(image, colours, vmin=-limit, vmax=limit, origin="lower", extent=extent)


def _draw_arrows(ax: Axes, cells: np.ndarray, solution: Solution, leave_room_for_text: bool) -> None:
    is_acting = ~np.asarray(solution.terminal)
    headings = np.array([HEADINGS[name] for name in solution.actions.labels])[solution.policy[is_acting]]
    positions = cells[is_acting] + (0, 0.12 if leave_room_for_text else 0)
    size: dict[str, Any] = {"scale": 2.6, "width": 0.03} if leave_room_for_text else {"scale": 1.4, "width": 0.08}
    ax.quiver(*positions.T, *headings.T, pivot="middle", angles="xy", units="xy", **size)


def grid(solution: Solution | Run, values: Any = None, ax: Axes | None = None) -> Axes:
    """A policy as arrows on its map.

    Args:
        solution: a `Solution` or a run.
        values: the numbers that colour the cells, [state]. By default the policy's exact utilities.
        ax: as for `curves`.
    """
    solution = solution.evaluate() if isinstance(solution, Run) else solution
    cells = _cells(solution.states)
    values = np.asarray(solution.values if values is None else values)
    if np.ndim(solution.policy) != 1:
        raise InputError("This is a sweep of solutions. Pick one, as in solution[0].")
    if ax is None:
        _, ax = plt.subplots(figsize=(6, 4.2), layout="constrained")
    image = _paint_cells(ax, cells, values)
    is_annotated = len(cells) <= _MAX_ANNOTATED
    if len(cells) <= _MAX_ARROWS and set(solution.actions.labels) <= set(HEADINGS):
        _draw_arrows(ax, cells, solution, is_annotated)
    if is_annotated:
        font_size = min(10, 70 / cells[:, 0].max())
        for (column, row), value in zip(cells, values, strict=True):
            ax.text(column, row - 0.3, f"{value:.3g}", ha="center", va="center", fontsize=font_size)
    else:
        ax.figure.colorbar(image, ax=ax, shrink=0.8)
    return ax


def _reward_on_entering(env: Environment) -> np.ndarray:
    """The mean over the transitions that lead to each state, [state]."""
    model = model_of(env)
    states = env.observation_space.size
    successors = model.successors.ravel()
    weighted_rewards = np.bincount(successors, (model.probabilities * model.rewards).ravel(), states)
    weights = np.bincount(successors, model.probabilities.ravel(), states)
    return np.divide(weighted_rewards, weights, out=np.zeros(states), where=weights > 0)


def rewards(run: Run) -> Figure:
    """The true reward and optimal policy, beside those that were recovered.

    Args:
        run: one of `irl`.
    """
    if not isinstance(run.agent, InverseAgent):
        raise InputError(f"{type(run.agent).__name__} recovers no reward.")
    env = as_environment(run.env)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    grid(solve(env), _reward_on_entering(env), left).set_title("True reward and optimal policy")
    grid(run, _reward_on_entering(run.agent.recovered(run.state)), right).set_title("Recovered reward and policy")
    return figure


def episode(env: Environment, policy: Any, seed: int, most_frames: int) -> FuncAnimation:
    """A dot on a grid, or else the environment's own outline of each observation."""
    trials = recording.record(jax.random.key(seed), env, policy, 1, 0.0)
    observations = jax.tree.map(lambda obs, next_obs: np.concatenate([obs, next_obs[-1:]]), trials.obs, trials.next_obs)
    count = min(len(trials.episode) + 1, most_frames)
    frames = [jax.tree.map(operator.itemgetter(time), observations) for time in range(count)]
    is_on_grid = isinstance(env.observation_space, Discrete) and not env.has_outline
    figure, ax = plt.subplots(figsize=(5, 3.2), layout="constrained")
    if is_on_grid:
        cells = _cells(env.observation_space)
        outlines = [cells[[state]] for state in frames]
        _paint_cells(ax, cells, _reward_on_entering(env))
    else:
        outlines = list(map(env.outline, frames))
        ax.update_datalim(np.concatenate(outlines))
        ax.set_aspect("equal" if env.has_outline else "auto", "datalim")
    (line,) = ax.plot(*outlines[0].T, "o" if is_on_grid else "-", color="black", markersize=12, linewidth=3)
    title = ax.set_title("step 0")

    def draw(frame: int) -> list[Any]:
        line.set_data(*outlines[frame].T)
        title.set_text(f"step {frame}")
        return [line, title]

    plt.close(figure)
    return FuncAnimation(figure, draw, len(frames), interval=300 if is_on_grid else 40)
