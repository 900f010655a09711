"""The built-in agents, a file for each algorithm."""

from collections.abc import Callable
from typing import Any

from jaxrl.agents.active_adp import ActiveADP
from jaxrl.agents.actor_critic import ActorCritic
from jaxrl.agents.adp import ADP
from jaxrl.agents.alphazero import AlphaZero
from jaxrl.agents.bayes import Bayes
from jaxrl.agents.cfr import CFR
from jaxrl.agents.direct import Direct
from jaxrl.agents.dqn import DQN
from jaxrl.agents.dyna_q import DynaQ
from jaxrl.agents.pegasus import Pegasus
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.q_learning import QLearning
from jaxrl.agents.random import Random
from jaxrl.agents.reinforce import Reinforce
from jaxrl.agents.sac import SAC
from jaxrl.agents.samuel import Samuel
from jaxrl.agents.sarsa import Sarsa
from jaxrl.agents.td import TD
from jaxrl.agents.td3 import TD3
from jaxrl.agents.td_gammon import TDGammon
from jaxrl.interface.agent import Agent

NAMES: dict[str, Callable[[], Agent[Any]]] = {
    "direct": Direct,
    "adp": ADP,
    "td": TD,
    "active-adp": ActiveADP,
    "bayes": Bayes,
    "q-learning": QLearning,
    "sarsa": Sarsa,
    "dyna-q": DynaQ,
    "actor-critic": ActorCritic,
    "dqn": DQN,
    "pqn": PQN,
    "reinforce": Reinforce,
    "ppo": PPO,
    "sac": SAC,
    "td3": TD3,
    "pegasus": Pegasus,
    "td-gammon": TDGammon,
    "samuel": Samuel,
    "alphazero": AlphaZero,
    "cfr": CFR,
    "random": Random,
}

__all__ = [
    "ADP",
    "CFR",
    "DQN",
    "NAMES",
    "PPO",
    "PQN",
    "SAC",
    "TD",
    "TD3",
    "ActiveADP",
    "ActorCritic",
    "AlphaZero",
    "Bayes",
    "Direct",
    "DynaQ",
    "Pegasus",
    "QLearning",
    "Random",
    "Reinforce",
    "Samuel",
    "Sarsa",
    "TDGammon",
]
