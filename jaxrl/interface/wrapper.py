"""The base of the environments that look like another from outside."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import ActionSpace, Space
from jaxrl.interface.environment import Environment


class Wrapper(Environment):
    """It has the spaces, the metrics and the capabilities of `inner`."""

    @property
    @abc.abstractmethod
    def inner(self) -> Environment: ...

    @property
    def observation_space(self) -> Space:
        return self.inner.observation_space

    @property
    def action_space(self) -> ActionSpace:
        return self.inner.action_space

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.inner.metrics

    @property
    def expert(self) -> Callable[[Any], Array] | None:
        return self.inner.expert

    @property
    def has_mdp(self) -> bool:
        return self.inner.has_mdp

    @property
    def computes_legal_actions(self) -> bool:
        return self.inner.computes_legal_actions

    @property
    def has_outline(self) -> bool:
        return self.inner.has_outline

    def outline(self, obs: Any) -> np.ndarray:
        return self.inner.outline(obs)
