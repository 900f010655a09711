"""The functions that users call. Each takes names or objects, and checks its input before anything compiles."""

from jaxrl.api.arguments import agent, at_step, draw, env, environments, with_objects_for_names
from jaxrl.api.checking import check_agent, check_env, to_gymnasium
from jaxrl.api.imitation import imitate, irl
from jaxrl.api.playing import match, player
from jaxrl.api.recordings import learn, own_log, rollout, save_trials, trials
from jaxrl.api.solving import candidates, evaluate, solve
from jaxrl.api.training import load, search, sweep, train

__all__ = [
    "agent",
    "at_step",
    "candidates",
    "check_agent",
    "check_env",
    "draw",
    "env",
    "environments",
    "evaluate",
    "imitate",
    "irl",
    "learn",
    "load",
    "match",
    "own_log",
    "player",
    "rollout",
    "save_trials",
    "search",
    "solve",
    "sweep",
    "to_gymnasium",
    "train",
    "trials",
    "with_objects_for_names",
]
