"""Recorded episodes."""

from typing import Any

import jax
import numpy as np

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Transition
from jaxrl.core.spaces import Space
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
        duration: the time that each step took, if that may be other than 1. NaN where it is not known.
        discount: with `duration`, the γ by which the rewards within each step were summed, if that is known.
        score: what counts towards the return, if that is not `reward`.
        spaces: the observations and the actions that its numbers stand for.
    """

    episode: Any
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    complete: Any
    duration: Any = None
    discount: Any = None
    score: Any = None
    spaces: tuple[Space, Space] | None = fields.data(None, static=True)

    @property
    def episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @property
    def age(self) -> np.ndarray:
        """The time at which each step began, from 0 in its episode."""
        elapsed = np.cumsum(self._durations) - self._durations
        return elapsed - elapsed[np.searchsorted(self.episode, self.episode)]

    @property
    def _durations(self) -> np.ndarray:
        if self.duration is None:
            return np.ones(len(self.episode), int)
        if np.isnan(self.duration).any():
            raise InputError("This environment's steps vary in length, so its trials need a duration column.")
        return self.duration

    @property
    def returns(self) -> np.ndarray:
        """Undiscounted and unshaped, [episode]."""
        return np.bincount(self.episode, self.reward if self.score is None else self.score)

    @property
    def last(self) -> np.ndarray:
        """Whether each step is its episode's last."""
        return np.diff(self.episode, append=self.episodes) > 0

    @property
    def has_actions(self) -> bool:
        return self.action.dtype.kind == "f" or bool(np.all(self.action != UNKNOWN))

    def first(self, episodes: int) -> "Trials":
        return jax.tree.map(lambda array: array[self.episode < episodes], self)

    def transitions(self, discount: Any) -> Transition:
        """For a learner, which needs to know how every step turned out. The observations are bare values."""
        if not self.complete.all():
            raise InputError(
                f"Episode {self.episode[np.argmin(self.complete)] + 1} of the trials does not say where its last "
                "action led. End it with its final state and no action, or give a next_state column."
            )
        if np.isnan(self.reward).any():
            raise InputError("The rewards of these trials do not follow from the environment. Give a reward column.")
        if self.duration is not None and np.any(differs := np.abs(self.discount - discount) > 1e-6):
            raise InputError(
                f"The rewards within these steps were summed at discount {self.discount[differs][0]:g}, "
                f"not {discount:g}. Record them again at this one."
            )
        weights: Any = np.where(self.terminated, 0.0, np.asarray(discount, float) ** self._durations)
        truncated = self.last & ~self.terminated
        return Transition(self.obs, self.action, self.reward, self.next_obs, weights, self.terminated, truncated)

    def __repr__(self) -> str:
        return f"Trials({self.episodes:,} episodes, {len(self.episode):,} steps)"
