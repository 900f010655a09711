"""Recorded episodes."""

from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Transition
from jaxrl.core.structs import struct

UNKNOWN = -1


@struct
class Trials:
    """Episodes of any lengths, end to end. Each array is [step, ...].

    Attributes:
        episode: numbered from 0, in order.
        action: UNKNOWN where only states were recorded.
        reward: NaN where it is not known.
        complete: whether `next_obs` and `terminated` are known. They may not be on an episode's last step.
    """

    episode: Any
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    complete: Any

    @property
    def episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @property
    def age(self) -> np.ndarray:
        """Each step's place in its episode, from 0."""
        return np.arange(len(self.episode)) - np.searchsorted(self.episode, self.episode)

    @property
    def last(self) -> np.ndarray:
        return np.diff(self.episode, append=self.episodes) > 0

    @property
    def has_actions(self) -> bool:
        return self.action.ndim > 1 or bool(np.all(self.action != UNKNOWN))

    def first(self, episodes: int) -> "Trials":
        return jax.tree.map(lambda array: array[self.episode < episodes], self)

    def transitions(self, discount: Any) -> Transition:
        """For a learner, which needs to know how every step turned out."""
        if not self.complete.all():
            raise InputError(
                f"Episode {self.episode[np.argmin(self.complete)] + 1} of the trials does not say where its last "
                "action led. End it with its final state and no action, or give a next_state column."
            )
        if np.isnan(self.reward).any():
            raise InputError("The rewards of these trials do not follow from the environment. Give a reward column.")
        weights: Any = np.where(self.terminated, 0.0, discount)
        return Transition(
            self.obs, self.action, self.reward, self.next_obs, weights, self.terminated, self.last & ~self.terminated
        )  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Trials({self.episodes:,} episodes, {len(self.episode):,} steps)"
