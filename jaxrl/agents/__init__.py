"""The built-in agents, a file for each algorithm."""

from collections.abc import Callable

from jaxrl.agents.q_learning import QLearning
from jaxrl.agents.random import Random
from jaxrl.agents.reinforce import Reinforce
from jaxrl.agents.td import TD
from jaxrl.core.protocols import Agent

NAMES: dict[str, Callable[[], Agent]] = {
    "td": TD,
    "q-learning": QLearning,
    "reinforce": Reinforce,
    "random": Random,
}

__all__ = ["NAMES", "TD", "QLearning", "Random", "Reinforce"]
