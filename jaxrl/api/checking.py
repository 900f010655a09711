"""Checking a user's own classes, and handing an environment to Gymnasium."""

from typing import Any

from jaxrl.api.arguments import (
    adapted_agent,
    adapted_environment,
    checked_environment,
)
from jaxrl.checker import checks
from jaxrl.core.errors import missing_extra
from jaxrl.engine.budget import count_of
from jaxrl.games.contest import Contest, Versus
from jaxrl.registry.names import AgentArgument, EnvironmentArgument


def check_env(env: EnvironmentArgument) -> str:
    """Raise `InputError` with an environment's first fault and its fix, or else say whether it can be fused."""
    return checks.check_env(adapted_environment(env))


def check_agent(agent: AgentArgument, env: EnvironmentArgument = "4x3") -> str:
    """Raise `InputError` with an agent's first fault on `env` and its fix, or else say whether it can be fused."""
    return checks.check_agent(adapted_agent(agent), adapted_environment(env))


def to_gymnasium(env: EnvironmentArgument, copies: int | None = None) -> Any:
    """A Gymnasium `Env`. A game is played against its `opponent`.

    Args:
        copies: if given, it is a `VectorEnv` of so many.
    """
    with missing_extra("gymnasium"):
        from jaxrl.bridges.to_gymnasium import Exported, ExportedOne
    adapted = checked_environment(env)
    if isinstance(adapted, Contest):
        adapted = Versus.of(adapted)
    return ExportedOne(adapted) if copies is None else Exported(adapted, count_of("copies", copies))
