"""Everything that `import jaxrl as rl` offers."""

from jaxrl import agents, apprenticeship, approximators, envs, games, rules
from jaxrl.api import (
    agent,
    at_step,
    candidates,
    check_agent,
    check_env,
    draw,
    env,
    evaluate,
    imitate,
    irl,
    learn,
    load,
    match,
    player,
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
from jaxrl.core import distributions, fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Outcome, Transition, Update
from jaxrl.core.fields import static
from jaxrl.core.mdp import MDP
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import Box, Dict, Discrete
from jaxrl.core.structs import struct
from jaxrl.core.training_only import Buffer, TrainingOnly
from jaxrl.core.trials import Trials
from jaxrl.envs import programs
from jaxrl.games.matches import Match
from jaxrl.interface.adapters import SimpleAgent, SimpleEnvironment
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline, Rollouts, Scenarios, SingleSteps
from jaxrl.interface.environment import Environment
from jaxrl.interface.game import Game
from jaxrl.interface.policy import Policy
from jaxrl.planning import Solution
from jaxrl.rules import exploration, optimisers, schedules
from jaxrl.rules.optimisers import OptimiserState
from jaxrl.rules.replay import Replay
from jaxrl.study.benchmark import Benchmark, benchmark
from jaxrl.study.sampling import Range, grid, paired, sample
from jaxrl.study.study import Study
from jaxrl.tuning import population_based_training, successive_halving

__all__ = [
    "MDP",
    "Agent",
    "Benchmark",
    "Box",
    "Buffer",
    "Categorical",
    "Decision",
    "Dict",
    "Discrete",
    "Environment",
    "Game",
    "InputError",
    "Match",
    "Metric",
    "Observation",
    "Offline",
    "OptimiserState",
    "Outcome",
    "Policy",
    "Range",
    "Replay",
    "Rollouts",
    "Scenarios",
    "SimpleAgent",
    "SimpleEnvironment",
    "SingleSteps",
    "Solution",
    "Study",
    "TrainingOnly",
    "Transition",
    "Trials",
    "Update",
    "agent",
    "agents",
    "apprenticeship",
    "approximators",
    "at_step",
    "benchmark",
    "candidates",
    "check_agent",
    "check_env",
    "distributions",
    "draw",
    "env",
    "envs",
    "evaluate",
    "exploration",
    "fields",
    "from_gymnasium",
    "games",
    "grid",
    "imitate",
    "irl",
    "learn",
    "load",
    "match",
    "optimisers",
    "paired",
    "player",
    "population_based_training",
    "programs",
    "rollout",
    "rules",
    "sample",
    "save_trials",
    "schedules",
    "search",
    "solve",
    "static",
    "struct",
    "successive_halving",
    "sweep",
    "to_gymnasium",
    "train",
    "trials",
]
