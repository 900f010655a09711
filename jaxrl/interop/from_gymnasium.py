"""Gymnasium environments that publish their transitions."""

from typing import Any

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.envs.tabular import Tabular

_USUAL_LIMIT = 1000


def convert(source: Any, **options: Any) -> Tabular:
    """From an environment, or from an ID and the options of `gymnasium.make`."""
    with missing_extra("gymnasium"):
        import gymnasium
    try:
        made = gymnasium.make(source, **options) if isinstance(source, str) else source
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {source}: {error}") from None
    inner: Any = made.unwrapped
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")) or getattr(
        inner, "fickle_passenger", False
    ):
        raise InputError(
            f"{source} has no table of all its transitions, and its Python code cannot be jitted. "
            "Use cartpole, gymnax:ID for a JAX port, or write it in JAX and give module:Name."
        )
    rows = [
        (state, action, after, probability, reward, ended)
        for state, by_action in inner.P.items()
        # Gymnasium writes a terminal state as one that leads to itself for nothing.
        if any(outcome[1:] != (state, 0, True) for outcomes in by_action.values() for outcome in outcomes)
        for action, outcomes in by_action.items()
        for probability, after, reward, ended in outcomes
    ]
    return Tabular.from_rows(
        *zip(*rows, strict=True),
        states=int(inner.observation_space.n),
        actions=int(inner.action_space.n),
        start_probabilities=inner.initial_state_distrib,
        time_limit=getattr(made.spec, "max_episode_steps", None) or _USUAL_LIMIT,
    )
