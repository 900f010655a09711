"""Demonstrations as imitation and inverse RL hold them: without rewards, and drawn from afresh for each seed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.structs import is_traced, struct
from jaxrl.core.trials import Trials
from jaxrl.rules import sampling


def count_field() -> Any:
    meaning = "How many episodes to use, which each seed draws at random. By default all."
    return fields.field(None, meaning, fields.Number(1, whole=True))


def iterations_field(meaning: str, default: int | None = 30) -> Any:
    return fields.static(default, meaning, fields.Number(1, 10_000, whole=True))


@struct
class Demonstrations:
    """Episodes end to end. Arrays are [step], and `age` is the time from the start of the episode."""

    episode: Any
    age: Any
    obs: Any
    action: Any
    next_obs: Any
    episodes: int = fields.static()

    @classmethod
    def of(cls, trials: Any) -> "Demonstrations":
        if isinstance(trials, Demonstrations):
            return trials
        if not isinstance(trials, Trials):
            raise InputError("Give demonstrations as jaxrl.trials(env, source) or jaxrl.rollout(...) returns them.")
        if not trials.has_actions:
            raise InputError("Demonstrations need an action column.")
        return cls(
            trials.episode, trials.age.astype(np.int32), trials.obs, trials.action, trials.next_obs, trials.episodes
        )

    def check_count(self, count: int | None) -> None:
        if count is not None and not is_traced(count) and count > self.episodes:
            raise InputError(f"demonstrations must be at most the {self.episodes:,} episodes given, not {count:,}.")

    def draw_episodes(self, key: Array, count: Any) -> Array:
        """Whether each step's episode is among the `count` drawn, [step]."""
        if count is None:
            return jnp.ones(len(self.episode), bool)
        return sampling.shuffles(key, 1, self.episodes)[0][self.episode] < count
