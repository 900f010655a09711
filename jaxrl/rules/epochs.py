"""Several passes over a rollout, each in shuffled minibatches."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxrl.core.errors import InputError
from jaxrl.rules import sampling

Samples = TypeVar("Samples")


class Epochs(NamedTuple):
    """A rollout is cut into sequences of `length` steps of one environment, and those are shuffled whole."""

    epochs: int
    minibatches: int
    rollout: int
    environments: int
    length: int = 1

    @property
    def _sequences(self) -> int:
        return self.rollout // self.length * self.environments

    def check(self) -> None:
        if self._sequences % self.minibatches:
            divided = "rollout × environments" + " / unroll" * (self.length > 1)
            raise InputError(f"minibatches must divide {divided}, {self._sequences}, and {self.minibatches} does not.")

    def shuffled(self, key: Array, samples: Samples) -> Samples:
        """From [time · environment, ...] to [epoch · minibatch, sample, ...].

        A minibatch's samples are in order of time and then of sequence.
        """
        order = sampling.shuffles(key, self.epochs, self._sequences).reshape(self.epochs * self.minibatches, 1, -1)
        first_rows = order // self.environments * self.length * self.environments + order % self.environments
        later = np.arange(self.length, dtype=np.int32)[None, :, None] * self.environments
        rows = (first_rows + later).reshape(len(order), -1)
        return jax.tree.map(lambda array: array[rows], samples)
