"""One run, taken out of a study."""

import dataclasses
from typing import Any

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.environment import Environment, SpacesOnly, state_observations
from jaxrl.interface.policy import Policy
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import Solution, plan_stacked, require_finite


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a study. `score` is its final policy's return in `evaluation_env`, which by default is `env`.

    Both hold what was drawn for this run, and are fixed as they were at its end.

    Attributes:
        settings: its values on the study's axes.
        policy: a `Policy`, which gives an action for an observation.
    """

    settings: dict[str, Any]
    seed: int
    score: float
    diverged: bool
    env: EnvironmentLike = dataclasses.field(repr=False)
    evaluation_env: EnvironmentLike = dataclasses.field(repr=False)
    policy: Policy = dataclasses.field(repr=False)

    @property
    def agent(self) -> Any:
        return self.policy.agent

    @property
    def state(self) -> Any:
        """What the agent learned."""
        return self.policy.learned

    def policy_by_label(self) -> dict[str, str]:
        """The likeliest action's name in each state of a finite environment that is not terminal."""
        return self.evaluate().policy_by_label()

    def evaluate(self) -> Solution:
        """The policy's exact utilities in a finite `evaluation_env`."""
        env = as_environment(self.evaluation_env)
        if isinstance(env, SpacesOnly):
            raise env.missing()
        if self.diverged:
            raise InputError("This run diverged, so its policy has no utilities.")
        return plan_stacked(policy_evaluation, [(env, self._policy_table(env))])[0]

    def _policy_table(self, env: Environment) -> np.ndarray:
        require_finite(env)
        if self.policy.has_memory:
            raise InputError("A policy with memory has no exact utilities. Its `score` comes from playing episodes.")
        # The mask is that of this environment, which need not be the one that the policy learned in.
        policy = dataclasses.replace(self.policy, actions=env.action_space, needs_legal=False)
        return policy.table(legal=state_observations(env).legal)
