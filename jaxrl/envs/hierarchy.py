"""A partial program joined with an environment: the decision problem over choice states."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import fields
from jaxrl.core.draws import undrawn_fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.metrics import Accumulator, Metric, checked_values
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.spaces import Box, Discrete, Space, discrete, has_fixed_mask
from jaxrl.core.structs import is_traced, struct
from jaxrl.envs.programs import Flowchart, flowchart
from jaxrl.interface.adapters import EnvironmentLike, as_environment, refuse_game
from jaxrl.interface.environment import Environment, SpacesOnly


class Joint(NamedTuple):
    """The environment's state, and the point that the program has reached."""

    state: Any
    point: Array


class _Running(NamedTuple):
    """A program on its way from one choice to the next: its steps and metrics so far, and the next step's key."""

    so_far: Any
    key: Array
    metrics: dict[str, Accumulator]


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
    one is stuck, and ends the episode. An option is illegal where its first action is.
    """

    env: EnvironmentLike = fields.field(meaning="The environment to act in.", domain=fields.Part({}, "step"))
    program: Flowchart = fields.static(
        meaning="The partial program.", domain=fields.Converted("a partial program", flowchart)
    )

    def __check_init__(self) -> None:
        for action in self.program.actions:
            if not callable(action):
                self._action_number(action)
        has_illegal_actions = self.inner.computes_legal_actions or has_fixed_mask(self.inner.action_space)
        if has_illegal_actions and self.has_mdp and not (is_traced(self) or undrawn_fields(self)):
            self._refuse_forced_illegal_actions()

    def _refuse_forced_illegal_actions(self) -> None:
        """The model would take a point at which the program has no legal action for the end of the episode."""
        with jax.core.eval_context():
            model = self.mdp()
            is_terminal = np.asarray(self.inner.mdp().terminal)
            is_stuck = np.asarray(model.terminal) & ~np.resize(is_terminal, len(model.start))
        model = jax.device_get(model)
        is_reached = model.start > 0
        frontier = np.flatnonzero(is_reached)
        while len(frontier):
            goes_on = (model.probabilities[frontier] > 0) & ~model.terminated[frontier]
            successors = np.unique(model.successors[frontier][goes_on])
            frontier = successors[~is_reached[successors]]
            is_reached[frontier] = True
        stuck = np.flatnonzero(is_stuck & is_reached)
        if len(stuck):
            state = self.inner.observation_space.labels[stuck[0] % len(is_terminal)]
            raise InputError(
                f"In state {state} the program can be left with only illegal actions. Test for it with If."
            )

    @property
    def inner(self) -> Environment:
        refuse_game(self.env, "Programmed")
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
        env = self.inner
        if has_fixed_mask(env.action_space) and isinstance(env.observation_space, Discrete):
            return _masked_options(self.program, env.observation_space, env.action_space)
        _, options = _joint_spaces(self.program, env.observation_space)
        return options

    @property
    def computes_legal_actions(self) -> bool:
        return self.inner.computes_legal_actions

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.inner.metrics

    def legal(self, state: Joint) -> Array | None:
        fixed_mask = super().legal(state)
        if not self.computes_legal_actions:
            return fixed_mask
        legal = self._legal_options(state.point, self.inner.observe(state.state), self.inner.legal(state.state))
        return legal if fixed_mask is None else legal & fixed_mask

    def _legal_options(self, point: Array, obs: Array, legal_actions: Any) -> Array:
        """Whether each option of a choice leads to a legal action, or else to another choice, [option]."""

        def is_legal(option: Array) -> Array:
            next_point = self._next_point(point, option, obs)
            return (next_point < len(self.program.choices)) | legal_actions[self._action_at(next_point, obs)]

        return jax.vmap(is_legal)(jnp.arange(max(map(len, self.program.choices))))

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
            so_far, key, metrics = running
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
            values = checked_values(env.metrics, outcome.metrics or {}, "step()")
            metrics = {metric.name: metrics[metric.name].record(metric, values[metric.name]) for metric in env.metrics}
            return _Running(total, jax.random.fold_in(key, 0), metrics)

        chosen = state._replace(point=self._next_point(state.point, action, env.observe(state.state)))
        nothing_yet = Outcome(chosen, jnp.zeros(()), jnp.zeros((), bool), jnp.zeros(()), jnp.zeros((), jnp.int32))
        no_metrics = {metric.name: Accumulator.empty() for metric in env.metrics}
        total, _, accumulated = lax.while_loop(is_acting, act, _Running(nothing_yet, key, no_metrics))
        metrics = {metric.name: accumulated[metric.name].value(metric) for metric in env.metrics}
        env_state, point = total.state
        reached_choice = point < choices
        successor = Joint(env_state, jnp.where(reached_choice, point, 0))
        return dataclasses.replace(
            total, state=successor, terminated=total.terminated | ~reached_choice, metrics=metrics
        )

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
            is_legal = ~is_choice | self._legal_options(point, state, model.available[state])[option]
            is_available = (option < options_at[point]) & is_legal & ~model.terminal[state]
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


@cleared_with_programs
@functools.lru_cache(maxsize=64)
def _masked_options(chart: Flowchart, observations: Discrete, actions: Discrete) -> Discrete:
    """The options, with a fixed mask that follows from that of the actions."""
    _, options = _joint_spaces(chart, observations)
    joined = Programmed(SpacesOnly(observations, actions), chart)

    def legal_options(point: Array, obs: Array) -> Array:
        exists = options.allowed(point * observations.size + obs)
        return exists & joined._legal_options(point, obs, actions.allowed(obs))

    # The space must hold no tracer, even if it is first asked for under `jit`.
    with jax.core.eval_context():
        points, states = jnp.indices((len(chart.choices), observations.size)).reshape(2, -1)
        return Discrete(options.size, options.names, np.asarray(jax.vmap(legal_options)(points, states)))
