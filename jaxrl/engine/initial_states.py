"""What a job's runs have learned before their first step."""

import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np

from jaxrl.engine.results import restored


@dataclasses.dataclass(frozen=True, eq=False)
class InitialStates:
    """Learned states, of which several runs may share one.

    Attributes:
        like: one state, for its structure and types.
        leaves: those of all the states, [state, ...].
        state_of_run: [run].
    """

    like: Any
    leaves: list[np.ndarray]
    state_of_run: np.ndarray

    def of_runs(self, runs: np.ndarray) -> Any:
        """[run, ...]"""
        return restored(self.like, [leaf[self.state_of_run[runs]] for leaf in self.leaves])

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """Of each run's state, [run, word]."""
        digests = [
            hashlib.sha256(b"".join(leaf[state].tobytes() for leaf in self.leaves)).digest()
            for state in range(self.state_of_run.max() + 1)
        ]
        return np.frombuffer(b"".join(digests), "<u4").reshape(len(digests), -1)[self.state_of_run]

    def training_words(self, runs: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """The words of the runs' keys, [run, 2]. They depend on the state, so each stage meets new random numbers."""
        # A first word of all zeros is that of training from scratch, and one of all ones that of evaluation.
        first_words = np.clip(self.hashes[runs, 0], 1, 2**32 - 2)
        return np.stack([first_words, seeds], axis=1)
