"""One configuration, as the engine takes it."""

from typing import Any, NamedTuple

from jax import Array

from jaxrl.core.draws import draw
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import ENGINE_METRICS, Metric
from jaxrl.core.spaces import have_same_meaning
from jaxrl.games.contest import Contest, Versus, scoring_environment, training_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import Changing, at_start, drifting
from jaxrl.interface.collection import Offline
from jaxrl.interface.environment import Environment


class Experiment(NamedTuple):
    """A prepared agent, the environment that it trains in, and the one that scores its policy if that is another."""

    agent: Agent[Any]
    env: Environment
    evaluation_env: Environment | None = None

    def with_opponents(self) -> "Experiment":
        """With a game made into the environments in which this agent learns and is scored."""
        agent, env, _ = self
        scored_in = self.scored_in
        return Experiment(
            agent,
            training_environment(agent, env),
            scoring_environment(agent, scored_in) if isinstance(scored_in, Contest) else self.evaluation_env,
        )

    @property
    def has_game_tree(self) -> bool:
        """Whether its policy is scored exactly, on a game's tree."""
        return isinstance(self.evaluation_env, Versus) and self.evaluation_env.tree is not None

    @property
    def scored_in(self) -> Environment:
        return self.env if self.evaluation_env is None else self.evaluation_env

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """Those that the agent and the environment declare."""
        return *self.agent.metrics, *self.env.metrics

    def for_run(self, key: Array) -> "Experiment":
        """With what the environments draw once for a run. Both draw from the same key."""
        return Experiment(self.agent, draw(key, self.env), draw(key, self.evaluation_env))

    @property
    def is_changing(self) -> bool:
        return isinstance(self.env, Changing) or isinstance(self.evaluation_env, Changing)

    def at_start(self) -> "Experiment":
        return Experiment(self.agent, at_start(self.env), self.evaluation_env and at_start(self.evaluation_env))

    def check(self) -> None:
        names = [metric.name for metric in (*ENGINE_METRICS, *self.metrics)]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"The metric {name!r} has the name of another result. Rename it.")
        if isinstance(self.env, Changing) and isinstance(self.agent.collection, Offline):
            raise InputError(f"{self.agent.class_name} takes no steps in the environment, so that cannot change.")
        for env in self.env, self.evaluation_env:
            if isinstance(env, Changing) and (field := env.schedule_read_only_by_draws()):
                raise InputError(f"{field} is read only when a run makes its draws, so it cannot follow a schedule.")
        if self.evaluation_env is None:
            return
        if drifting(self.evaluation_env):
            raise InputError("evaluation_env cannot drift, since no run takes steps in it. Set its drift to None.")
        if not have_same_meaning(self.env.observation_space, self.evaluation_env.observation_space):
            raise InputError("evaluation_env must have the same observations as the environment, with the same labels.")
        if not have_same_meaning(self.env.action_space, self.evaluation_env.action_space):
            raise InputError("evaluation_env must have the same actions as the environment, with the same labels.")
