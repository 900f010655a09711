"""The ways in which an agent can collect the experience for one update."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import fields
from jaxrl.interface.episodes import Actor, Episode, Played, StepKeys, begin_with, interact
from jaxrl.interface.update_keys import UpdateKeys
from jaxrl.kernels.rollouts import rollout
from jaxrl.rules.returns import first_episode


class Collection(abc.ABC):
    """For each update, each of `environments` copies of the environment takes `steps` steps."""

    steps: int
    environments: int

    @property
    def steps_per_update(self) -> int:
        """What an update costs of a budget of steps."""
        return self.steps * self.environments

    def start(self, actor: Actor, keys: UpdateKeys) -> Episode | None:
        """The episodes that go on from one update to the next, if any do."""
        return None

    @abc.abstractmethod
    def collect(self, actor: Actor, episode: Any, keys: UpdateKeys) -> tuple[Episode | None, Played | None]: ...

    def counted_episodes(self, learned: Any, ended: Array) -> Array:
        """Which of the episodes that have just ended count towards the reported returns."""
        return ended


@dataclasses.dataclass(frozen=True)
class SingleSteps(Collection):
    """`update` gets each transition as it happens. This is the default."""

    steps = environments = 1

    def start(self, actor: Actor, keys: UpdateKeys) -> Episode:
        return begin_with(actor, keys.first_reset())

    def collect(self, actor: Actor, episode: Episode, keys: UpdateKeys) -> tuple[Episode, Played]:
        return interact(actor, episode, keys.single_step())


@dataclasses.dataclass(frozen=True)
class Rollouts(Collection):
    """`update` gets transitions of shape [steps, environments]. Episodes go on from one rollout to the next."""

    steps: int
    environments: int

    def __post_init__(self) -> None:
        count = fields.Number(1, whole=True)
        count.accept("A rollout's steps, which must come from a static field,", self.steps)
        count.accept("A rollout's environments, which must come from a static field,", self.environments)

    def start(self, actor: Actor, keys: UpdateKeys) -> Episode:
        return jax.vmap(lambda key: begin_with(actor, key))(keys.first_reset(np.arange(self.environments)))

    def step_number(self, updates: Array) -> Array:
        """That of the next step, from 1, over all the environments. It is a float, since it may pass 2³¹."""
        return 1 + updates * float(self.steps_per_update)

    def collect(self, actor: Actor, episode: Episode, keys: UpdateKeys) -> tuple[Episode, Played]:
        return rollout(_rollout_step, (actor, keys), episode, self.steps)


def _rollout_step(parameters: tuple[Actor, UpdateKeys], episode: Episode, place: Array) -> tuple[Episode, Played]:
    actor, keys = parameters
    return interact(actor, episode, keys.rollout_step(place))


@dataclasses.dataclass(frozen=True)
class Scenarios(Collection):
    """Each environment plays one episode from its start, on random numbers that the agent chooses.

    `scenario(state, index)` gives the state that acts in that environment, and the key for all the random numbers
    there. `update` gets transitions of shape [steps, environments], and should ignore what follows the end of
    each first episode. One that has not ended by the last step is cut short there.
    """

    steps: int
    environments: int
    scenario: Callable[[Any, Array], tuple[Any, Array]]

    def collect(self, actor: Actor, episode: None, keys: UpdateKeys) -> tuple[None, Played]:
        def play_scenario(index: Array) -> Played:
            learned, scenario_key = self.scenario(actor.learned, index)
            variant = actor._replace(learned=learned)
            start_key, step_key, reset_key, act_key = jax.random.split(keys.convert(scenario_key), 4)
            step_keys = StepKeys(*(jax.random.split(key, self.steps) for key in (act_key, step_key, reset_key)))
            _, played = lax.scan(lambda *step: interact(variant, *step), begin_with(variant, start_key), step_keys)
            steps = played.transition
            truncated = steps.truncated.at[-1].set(~steps.terminated[-1])
            return played._replace(transition=steps._replace(truncated=truncated))

        return None, jax.vmap(play_scenario, out_axes=1)(jnp.arange(self.environments))

    def counted_episodes(self, learned: Any, ended: Array) -> Array:
        return ended & first_episode(ended)


@dataclasses.dataclass(frozen=True)
class Offline(Collection):
    """The agent needs no experience from the engine. Each step of the budget is one `update`, which is given None."""

    steps = environments = 1

    def collect(self, actor: Actor, episode: None, keys: UpdateKeys) -> tuple[None, None]:
        return None, None
