"""The runs of configurations that share a compiled program, cut into chunks."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from jaxrl.approximators.networks import has_network
from jaxrl.core.batches import Batch
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.core.protocols import emptied, is_finite
from jaxrl.core.spaces import discrete
from jaxrl.engine import backends, chunks, devices, identity, loop, scoring
from jaxrl.engine.chunks import SegmentTimer
from jaxrl.engine.loop import Carry
from jaxrl.engine.results import RunOptions
from jaxrl.planning.horizon import LONG_LIMIT

# Roughly what learning from one collected step keeps alive, beyond its observations.
_BYTES_FOR_A_STEP = 1024


def _once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Computed by the first thread to ask, while any others wait."""

    @functools.wraps(method)
    def cached(self: "Job", *arguments: Hashable) -> Any:
        key = method.__name__, *arguments
        with self.locks.setdefault(key, threading.Lock()):
            if key not in self.computed:
                self.computed[key] = method(self, *arguments)
            return self.computed[key]

    return cached


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Job:
    """Run number i is of configuration i // len(seeds) and seed i % len(seeds)."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], run_options: RunOptions, width: int | None = None) -> None:
        self.pairs, self.run_options, self.batch = pairs, run_options, Batch.of(pairs)
        self.agent, self.env = pairs[0]
        self.code = self._code()
        run_options.budget.check(self.agent)
        self.runs = len(pairs) * len(run_options.seeds)
        self.locks: dict[Hashable, threading.Lock] = {}
        self.computed: dict[tuple[Hashable, ...], Any] = {}
        self.has_exact_return = scoring.has_exact_return(self.env)
        self.loss_at_every_report = is_finite(self.env) and scoring.is_small(self.env)
        self.watched = self._watched()
        carry = self.shapes(1)[1]
        collected = loop.steps_per_update(self.agent) * (
            _BYTES_FOR_A_STEP + 4 * _bytes(carry.episode.state) // (*loop.collects(self.agent), 1, 1)[1]
        )
        self.run_bytes = _bytes(carry) + collected
        self.kept = carry.learned if run_options.keep_buffers else emptied(carry.learned)
        self.measures = self._measures(carry.learned)
        curves = (4 if is_finite(self.env) else 2) + len(self.watched) + len(self.measures)
        self.result_bytes = self.runs * (_bytes(self.kept) + 4 * curves * run_options.budget.reports)
        self.width = min(width, self.runs) if width else devices.chunk_width(self.runs, self.run_bytes)
        if has_network(carry.learned) and jax.__version_info__ >= (0, 12):
            # There, products in a batch of one round differently, so a run would depend on its place in the study.
            self.width = max(self.width, 2)

    @property
    def chunks(self) -> list[range]:
        return [range(first, min(first + self.width, self.runs)) for first in range(0, self.runs, self.width)]

    @functools.cached_property
    def seeds(self) -> np.ndarray:
        seeds = self.run_options.seeds
        return (
            np.arange(seeds.start, seeds.stop, seeds.step).astype(np.uint32)
            if isinstance(seeds, range)
            else np.array(seeds, np.uint32)
        )

    def _watched(self) -> dict[str, int]:
        """The state of each curve of a utility estimate."""
        if not self.run_options.watch:
            return {}
        if not hasattr(self.agent, "utility"):
            raise InputError(f"{type(self.agent).__name__} does not estimate utilities, so there are none to watch.")
        states = discrete(self.env.observation_space, "watch", "states")
        return {f"utility {label}": states.index(label, "state") for label in self.run_options.watch}

    def _code(self) -> dict[str, str | None]:
        """The hashes of what the user's code computes. Its `prepare` shows in the values that it gave."""
        code = identity.of_run(self.agent, self.env)
        if code["learning"] is not None:
            code["learning"] = hash_of([code["learning"], jax.tree.leaves(self.batch.tree[0])])
        return code

    def _measures(self, learned: Any) -> list[str]:
        """The names of the agent's own curves."""
        if not hasattr(self.agent, "measures"):
            return []
        shapes = chunks.measures.eval_shape(self.shapes(1)[0], learned)
        for name, shape in shapes.items():
            if not isinstance(name, str) or getattr(shape, "shape", None) != (1,):
                raise InputError(f"measures() must give one number for each name, and does not for {name!r}.")
        return list(shapes)

    def shapes(self, width: int) -> tuple[Batch, Carry]:
        quota = np.zeros(width, np.int32) if self.run_options.budget.unit == "episode" else None
        setups = chunks.setups_of(self.batch.take(np.zeros(width, int)), np.zeros((width, 2), np.uint32), quota)
        setups = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), setups
        )
        return setups, chunks.start.eval_shape(setups)

    @property
    def has_trainer(self) -> bool:
        return any(name == "trainer" for name, *_ in list(self.computed))

    def largest_array(self) -> int:
        """The bytes of the largest value in a chunk's step. The compiler may find that it need not hold it."""
        setups, carry = self.shapes(self.width)
        jaxprs = [jax.make_jaxpr(lambda setups, carry: setups.map(loop.step, carry))(setups, carry).jaxpr]
        largest = 0
        while jaxprs:
            jaxpr = jaxprs.pop()
            values = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
            largest = max(largest, *map(_bytes, filter(lambda value: hasattr(value, "size"), values)), 0)
            jaxprs += jax.extend.core.subjaxprs(jaxpr)
        return largest

    def chunk_bytes(self, device: Any) -> int:
        """What a chunk takes while it trains, as its compiled program has it."""
        analysis = self.trainer(device).backend.advance.memory_analysis()  # type: ignore[attr-defined]
        return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes if analysis else 0

    def release(self) -> None:
        """Let go of the compiled programs, once every chunk is done."""
        self.computed.clear()

    @_once
    def trainer(self, device: Any) -> SegmentTimer:
        return SegmentTimer(backends.choose(self.run_options.backend, *self.shapes(self.width), device))

    @_once
    def evaluator(self, device: Any) -> SegmentTimer:
        setups, carry = self.shapes(self.width)
        quota = jax.ShapeDtypeStruct((self.width,), np.int32)
        followers = chunks.followers_of(
            setups, emptied(carry.learned), self.run_options.evaluation_episodes, setups.tree.run, quota
        )
        asked = "xla" if self.run_options.backend == "xla" else "auto"
        return SegmentTimer(backends.choose(asked, followers, chunks.start.eval_shape(followers), device))

    def judge(self, pairs: Batch) -> scoring.ExactScorer:
        """For a chunk's agents and environments."""
        return scoring.ExactScorer(Batch.arranged(lambda pair: pair[1], pairs), self._longest_limit)

    @functools.cached_property
    def _longest_limit(self) -> int:
        return max(int(env.time_limit) for _, env in self.pairs)

    @_once
    def compile_returns(self, device: Any) -> None:
        """Compile what gives the final policies' returns, which needs nothing from the training."""
        if not self.has_exact_return:
            self.evaluator(device)
        elif self._longest_limit <= LONG_LIMIT:
            # This scores a made-up policy, which under a longer limit could take long.
            policies = chunks.policies.eval_shape(*self.shapes(self.width))
            self.judge(self.batch.take(np.zeros(self.width, int))).compile_returns(policies, device)

    @_once
    def reference(self) -> scoring.Reference | None:
        return scoring.references(self.pairs) if is_finite(self.env) else None
