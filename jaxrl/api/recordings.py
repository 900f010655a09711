"""Recording episodes, and learning from recorded ones."""

import os
from pathlib import Path
from typing import Any

from jaxrl import envs as built_in
from jaxrl.api.arguments import (
    adapted_agent,
    adapted_environment,
    checked_environment,
    key_of,
)
from jaxrl.apprenticeship import recording
from jaxrl.core.errors import InputError
from jaxrl.core.paths import configure
from jaxrl.core.trials import Trials
from jaxrl.engine import batch as batch_learning
from jaxrl.engine import recorded
from jaxrl.engine.budget import count_of
from jaxrl.envs.logged import Log
from jaxrl.formats import logs
from jaxrl.formats import trials as recordings
from jaxrl.interface.adapters import refuse_game
from jaxrl.interface.environment import Environment
from jaxrl.interface.policy import Policy
from jaxrl.registry import names
from jaxrl.registry.names import AgentArgument, EnvironmentArgument


def trials(env: EnvironmentArgument, source: Any) -> Trials:
    """Recorded episodes, checked against the environment.

    Args:
        source: a CSV file's path, a mapping of its columns, or a list of episodes that are each a list of states.
    """
    return recordings.load(checked_environment(env), source)


def own_log(source: Any) -> Log:
    """A log that stands in place of an environment."""
    if isinstance(source, Environment) or (isinstance(source, str) and source.lower() in built_in.NAMES):
        raise InputError("After the environment, give the log or the trials to learn from.")
    return logs.read(source)


def learn(
    agent: AgentArgument,
    env: EnvironmentArgument,
    source: Any = None,
    *,
    discount: float | None = None,
    passes: float | None = None,
    seed: int = 0,
) -> Policy:
    """What an agent learns without acting: `learn(agent, log)`, or `learn(agent, env, source)`.

    Args:
        env: an environment; or in its place a log, which then gives the states and the actions itself. A log is a CSV
            file's path, a pandas table or a mapping of columns, with rows (s, a, r, sp) in any order.
        source: a log, or episodes as for `trials`.
        discount: in place of the environment's. A log's own is 1.
        passes: over the data. By default episodes beside an environment get one, and a log as many as converge.
        seed: of the agent's random numbers.
    """
    learner = adapted_agent(agent)
    key = key_of(seed)
    count = None if passes is None else count_of("passes", passes)
    if source is None:
        source = own_log(env)
        env = source.model
    adapted = checked_environment(configure(names.environment(env), {} if discount is None else {"discount": discount}))
    refuse_game(adapted, "learn")
    experience = source if isinstance(source, Log) else logs.read_beside(adapted, source)
    if isinstance(experience, Log):
        return batch_learning.learn(key, learner, adapted, experience, count)
    return recorded.learn(key, learner, adapted, experience, count or 1)


def rollout(
    env: EnvironmentArgument, policy: Any = "optimal", *, episodes: float, noise: float = 0.0, seed: int = 0
) -> Trials:
    """Record episodes of a policy.

    Args:
        policy: a name, a run's policy, or any form that a passive agent's can take.
        episodes: how many.
        noise: the probability that a step takes a uniformly random action instead.
        seed: of the episodes.
    """
    count = count_of("episodes", episodes, recording.MAX_STEPS)
    return recording.record(key_of(seed), checked_environment(env), policy, count, noise)


def save_trials(env: EnvironmentArgument, recorded: Trials, path: str | os.PathLike[str]) -> None:
    """Write a CSV file that `trials` reads.

    Args:
        recorded: what `rollout` or `trials` gave.
        path: a new file, or a shorter recording of the same episodes.
    """
    recordings.save(adapted_environment(env), recorded, Path(path))
