"""A partial program joined with an environment: the decision problem over choice states."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import Outcome
from jaxrl.core.spaces import Box, Discrete, Space, discrete
from jaxrl.core.structs import Constant, struct
from jaxrl.envs.programs import Flowchart, flowchart


class Joint(NamedTuple):
    """The environment's state, and the point that the program has reached."""

    state: Any
    point: Array


@functools.lru_cache(maxsize=64)
def _spaces(chart: Flowchart, seen: Space) -> tuple[Space, Discrete]:
    counts = [len(names) for names in chart.choices]
    widest = [names for names in chart.choices if len(names) == max(counts)]
    names = tuple("/".join(dict.fromkeys(alike)) for alike in zip(*widest, strict=True))
    if isinstance(seen, Box):
        return Box((*seen.low, *[0] * len(counts)), (*seen.high, *[1] * len(counts))), Discrete(max(counts), names)
    available = np.repeat(np.arange(max(counts)) < np.array(counts)[:, None], seen.size, axis=0)
    labels = tuple(f"{label}@{choice}" for choice in range(len(counts)) for label in seen.labels)
    return (
        seen if len(counts) == 1 else Discrete(len(labels), labels),
        Discrete(max(counts), names, None if available.all() else Constant(available)),
    )


@struct
class Programmed:
    """`env` as seen from the choice points of `program`.

    One step takes an option and runs the program to its next choice. If that takes k actions, the reward is
    Σₜ γᵗ rₜ and the successor weighs γᵏ. An observation is the environment's together with the choice point.
    The time limit counts actions and is applied at choices. A program that takes that many actions without reaching
    one is stuck, and ends the episode.
    """

    env: Any = fields.field(meaning="The environment to act in.", domain=fields.Part({}, "step"))
    program: Any = fields.static(
        meaning="The partial program.", domain=fields.Converted("a partial program", flowchart)
    )

    discount = property(lambda self: self.env.discount)
    time_limit = property(lambda self: self.env.time_limit)
    observation_space = property(lambda self: _spaces(self.program, self.env.observation_space)[0])
    action_space = property(lambda self: _spaces(self.program, self.env.observation_space)[1])

    def __check_init__(self) -> None:
        for action in self.program.actions:
            if not callable(action):
                self._fixed(action)

    def _fixed(self, action: Any) -> int:
        actions = discrete(self.env.action_space, "Do with a label or a number")
        if isinstance(action, str):
            return actions.index(action, "action")
        if action not in range(actions.size):
            raise InputError(f"The program takes action {action!r}, but actions run from 0 to {actions.size - 1}.")
        return action

    def _action(self, point: Array, obs: Array) -> Array:
        chart = self.program
        actions = jnp.array([each(obs) if callable(each) else self._fixed(each) for each in chart.actions])
        return actions[point - len(chart.choices)]

    def _next(self, point: Array, option: Array | int, obs: Array) -> Array:
        """The choice or action that follows a point, once the tests between them are made."""
        chart = self.program
        # With continuous observations nothing can be made unavailable, so surplus options wrap around.
        following = jnp.array(
            [np.resize(points, max(map(len, chart.following))) for points in chart.following], jnp.int32
        )
        point, first_test = following[point, option], len(chart.choices) + len(chart.actions)
        results = jnp.array([test(obs) for test in chart.tests], jnp.int32)
        for _ in range(min(chart.depth, len(chart.tests))):
            point = jnp.where(point >= first_test, following[point, results[point - first_test]], point)
        return point

    def reset(self, key: Array) -> Joint:
        return Joint(self.env.reset(key), jnp.zeros((), jnp.int32))

    def step(self, key: Array, state: Joint, action: Array) -> Outcome:
        env, choices = self.env, len(self.program.choices)

        def running(run: tuple[Outcome, Array]) -> Array:
            so_far: Any = run[0]
            return (so_far.state.point >= choices) & ~so_far.terminated & (so_far.duration < env.time_limit)

        def act(run: tuple[Any, Array]) -> tuple[Outcome, Array]:
            so_far, key = run
            (inner, point), obs = so_far.state, env.observe(so_far.state.state)
            applied, legal = env.action_space.clip_and_check(self._action(point, obs), obs)
            outcome = Outcome.of(env.step(key, inner, applied))
            return Outcome(
                Joint(outcome.state, self._next(point, 0, env.observe(outcome.state))),
                so_far.reward + so_far.weight(env.discount) * outcome.reward,
                jnp.asarray(outcome.terminated, bool),
                jnp.where(legal, so_far.score + outcome.scored, jnp.nan),
                so_far.duration + (1 if outcome.duration is None else outcome.duration),
            ), jax.random.fold_in(key, 0)

        chosen, zero = state._replace(point=self._next(state.point, action, env.observe(state.state))), jnp.zeros(())
        last, _ = lax.while_loop(running, act, (Outcome(chosen, zero, zero > 0, zero, jnp.zeros((), jnp.int32)), key))
        inner, point = last.state
        return dataclasses.replace(
            last,
            state=Joint(inner, jnp.where(point < choices, point, 0)),
            terminated=last.terminated | (point >= choices),
        )

    def observe(self, state: Joint) -> Array:
        obs, seen = self.env.observe(state.state), self.env.observation_space
        if isinstance(seen, Box):
            return jnp.concatenate([obs, jax.nn.one_hot(state.point, len(self.program.choices))])
        return state.point * seen.size + obs

    @property
    def mdp(self) -> Callable[[], MDP]:
        """Present only if `env` has a model."""
        model_of = self.env.mdp
        return lambda: self._joined(model_of())

    def _joined(self, model: MDP) -> MDP:
        """States are (point, state). A choice is an instant move, and those at actions are inner states."""
        chart, count, options = self.program, self.env.observation_space.size, self.action_space.size
        if model.instant is not None:
            raise InputError("A program cannot be solved exactly on an environment that itself has inner states.")
        model = jax.tree.map(jnp.asarray, model)
        sizes = jnp.array([*map(len, chart.choices), *[1] * len(chart.actions)])
        first_outcome = jnp.arange(model.successors.shape[2]) == 0

        def row(point: Array, state: Array, option: Array) -> tuple[Array, ...]:
            choosing, at = point < len(chart.choices), (state, self._action(point, state))
            states = jnp.where(choosing, state, model.successors[at])
            points = jax.vmap(self._next, (None, None, 0))(point, option, states)
            chances = jnp.where(choosing, first_outcome, model.probabilities[at])
            open_ = (option < sizes[point]) & ~model.terminal[state]
            rewards, scores, ends = (
                jnp.where(choosing, 0, each[at]) for each in (model.rewards, model.unshaped.rewards, model.terminated)
            )
            return points * count + states, open_ * chances, rewards, ends > 0, scores, choosing & first_outcome

        grid = jnp.indices((len(sizes), count, options)).reshape(3, -1)
        *arrays, scores, instant = (each.reshape(len(sizes) * count, options, -1) for each in jax.vmap(row)(*grid))
        start = jnp.pad(model.start, (0, (len(sizes) - 1) * count))
        return MDP(*arrays, start, model.discount, None if model.scores is None else scores, instant, chart.depth)  # type: ignore[call-arg, arg-type]
