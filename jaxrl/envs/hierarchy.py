"""A partial program joined with an environment: the decision problem over choice states."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Box, Discrete, Space, discrete
from jaxrl.core.structs import struct
from jaxrl.envs.programs import Flowchart, flowchart
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.environment import Environment


class Joint(NamedTuple):
    """The environment's state, and the point that the program has reached."""

    state: Any
    point: Array


class _Running(NamedTuple):
    """A program on its way from one choice to the next: the sum of its steps so far, and the key for the next."""

    so_far: Any
    key: Array


@functools.lru_cache(maxsize=64)
def _joint_spaces(chart: Flowchart, observations: Space) -> tuple[Space, Discrete]:
    """The observations with the choice point, and the options. A choice with fewer options has a mask."""
    option_counts = np.array([len(names) for names in chart.choices])
    choices = len(option_counts)
    options = int(option_counts.max())
    widest = [names for names in chart.choices if len(names) == options]
    option_names = tuple("/".join(dict.fromkeys(alike)) for alike in zip(*widest, strict=True))
    if isinstance(observations, Box) and observations.is_float_vector:
        with_one_hot = Box((*observations.low, *[0] * choices), (*observations.high, *[1] * choices))
        return with_one_hot, Discrete(options, option_names)
    if not isinstance(observations, Discrete):
        raise InputError("A partial program needs observations that are discrete, or one vector of floats.")
    available = np.repeat(np.arange(options) < option_counts[:, None], observations.size, axis=0)
    actions = Discrete(options, option_names, None if available.all() else available)
    if choices == 1:
        return observations, actions
    labels = tuple(f"{label}@{choice}" for choice in range(choices) for label in observations.labels)
    return Discrete(len(labels), labels), actions


@struct
class Programmed(Environment):
    """`env` as seen from the choice points of `program`.

    One step takes an option and runs the program to its next choice. If that takes k actions, the reward is
    Σₜ γᵗ rₜ and the successor weighs γᵏ. An observation is the environment's together with the choice point.
    The time limit counts actions and is applied at choices. A program that takes that many actions without reaching
    one is stuck, and ends the episode.
    """

    env: EnvironmentLike = fields.field(meaning="The environment to act in.", domain=fields.Part({}, "step"))
    program: Flowchart = fields.static(
        meaning="The partial program.", domain=fields.Converted("a partial program", flowchart)
    )

    def __check_init__(self) -> None:
        for action in self.program.actions:
            if not callable(action):
                self._action_number(action)

    @property
    def inner(self) -> Environment:
        return as_environment(self.env)

    @property
    def discount(self) -> float:
        return self.inner.discount

    @property
    def time_limit(self) -> int:
        return self.inner.time_limit

    @property
    def observation_space(self) -> Space:
        observations, _ = _joint_spaces(self.program, self.inner.observation_space)
        return observations

    @property
    def action_space(self) -> Discrete:
        _, options = _joint_spaces(self.program, self.inner.observation_space)
        return options

    @property
    def has_mdp(self) -> bool:
        return self.inner.has_mdp

    def _action_number(self, action: Any) -> int:
        actions = discrete(self.inner.action_space, "Do with a label or a number")
        if isinstance(action, str):
            return actions.index(action, "action")
        if action not in range(actions.size):
            raise InputError(f"The program takes action {action!r}, but actions run from 0 to {actions.size - 1}.")
        return action

    def _action_at(self, point: Array, obs: Array) -> Array:
        chart = self.program
        actions = [action(obs) if callable(action) else self._action_number(action) for action in chart.actions]
        return jnp.array(actions)[point - len(chart.choices)]

    def _next_point(self, point: Array, option: Array | int, obs: Array) -> Array:
        """The choice or action that follows a point, once the tests between them are made."""
        chart = self.program
        # With continuous observations nothing can be made unavailable, so surplus options wrap around.
        width = max(map(len, chart.following))
        following = jnp.array([np.resize(points, width) for points in chart.following], jnp.int32)
        first_test = len(chart.choices) + len(chart.actions)
        results = jnp.array([test(obs) for test in chart.tests], jnp.int32)
        point = following[point, option]
        for _ in range(min(chart.depth, len(chart.tests))):
            point = jnp.where(point >= first_test, following[point, results[point - first_test]], point)
        return point

    def reset(self, key: Array) -> Joint:
        return Joint(self.inner.reset(key), jnp.zeros((), jnp.int32))

    def step(self, key: Array, state: Joint, action: Array) -> Outcome:
        env = self.inner
        choices = len(self.program.choices)

        def is_acting(running: _Running) -> Array:
            so_far = running.so_far
            return (so_far.state.point >= choices) & ~so_far.terminated & (so_far.duration < env.time_limit)

        def act(running: _Running) -> _Running:
            so_far, key = running
            env_state, point = so_far.state
            action = self._action_at(point, env.observe(env_state))
            applied, is_legal = env.action_space.clip_and_check(action, env.legal(env_state))
            outcome = env.step(key, env_state, applied)
            total = Outcome(
                Joint(outcome.state, self._next_point(point, 0, env.observe(outcome.state))),
                so_far.reward + so_far.successor_weight(env.discount) * outcome.reward,
                jnp.asarray(outcome.terminated, bool),
                jnp.where(is_legal, so_far.score + outcome.score_or_reward, jnp.nan),
                so_far.duration + (1 if outcome.duration is None else outcome.duration),
            )
            return _Running(total, jax.random.fold_in(key, 0))

        chosen = state._replace(point=self._next_point(state.point, action, env.observe(state.state)))
        nothing_yet = Outcome(chosen, jnp.zeros(()), jnp.zeros((), bool), jnp.zeros(()), jnp.zeros((), jnp.int32))
        total = lax.while_loop(is_acting, act, _Running(nothing_yet, key)).so_far
        env_state, point = total.state
        reached_choice = point < choices
        successor = Joint(env_state, jnp.where(reached_choice, point, 0))
        return dataclasses.replace(total, state=successor, terminated=total.terminated | ~reached_choice)

    def observe(self, state: Joint) -> Array:
        obs = self.inner.observe(state.state)
        if isinstance(self.inner.observation_space, Box):
            return jnp.concatenate([obs, jax.nn.one_hot(state.point, len(self.program.choices))])
        return state.point * self.inner.observation_space.size + obs

    def mdp(self) -> MDP:
        """States are (point, state). A choice is an instant move, and the states at actions are inner states."""
        model = jax.tree.map(jnp.asarray, self.inner.mdp())
        if model.instant is not None:
            raise InputError("A program cannot be solved exactly on an environment that itself has inner states.")
        chart = self.program
        states = self.inner.observation_space.size
        options = self.action_space.size
        options_at = jnp.array([*map(len, chart.choices), *[1] * len(chart.actions)])
        points = len(options_at)
        is_first_outcome = jnp.arange(model.successors.shape[2]) == 0

        def outcomes(point: Array, state: Array, option: Array) -> MDP:
            """The arrays of the model for one joint state and option, [outcome]."""
            is_choice = point < len(chart.choices)
            entry = state, self._action_at(point, state)
            next_states = jnp.where(is_choice, state, model.successors[entry])
            next_points = jax.vmap(self._next_point, (None, None, 0))(point, option, next_states)
            is_available = (option < options_at[point]) & ~model.terminal[state]
            return MDP(
                successors=next_points * states + next_states,
                probabilities=is_available * jnp.where(is_choice, is_first_outcome, model.probabilities[entry]),
                rewards=jnp.where(is_choice, 0, model.rewards[entry]),
                terminated=~is_choice & (model.terminated[entry] > 0),
                start=None,  # type: ignore[arg-type]
                discount=None,  # type: ignore[arg-type]
                scores=None if model.scores is None else jnp.where(is_choice, 0, model.scores[entry]),
                instant=is_choice & is_first_outcome,
            )

        flat = jax.vmap(outcomes)(*jnp.indices((points, states, options)).reshape(3, -1))
        joint = jax.tree.map(lambda array: array.reshape(points * states, options, -1), flat)
        start = jnp.pad(model.start, (0, (points - 1) * states))
        return dataclasses.replace(joint, start=start, discount=model.discount, depth=chart.depth)
