"""One run, taken out of a study."""

import dataclasses
from typing import Any

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import SpacesOnly
from jaxrl.engine.policy import Policy
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import Solution, plan_stacked


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a study. `score` is its final policy's return."""

    settings: dict[str, Any]
    seed: int
    score: float
    diverged: bool
    env: Any = dataclasses.field(repr=False)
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
        """The policy's exact utilities in a finite environment."""
        if isinstance(self.env, SpacesOnly):
            raise self.env.missing()
        if self.diverged:
            raise InputError("This run diverged, so its policy has no utilities.")
        return plan_stacked(policy_evaluation, [(self.env, self.policy.table())])[0]
