"""Checking every kind of kernel on this device against plain XLA, and timing both."""

import importlib.metadata
import platform
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import agents, envs
from jaxrl.core.batches import Batch
from jaxrl.engine import backends, chunks
from jaxrl.engine.backends import Failed, Way
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.self_check import Advance
from jaxrl.interface.agent import Agent
from jaxrl.kernels.graph import Unsupported

_SECONDS_TIMED = 0.2
_CPU_RUNS = 64
_RANDOM: Any = "random"


class Case(NamedTuple):
    """`kind` is what the kernel has to get right. `runs` are those timed on an accelerator."""

    kind: str
    agent: Agent[Any]
    env: str
    runs: int = 16_384
    counts_episodes: bool = False

    def setups(self, seeds: np.ndarray) -> Batch:
        env = envs.NAMES[self.env]()
        experiments = Batch.of([Experiment(self.agent.prepare(env), env)]).take(np.zeros(len(seeds), int))
        words, _ = chunks.run_words(seeds.astype(np.uint32))
        return chunks.training_setups(
            experiments, words, np.full(len(seeds), chunks.NO_QUOTA) if self.counts_episodes else None
        )


CASES = [
    Case("small tables", agents.QLearning(), "4x3"),
    Case("large tables, by episodes", agents.QLearning(), "cliff", counts_episodes=True),
    Case("arithmetic", agents.Reinforce(), "cartpole"),
    Case("sparse traces", agents.TD(trace_decay=0.9, initial_value=1.0, policy=_RANDOM), "sparse-grid", 4096),
    Case("loops in an environment", agents.QLearning(), "rooms-program"),
    Case("loops over tables", agents.ActiveADP(), "4x3", 4096),
    Case("loops that draw", agents.Bayes(), "4x3", 4096),
    Case("rollouts and networks", agents.PPO(), "cartpole", 256),
    Case("networks", agents.DQN(), "cartpole", 256),
]


class Finding(NamedTuple):
    """Speeds are in millions of steps a second, and NaN where nothing was timed. `fused` is false if it `failed`."""

    kind: str
    work: str
    fused: bool
    failed: bool
    detail: str
    speed: float = np.nan
    xla_speed: float = np.nan


def versions() -> dict[str, str]:
    device = jax.local_devices()[0]
    found = {name: importlib.metadata.version(name) for name in ("jaxrl", "jax", "jaxlib", "llvmlite")}
    found["python"] = platform.python_version()
    found["device"] = device.device_kind
    if device.platform == "gpu":
        found["compute_capability"] = str(device.compute_capability)
    found["platform"] = (
        platform.machine() if device.platform == "cpu" else " ".join(device.client.platform_version.split())
    )
    return found


def _speed(advance: Advance, setups: Batch) -> float:
    """Of ever longer calls, the first that lasts long enough."""
    carry = jax.block_until_ready(advance(setups, chunks.start(setups), np.int32(1)))
    steps_per_update = len(carry.clock.low) * setups.tree.agent.collection.steps_per_update
    updates = 1
    while True:
        began = time.perf_counter()
        carry = jax.block_until_ready(advance(setups, carry, np.int32(updates)))
        seconds = time.perf_counter() - began
        if seconds >= _SECONDS_TIMED:
            return float(updates * steps_per_update / seconds / 1e6)
        updates *= 4


def _findings_of(case: Case, device: Any) -> Iterator[Finding]:
    """One for each way that takes the case, or else one that says why none does."""
    name = next(name for name, kind in agents.NAMES.items() if kind is type(case.agent))
    work = f"{name} on {case.env}"
    runs = _CPU_RUNS if device.platform == "cpu" else case.runs
    setups = jax.device_put(case.setups(np.arange(runs)), device)
    carry = chunks.start.eval_shape(setups)

    def finding(way: Way) -> Finding:
        try:
            advance = backends.compiled(way, setups, carry, device)
            backends.require_agreement(way, advance, case.setups, runs)
        except Failed as cause:
            return Finding(case.kind, work, False, True, str(cause))
        speeds = (_speed(each, setups) for each in (advance, backends.compiled(backends.PLAIN, setups, carry, device)))
        return Finding(case.kind, work, True, False, way.description, *speeds)

    ways, obstacles = backends.ways_for(setups, carry, device)
    is_taken = False
    for way in ways:
        try:
            yield finding(way)
        except Unsupported as cause:
            obstacles.append(f"the step uses {cause}")
            continue
        is_taken = True
        if way.is_whole:
            break
    if not is_taken:
        yield Finding(case.kind, work, False, False, ", and ".join(dict.fromkeys(obstacles)))


def findings() -> Iterator[Finding]:
    for case in CASES:
        yield from _findings_of(case, jax.local_devices()[0])
