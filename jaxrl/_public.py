"""Everything that `import jaxrl as rl` offers."""

from jaxrl import agents, apprenticeship, approximators, envs
from jaxrl.api import (
    agent,
    candidates,
    env,
    evaluate,
    imitate,
    irl,
    learn,
    rollout,
    save_trials,
    solve,
    sweep,
    train,
    trials,
)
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
    "apprenticeship",
    "approximators",
    "candidates",
    "env",
    "envs",
    "evaluate",
    "exploration",
    "fields",
    "imitate",
    "irl",
    "learn",
    "programs",
    "rollout",
    "save_trials",
    "schedules",
    "solve",
    "static",
    "struct",
    "sweep",
    "train",
    "trials",
]  # fmt: skip
