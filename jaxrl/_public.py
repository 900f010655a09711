"""Everything that `import jaxrl as rl` offers."""

from jaxrl import agents, apprenticeship, approximators, envs
from jaxrl.api import (
    agent,
    candidates,
    check_agent,
    check_env,
    env,
    evaluate,
    imitate,
    irl,
    learn,
    load,
    rollout,
    save_trials,
    search,
    solve,
    sweep,
    to_gymnasium,
    train,
    trials,
)
from jaxrl.bridges.from_gymnasium import convert as from_gymnasium
from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.fields import static
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import Agent, Buffer, Environment, Outcome, Transition
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import struct
from jaxrl.core.trials import Trials
from jaxrl.engine.policy import Policy
from jaxrl.envs import programs
from jaxrl.planning import Solution
from jaxrl.rules import exploration, schedules
from jaxrl.study.sampling import Range, grid, paired, sample
from jaxrl.study.study import Study

__all__ = [
    "MDP",
    "Agent",
    "Box",
    "Buffer",
    "Categorical",
    "Discrete",
    "Environment",
    "InputError",
    "Outcome",
    "Policy",
    "Range",
    "Solution",
    "Study",
    "Transition",
    "Trials",
    "agent",
    "agents",
    "apprenticeship",
    "approximators",
    "candidates",
    "check_agent",
    "check_env",
    "env",
    "envs",
    "evaluate",
    "exploration",
    "fields",
    "from_gymnasium",
    "grid",
    "imitate",
    "irl",
    "learn",
    "load",
    "paired",
    "programs",
    "rollout",
    "sample",
    "save_trials",
    "schedules",
    "search",
    "solve",
    "static",
    "struct",
    "sweep",
    "to_gymnasium",
    "train",
    "trials",
]  # fmt: skip
