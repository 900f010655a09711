"""Gymnasium environments that publish their transitions.

Those have a table `P`, in which `P[state][action]` lists outcomes as (probability, next state, reward, terminated).
"""

import copy
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from jaxrl.core.errors import InputError, missing_extra
from jaxrl.envs.tabular import Tabular

if TYPE_CHECKING:
    import gymnasium

_DEFAULT_TIME_LIMIT = 1000
_STEPS_COMPARED = 2000
# These change no observation, reward or ending.
_HARMLESS_WRAPPERS = {
    "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection",
    "HumanRendering",
}  # fmt: skip


class _TableEnv(Protocol):
    """What Gymnasium's toy-text environments have."""

    P: dict[int, dict[int, list[tuple[float, int, float, bool]]]]
    initial_state_distrib: np.ndarray
    observation_space: "gymnasium.spaces.Discrete[Any]"
    action_space: "gymnasium.spaces.Discrete[Any]"
    render_mode: str | None
    np_random: np.random.Generator

    def reset(self) -> tuple[int, Any]: ...

    def step(self, action: int) -> tuple[int, float, bool, bool, Any]: ...


def convert(source: Any, **options: Any) -> Tabular:
    """A Gymnasium environment that has a transition table, as a finite environment.

    Args:
        source: the environment, or its ID.
        options: those of `gymnasium.make`, for an ID.
    """
    with missing_extra("gymnasium"):
        import gymnasium
    if options and not isinstance(source, str):
        raise InputError(f"{', '.join(options)} can go only with an ID. This environment has already been made.")
    try:
        env = gymnasium.make(source, **options) if isinstance(source, str) else source
    except (gymnasium.error.Error, TypeError, KeyError) as error:
        raise InputError(f"Gymnasium cannot make {source}: {error}") from None
    unwrapped: Any = env.unwrapped
    has_table = hasattr(unwrapped, "P") and hasattr(unwrapped, "initial_state_distrib")
    # Taxi's fickle passenger changes destination in step(), which P does not show.
    if not has_table or getattr(unwrapped, "fickle_passenger", False):
        raise InputError(
            f"{source} has no table of all its transitions (P and initial_state_distrib), and its Python code cannot "
            "be jitted. Use cartpole, gymnax:ID for a JAX port, or write it in JAX and give module:Name."
        )
    time_limit = _time_limit(env, gymnasium)
    _check_numbering(unwrapped)
    _refuse_overridden_methods(unwrapped)
    _check_steps_match_table(unwrapped)
    rows = []
    for state, outcomes_by_action in unwrapped.P.items():
        if _is_terminal(state, outcomes_by_action):
            continue
        for action, outcomes in outcomes_by_action.items():
            for probability, next_state, reward, terminated in outcomes:
                rows.append((state, action, next_state, probability, reward, terminated))
    return Tabular.from_rows(
        *zip(*rows, strict=True),
        states=unwrapped.observation_space.n,
        actions=unwrapped.action_space.n,
        start_probabilities=unwrapped.initial_state_distrib,
        time_limit=time_limit,
    )


def _is_terminal(state: int, outcomes_by_action: dict[int, list[tuple[float, int, float, bool]]]) -> bool:
    """Gymnasium writes a terminal state as one in which every action stays there, pays nothing and terminates."""
    return all(
        next_state == state and reward == 0 and terminated
        for outcomes in outcomes_by_action.values()
        for _, next_state, reward, terminated in outcomes
    )


def _time_limit(env: "gymnasium.Env[Any, Any]", gymnasium: ModuleType) -> int:
    """The shortest of the wrappers' limits. A wrapper that may change anything else is refused, as P leaves it out."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        wrapper = type(env)
        if wrapper is gymnasium.wrappers.TimeLimit:
            limits.append(env._max_episode_steps)
        elif not (wrapper.__name__ in _HARMLESS_WRAPPERS and wrapper.__module__.startswith("gymnasium.")):
            raise InputError(
                f"The table of transitions leaves out what the wrapper {wrapper.__name__} does. "
                "Give the environment without it, and make the same change in its P."
            )
        env = env.env
    return min(limits, default=_DEFAULT_TIME_LIMIT)


def _check_numbering(env: _TableEnv) -> None:
    if env.observation_space.start or env.action_space.start:
        raise InputError(f"The states and the actions of {type(env).__name__} must be numbered from 0.")


def _refuse_overridden_methods(env: _TableEnv) -> None:
    """A subclass of one of Gymnasium's environments inherits its P, which does not show what an override changes."""
    name = type(env).__name__
    for method in "step", "reset":
        defining_classes = [cls for cls in type(env).__mro__ if method in vars(cls)]
        is_overridden = method in vars(env) or not defining_classes[0].__module__.startswith("gymnasium.")
        if is_overridden and any(cls.__module__.startswith("gymnasium.envs.") for cls in defining_classes):
            raise InputError(f"{name} has a {method}() of its own, which its table of transitions may leave out.")


def _check_steps_match_table(env: _TableEnv) -> None:
    """Take random actions, and refuse any start or step that the table says is impossible."""
    name = type(env).__name__
    rng = np.random.default_rng(0)
    # A copy, so that the user's environment stays in the state that it was in.
    env_copy = copy.copy(env)
    env_copy.render_mode = None
    env_copy.np_random = rng
    terminated = True
    for _ in range(_STEPS_COMPARED):
        if terminated:
            state = env_copy.reset()[0]
            if not env.initial_state_distrib[state] > 0:
                raise InputError(f"{name} began in state {state}, which its initial_state_distrib rules out.")
        action = int(rng.choice(list(env.P[state])))
        next_state, reward, terminated, truncated, _ = env_copy.step(action)
        if truncated:
            raise InputError(f"{name} cut an episode short, which its table P does not say.")
        possible = [tuple(outcome) for probability, *outcome in env.P[state][action] if probability > 0]
        if (next_state, reward, terminated) not in possible:
            raise InputError(
                f"{name} went from {state} by {action} to {next_state} for {reward}, which its table P does not say."
            )
        state = next_state
