"""Pictures of environments: utilities and policies on a grid, recovered rewards, and an episode in motion."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxrl.apprenticeship import recording
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete
from jaxrl.envs import CartPole, Hover
from jaxrl.envs.layout import HEADINGS
from jaxrl.planning.solution import Solution, model_of, solve
from jaxrl.study.run import Run

_MOST_ANNOTATED, _MOST_ARROWS = 100, 2500


def _cells(states: Any) -> np.ndarray:
    if getattr(states, "coordinates", None) is None or states.coordinates.array.shape[1] != 2:
        raise InputError("This picture needs a grid.")
    return states.coordinates.array.astype(int)


def _painted(ax: Axes, cells: np.ndarray, values: np.ndarray) -> Any:
    """Walls are grey."""
    width, height = cells.max(axis=0)
    image = np.full((height, width), np.nan)
    image[cells[:, 1] - 1, cells[:, 0] - 1] = values
    reach = np.max(np.abs(values), initial=1e-9, where=np.isfinite(values))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    colours, extent = plt.get_cmap("RdBu").with_extremes(bad="0.45"), (0.5, width + 0.5, 0.5, height + 0.5)
    return ax.imshow(image, colours, vmin=-1.6 * reach, vmax=1.6 * reach, origin="lower", extent=extent)


def grid(solution: Solution | Run, values: Any = None, ax: Axes | None = None) -> Axes:
    """A solution's or a run's policy as arrows, over its exact utilities or other `values`, [state]."""
    solution = solution.evaluate() if isinstance(solution, Run) else solution
    cells, values = _cells(solution.states), np.asarray(solution.values if values is None else values)
    if np.ndim(solution.policy) != 1:
        raise InputError("This is a sweep of solutions. Pick one, as in solution[0].")
    ax = ax or plt.subplots(figsize=(6, 4.2), layout="constrained")[1]
    picture, small = _painted(ax, cells, values), len(cells) <= _MOST_ANNOTATED
    if len(cells) <= _MOST_ARROWS and set(solution.actions.labels) <= set(HEADINGS):
        acting = ~np.asarray(solution.terminal)
        ways = np.array([HEADINGS[name] for name in solution.actions.labels])[solution.policy[acting]]
        ax.quiver(
            *(cells[acting] + (0, 0.12 * small)).T,
            *ways.T,
            pivot="middle",
            angles="xy",
            units="xy",
            scale=2.6 if small else 1.4,
            width=0.03 if small else 0.08,
        )
    if small:
        for (column, row), value in zip(cells, values, strict=True):
            ax.text(
                column, row - 0.3, f"{value:.3g}", ha="center", va="center", fontsize=min(10, 70 / cells[:, 0].max())
            )
    else:
        ax.figure.colorbar(picture, ax=ax, shrink=0.8)
    return ax


def _reward_on_entering(env: Any) -> np.ndarray:
    model, states = model_of(env), env.observation_space.size
    paid, chances = (
        np.bincount(model.successors.ravel(), each.ravel(), states)
        for each in (model.probabilities * model.rewards, model.probabilities)
    )
    return np.divide(paid, chances, out=np.zeros(states), where=chances > 0)


def rewards(run: Any) -> Figure:
    """The true reward and optimal policy, beside those that a run of inverse RL recovered."""
    if not hasattr(run.agent, "recovered"):
        raise InputError(f"{type(run.agent).__name__} recovers no reward.")
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    grid(solve(run.env), _reward_on_entering(run.env), left).set_title("True reward and optimal policy")
    grid(run, _reward_on_entering(run.agent.recovered(run.state)), right).set_title("Recovered reward and policy")
    return figure


def _outline(env: Any, obs: np.ndarray) -> tuple[Any, Any]:
    """The x and y of a line that shows one observation."""
    if isinstance(env.observation_space, Discrete):
        return tuple(_cells(env.observation_space)[[obs]].T)  # type: ignore[return-value]
    if isinstance(env, CartPole):
        tip = obs[0] + 2 * env.length * np.sin(obs[2]), 2 * env.length * np.cos(obs[2])
        return [obs[0] - 0.25, obs[0] + 0.25, obs[0], tip[0]], [0, 0, 0, tip[1]]
    if isinstance(env, Hover):
        turned = np.array([[0, -0.3], [0, 0.1], [-0.5, 0.1], [0.5, 0.1]]) @ [
            [np.cos(obs[2]), -np.sin(obs[2])],
            [np.sin(obs[2]), np.cos(obs[2])],
        ]
        return tuple((turned + obs[:2]).T)  # type: ignore[return-value]
    return np.arange(len(obs)), obs


def episode(env: Any, policy: Any, seed: int, most_frames: int) -> FuncAnimation:
    trials = recording.record(jax.random.key(seed), env, policy, 1, 0.0)
    frames = np.concatenate([trials.obs, trials.next_obs[-1:]])[:most_frames]
    figure, ax = plt.subplots(figsize=(5, 3.2), layout="constrained")
    on_grid, outlines = isinstance(env.observation_space, Discrete), [_outline(env, obs) for obs in frames]
    if on_grid:
        _painted(ax, _cells(env.observation_space), _reward_on_entering(env))
    else:
        ax.update_datalim(np.concatenate([np.column_stack(outline) for outline in outlines]))
        ax.set_aspect("equal" if isinstance(env, CartPole | Hover) else "auto", "datalim")
    (line,) = ax.plot(*outlines[0], "o" if on_grid else "-", color="black", markersize=12, linewidth=3)
    title = ax.set_title("step 0")

    def draw(frame: int) -> list[Any]:
        line.set_data(*outlines[frame])
        title.set_text(f"step {frame}")
        return [line, title]

    plt.close(figure)
    return FuncAnimation(figure, draw, len(frames), interval=300 if on_grid else 40)
