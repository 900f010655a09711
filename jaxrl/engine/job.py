"""All the runs of configurations that share a compiled program, from first step to final score."""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.batches import Batch
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import is_finite, without_bulk
from jaxrl.core.spaces import discrete
from jaxrl.engine import backends, loop, scoring, tiles
from jaxrl.engine.budget import Budget
from jaxrl.engine.loop import Carry
from jaxrl.engine.tiles import Pacer
from jaxrl.kernels.xla import VECTOR

# On a CPU, a tile's working set should stay in the cache.
_CPU_RUNS, _CPU_BYTES = 2048, 8 * 2**20
_ACCELERATOR_RUNS, _ACCELERATOR_BYTES = 2**18, 2**30


def worker_count() -> int:
    """XLA runs one of these loops on one core, so a CPU gets a thread for each."""
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Procedure:
    """What all runs of a study share."""

    seeds: tuple[int, ...] | range
    budget: Budget
    backend: str = "auto"
    evaluation_episodes: int = 16
    watch: tuple[str, ...] = ()
    keep_buffers: bool = False


@dataclasses.dataclass(frozen=True)
class Results:
    """Of some runs. `curves` are [run, report]; `finals` and the leaves of `learned` are [run, ...]."""

    curves: dict[str, np.ndarray]
    finals: dict[str, np.ndarray]
    learned: Any


def _once(method: Callable[[Any], Any]) -> Any:
    """A property computed by the first thread to ask, while any others wait."""
    name = method.__name__

    def get(self: Any) -> Any:
        with self.locks.setdefault(name, threading.Lock()):
            if name not in self.computed:
                self.computed[name] = method(self)
            return self.computed[name]

    return property(functools.wraps(method)(get))


class Job:
    """Run number i is of configuration i // len(seeds) and seed i % len(seeds)."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], procedure: Procedure) -> None:
        self.pairs, self.procedure, self.batch = pairs, procedure, Batch.of(pairs)
        self.agent, self.env = pairs[0]
        procedure.budget.check(self.agent)
        self.seeds = np.asarray(procedure.seeds, np.uint32)
        self.runs = len(pairs) * len(self.seeds)
        self.locks: dict[str, threading.Lock] = {}
        self.computed: dict[str, Any] = {}
        self.scores_exactly = is_finite(self.env) and scoring.is_small(self.env)
        self.watched = self._watched()
        self.width = self._tile_width()
        self.tiles = [range(first, min(first + self.width, self.runs)) for first in range(0, self.runs, self.width)]

    def _watched(self) -> dict[str, int]:
        """The state of each curve of a utility estimate."""
        if not self.procedure.watch:
            return {}
        if not hasattr(self.agent, "utility"):
            raise InputError(f"{type(self.agent).__name__} does not estimate utilities, so there are none to watch.")
        states = discrete(self.env.observation_space, "watch", "states")
        return {f"utility {label}": states.index(label, "state") for label in self.procedure.watch}

    def _shapes(self, width: int) -> tuple[Batch, Carry]:
        quota = np.zeros(width, np.int32) if self.procedure.budget.unit == "episode" else None
        setups = tiles.setups_of(self.batch.take(np.zeros(width, int)), np.zeros((width, 2), np.uint32), quota)
        setups = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), setups
        )
        return setups, tiles.start.eval_shape(setups)

    def _tile_width(self) -> int:
        on_cpu, workers = jax.default_backend() == "cpu", worker_count()
        most_runs, most_bytes = (_CPU_RUNS, _CPU_BYTES) if on_cpu else (_ACCELERATOR_RUNS, _ACCELERATOR_BYTES)
        run_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._shapes(1)[1]))
        widest = max(1, min(most_runs, most_bytes // run_bytes))
        width = math.ceil(self.runs / (workers * math.ceil(self.runs / widest / workers)))
        return VECTOR * math.ceil(width / VECTOR) if width > VECTOR else width

    @_once
    def backend(self) -> backends.Backend:
        return backends.choose(self.procedure.backend, *self._shapes(self.width))

    @_once
    def trainer(self) -> Pacer:
        return Pacer(self.backend.advance)

    @_once
    def evaluator(self) -> Pacer:
        setups, carry = self._shapes(self.width)
        quota = jax.ShapeDtypeStruct((self.width,), np.int32)
        followers = tiles.followers_of(setups, without_bulk(carry.learned), setups.tree.run, quota)
        asked = "xla" if self.procedure.backend == "xla" else "auto"
        return Pacer(backends.choose(asked, followers, tiles.start.eval_shape(followers)).advance)

    @_once
    def reference(self) -> scoring.Reference | None:
        return scoring.references(self.pairs) if is_finite(self.env) else None

    def run(self, tile: range, progress: Callable[[float], None]) -> Results:
        """Train and score one tile. `progress` is told the work done, in whole runs, and may raise to stop it."""
        # The last tile repeats a run rather than compile for another width.
        configs, seeds = np.divmod(np.minimum(np.arange(self.width) + tile.start, tile.stop - 1), len(self.seeds))
        budget, per_update = self.procedure.budget, loop.steps_per_update(self.agent)
        pairs = self.batch.take(configs)
        envs = Batch.arranged(lambda pair: pair[1], pairs)
        training_words, evaluation_words = tiles.run_words(self.seeds[seeds])
        quota = np.zeros(self.width, np.int32) if budget.unit == "episode" else None
        setups = jax.device_put(tiles.setups_of(pairs, training_words, quota))
        carry, trainer = tiles.start(setups), self.trainer
        reference = jax.tree.map(lambda array: array[configs], self.reference)
        placed = jax.device_put(reference)

        rows: list[dict[str, np.ndarray]] = []
        ended, last_mark, diverged_at = np.zeros(self.width, np.int64), 0, np.full(self.width, -1)
        for mark in budget.marks:
            if budget.unit == "step":
                updates, share = (
                    int(mark // per_update - last_mark // per_update),
                    len(tile) / (budget.total // per_update),
                )
                carry = trainer.run_updates(setups, carry, updates, lambda done, share=share: progress(done * share))
            else:
                setups = Batch(setups.tree._replace(quota=(mark - ended).astype(np.int32)), setups.stacked)
                carry = trainer.run_episodes(setups, carry, progress)
                progress(len(tile) * (mark - last_mark) / budget.total)
            scored = self.scores_exactly or (reference is not None and mark == budget.total)
            tally, measures = tiles.report(setups, carry, placed, self.watched, with_policy=scored)
            carry, last_mark, row = carry._replace(tally=tally), mark, jax.device_get(measures)
            clock, policies = row.pop("clock"), row.pop("policy", None)
            steps = ((clock.high.astype(np.int64) << 32) + clock.low) * per_update
            ended += row["episodes"]
            diverged_at = np.where((diverged_at < 0) & ~row.pop("sound"), steps, diverged_at)
            if reference is not None:
                losses = scoring.policy_losses(envs, policies, reference.optimum) if scored else np.nan
                row["policy_loss"] = np.full(self.width, losses, np.float32)
            rows.append(
                {
                    name: values if name == "episodes" else np.where(diverged_at < 0, values, np.nan)
                    for name, values in row.items()
                }
            )

        if self.scores_exactly:
            returns = scoring.expected_returns(envs, policies)
        else:
            wanted = np.where(diverged_at < 0, self.procedure.evaluation_episodes, 0).astype(np.int32)
            followers = tiles.followers_of(setups, without_bulk(carry.learned), evaluation_words, wanted)
            tally = jax.device_get(self.evaluator.run_episodes(followers, tiles.start(followers), progress).tally)
            returns = tally.total / self.procedure.evaluation_episodes
        diverged_at = np.where((diverged_at < 0) & ~np.isfinite(returns), steps, diverged_at)
        curves = {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}
        finals = {
            "return": np.where(diverged_at < 0, returns, np.nan),
            "steps": steps,
            "diverged_at": diverged_at,
        }
        learned = carry.learned if self.procedure.keep_buffers else without_bulk(carry.learned)
        return Results(*jax.tree.map(lambda array: np.asarray(array)[: len(tile)], (curves, finals, learned)))
