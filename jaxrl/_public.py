"""Everything that `import jaxrl as rl` offers."""

from jaxrl import agents, approximators, envs
from jaxrl.api import agent, candidates, env, evaluate, learn, solve, sweep, train, trials
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.fields import static
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import Agent, Environment, Outcome, Transition
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.core.trials import Trials
from jaxrl.engine.policy import Policy
from jaxrl.envs import programs
from jaxrl.planning import Solution
from jaxrl.rules import exploration, schedules
from jaxrl.study.results import Study

__all__ = [
    "MDP",
    "Agent",
    "Box",
    "Categorical",
    "Discrete",
    "Environment",
    "InputError",
    "Outcome",
    "Policy",
    "Solution",
    "Study",
    "Transition",
    "Trials",
    "agent",
    "agents",
    "approximators",
    "candidates",
    "env",
    "envs",
    "evaluate",
    "exploration",
    "fields",
    "learn",
    "programs",
    "schedules",
    "solve",
    "static",
    "struct",
    "sweep",
    "train",
    "trials",
]  # fmt: skip
