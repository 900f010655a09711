"""The built-in environments, and the ways to make one environment from another."""

from collections.abc import Callable

from jaxrl.envs import classics, rooms
from jaxrl.envs.bandit import Bandit
from jaxrl.envs.cartpole import CartPole
from jaxrl.envs.forest import Forest
from jaxrl.envs.grid import GridWorld
from jaxrl.envs.hierarchy import Programmed
from jaxrl.envs.hover import Hover
from jaxrl.envs.lane import Lane
from jaxrl.envs.maximisation_bias import MaximisationBias
from jaxrl.envs.mountain_car import MountainCar
from jaxrl.envs.pendulum import Pendulum
from jaxrl.envs.shaping import Shaped
from jaxrl.envs.t_maze import TMaze
from jaxrl.envs.tabular import Tabular
from jaxrl.interface.environment import Environment

NAMES: dict[str, Callable[[], Environment]] = {
    "4x3": classics.four_by_three,
    "cliff": classics.cliff,
    "windy": classics.windy,
    "maze": classics.maze,
    "blocking-maze": classics.blocking_maze,
    "shortcut-maze": classics.shortcut_maze,
    "bandit": Bandit,
    "random-walk": classics.random_walk,
    "random-walk-19": classics.long_random_walk,
    "maximisation-bias": MaximisationBias,
    "baird": classics.baird,
    "sparse-grid": classics.sparse_grid,
    "rooms": rooms.rooms,
    "rooms-program": rooms.rooms_program,
    "forest": Forest,
    "cartpole": CartPole,
    "mountain-car": MountainCar,
    "pendulum": Pendulum,
    "hover": Hover,
    "t-maze": TMaze,
    "lane": Lane,
}

__all__ = [
    "NAMES",
    "Bandit",
    "CartPole",
    "Forest",
    "GridWorld",
    "Hover",
    "Lane",
    "MaximisationBias",
    "MountainCar",
    "Pendulum",
    "Programmed",
    "Shaped",
    "TMaze",
    "Tabular",
]
