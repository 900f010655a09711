"""Advancing one chunk: a batch of runs that share a compiled program and fit the device together."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch
from jaxrl.core.distributions import tabulated
from jaxrl.core.errors import InputError
from jaxrl.engine import loop, scoring
from jaxrl.engine.backends import Backend
from jaxrl.engine.evaluation import follower
from jaxrl.engine.loop import Carry, Setup, Tally
from jaxrl.engine.scoring import Reference

# Long enough to hide a dispatch, and short enough for a progress bar and for Ctrl-C.
_SEGMENT_SECONDS = 0.25
# Steps between looks at whether a quota of episodes is met, at first.
_LEAST_STEPS = 16


@dataclasses.dataclass
class SegmentTimer:
    """Cuts work into segments of a comfortable length. Where it cuts changes no result."""

    backend: Backend
    updates: int = 1

    def run(self, setups: Batch, carry: Carry, most: int) -> tuple[Carry, int]:
        """Advance by at most `most` updates, and say by how many."""
        count, began = min(self.updates, most), time.perf_counter()
        carry = jax.block_until_ready(self.backend.advance(setups, carry, np.int32(count)))
        fitting = int(count * _SEGMENT_SECONDS / (time.perf_counter() - began))
        if count == self.updates or fitting > self.updates:
            self.updates = max(1, min(fitting, 2**30))
        return carry, count

    def until_quota(self, setups: Batch, carry: Carry) -> Iterator[Carry]:
        """Advance until every run has met its quota, giving each segment's result. Those that have stand still."""
        quota, elapsed = np.asarray(setups.tree.quota), 0
        least = -(-_LEAST_STEPS // (*loop.collects(setups.tree.agent), 1)[0])
        while np.any(np.array(carry.tally.episodes) < quota):
            carry, done = self.run(setups, carry, least + elapsed // 4)
            elapsed += done
            yield carry


def setups_of(pairs: Batch, runs: Any, quota: Any) -> Batch:
    """`pairs` holds (agent, environment); the others are [run, ...]."""
    return Batch.arranged(lambda pair, rest: Setup(*pair, *rest), pairs, Batch.whole((runs, quota)))


def followers_of(setups: Batch, learned: Any, episodes: int, runs: Any, quota: Any) -> Batch:
    """The setups that evaluate what was learned."""
    pairs = Batch.arranged(
        lambda setup, state: (follower(setup.agent, state, episodes), setup.env), setups, Batch.whole(learned)
    )
    return setups_of(pairs, runs, quota)


def run_words(seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The words of each seed's training, which are those of `jax.random.key(seed)`, and of its evaluation."""
    return np.stack([np.zeros_like(seeds), seeds], axis=1), np.stack([~np.zeros_like(seeds), seeds], axis=1)


@jax.jit
def start(setups: Batch) -> Carry:
    return setups.map(loop.start)


@functools.partial(jax.jit, static_argnames="with_policy")
def report(
    setups: Batch, carry: Carry, reference: Reference | None, watched: dict[str, int], with_policy: bool
) -> tuple[Tally, dict[str, Any]]:
    """An empty tally, and what there is to say about each run."""

    def of(setup: Setup, carry: Carry, reference: Reference | None) -> tuple[Tally, dict[str, Any]]:
        tally, agent = carry.tally, setup.agent
        measures = {
            "online_return": tally.mean,
            "episodes": tally.episodes,
            "sound": loop.is_sound(carry),
        }
        if reference is not None and hasattr(agent, "utility"):
            measures["rms_error"] = scoring.rms_error(agent, carry.learned, reference)
        measures |= {name: agent.utility(carry.learned, state) for name, state in watched.items()}
        if hasattr(agent, "measures"):
            measures |= {name: jnp.asarray(value, float) for name, value in agent.measures(carry.learned).items()}
        if with_policy:
            measures["policy"] = _policy(setup, carry)
        return Tally.empty(), measures

    return setups.map(of, carry, reference)


def _policy(setup: Setup, carry: Carry) -> Array:
    states, actions = setup.env.observation_space.size, setup.env.action_space.size
    table = tabulated(functools.partial(setup.agent.policy, carry.learned), states)
    is_actions = table.ndim == 1 and np.issubdtype(table.dtype, np.integer)
    if not (is_actions or table.shape == (states, actions)):
        raise InputError(
            f"policy() must give one integer, or a distribution over {actions} actions, "
            f"not {table.dtype} of shape {table.shape[1:]}."
        )
    return table


@jax.jit
def measures(setups: Batch, learned: Any) -> dict[str, Array]:
    return setups.map(lambda setup, learned: setup.agent.measures(learned), learned)


@jax.jit
def policies(setups: Batch, carry: Carry) -> Array:
    return setups.map(_policy, carry)
