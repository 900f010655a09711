"""Small problems from the textbooks."""

from jaxrl.envs.grid import GridWorld
from jaxrl.envs.tabular import Tabular


def four_by_three() -> GridWorld:
    """Russell and Norvig's 4×3 world."""
    return GridWorld(4, 3, walls=[(2, 2)], exits={(4, 3): 1.0, (4, 2): -1.0})


def cliff() -> GridWorld:
    """Sutton and Barto's cliff walk: each step costs 1, and a fall costs 100 and leads back to the start."""
    drop = {(column, 1): -100.0 for column in range(2, 12)}
    return GridWorld(12, 4, exits={(12, 1): -1.0}, hazards=drop, slip=0.0, step_reward=-1.0)


def sparse_grid() -> GridWorld:
    """An open 32×32 grid whose only reward is in the far corner."""
    return GridWorld(32, 32, exits={(32, 32): 1.0}, step_reward=0.0, discount=0.99)


def random_walk() -> Tabular:
    """Sutton and Barto's random walk over A to E, which pays 1 for leaving on the right."""
    rows = [(state, 0, state + side, 0.5, float(state + side == 6)) for state in range(1, 6) for side in (-1, 1)]
    states = ["left", *"ABCDE", "right"]
    return Tabular.from_rows(*zip(*rows, strict=True), states=states, actions=["walk"], start="C")
