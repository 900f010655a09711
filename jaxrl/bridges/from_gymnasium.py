"""Gymnasium environments that publish their transitions."""

import copy
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.envs.tabular import Tabular

_USUAL_LIMIT = 1000
_STEPS_COMPARED = 2000
# These change nothing that an agent meets.
_HARMLESS = {
    "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection",
    "HumanRendering",
}  # fmt: skip


def convert(source: Any, **options: Any) -> Tabular:
    """From an environment, or from an ID and the options of `gymnasium.make`."""
    with missing_extra("gymnasium"):
        import gymnasium
    if options and not isinstance(source, str):
        raise InputError(f"{', '.join(options)} can go only with an ID. This environment has already been made.")
    try:
        made = gymnasium.make(source, **options) if isinstance(source, str) else source
    except (gymnasium.error.Error, TypeError, KeyError) as error:
        raise InputError(f"Gymnasium cannot make {source}: {error}") from None
    inner: Any = made.unwrapped
    has_table = hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")
    if not has_table or getattr(inner, "fickle_passenger", False):
        raise InputError(
            f"{source} has no table of all its transitions (P and initial_state_distrib), and its Python code cannot "
            "be jitted. Use cartpole, gymnax:ID for a JAX port, or write it in JAX and give module:Name."
        )
    time_limit = _time_limit(made, gymnasium)
    _check_follows_its_table(inner)
    rows = [
        (state, action, after, probability, reward, ended)
        for state, by_action in inner.P.items()
        # Gymnasium writes a terminal state as one that leads to itself for nothing.
        if any(tuple(outcome[1:]) != (state, 0, True) for outcomes in by_action.values() for outcome in outcomes)
        for action, outcomes in by_action.items()
        for probability, after, reward, ended in outcomes
    ]
    return Tabular.from_rows(
        *zip(*rows, strict=True),
        states=inner.observation_space.n,
        actions=inner.action_space.n,
        start_probabilities=inner.initial_state_distrib,
        time_limit=time_limit,
    )


def _time_limit(made: Any, gymnasium: Any) -> int:
    """The shortest of the wrappers' limits. The table knows nothing of any other wrapper, so one is refused."""
    limits = []
    while isinstance(made, gymnasium.Wrapper):
        kind = type(made)
        if kind is gymnasium.wrappers.TimeLimit:
            limits.append(made._max_episode_steps)
        elif not (kind.__name__ in _HARMLESS and kind.__module__.startswith("gymnasium.")):
            raise InputError(
                f"The table of transitions leaves out what the wrapper {kind.__name__} does. "
                "Give the environment without it, and make the same change in its P."
            )
        made = made.env
    return min(limits, default=_USUAL_LIMIT)


def _check_follows_its_table(inner: Any) -> None:
    name = type(inner).__name__
    if inner.observation_space.start or inner.action_space.start:
        raise InputError(f"The states and the actions of {name} must be numbered from 0.")
    for method in "step", "reset":
        owners = [kind for kind in type(inner).__mro__ if method in vars(kind)]
        replaced = method in vars(inner) or not owners[0].__module__.startswith("gymnasium.")
        if replaced and any(kind.__module__.startswith("gymnasium.envs.") for kind in owners):
            raise InputError(f"{name} has a {method}() of its own, which its table of transitions may leave out.")
    # A copy, so that the user's own is left where it was.
    played, rng, ended = copy.copy(inner), np.random.default_rng(0), True
    played.render_mode, played.np_random = None, rng
    for _ in range(_STEPS_COMPARED):
        if ended:
            state = played.reset()[0]
            if not inner.initial_state_distrib[state] > 0:
                raise InputError(f"{name} began in state {state}, which its initial_state_distrib rules out.")
        action = int(rng.choice(list(inner.P[state])))
        after, reward, terminated, truncated, _ = played.step(action)
        listed = [tuple(outcome[1:]) for outcome in inner.P[state][action] if outcome[0] > 0]
        if truncated or (after, reward, terminated) not in listed:
            move = "cut an episode short" if truncated else f"went from {state} by {action} to {after} for {reward}"
            raise InputError(f"{name} {move}, which its table P does not say.")
        state, ended = after, terminated
