"""Measuring, and the row that each comparison gives."""

import dataclasses
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxrl as rl
from jaxrl.registry.names import AgentArgument, EnvironmentArgument

ON_CPU = jax.default_backend() == "cpu"


@dataclasses.dataclass(frozen=True)
class Row:
    """`ours` and `theirs` are in `unit`. `check` shows that both sides did the same work."""

    work: str
    runs: int
    unit: str
    ours: float
    baseline: str = ""
    theirs: float | None = None
    check: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times faster we are."""
        if self.theirs is None:
            return None
        return self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs


def machine() -> str:
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    return f"{device}, jax {jax.__version__}, Python {platform.python_version()}"


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def best_time(function: Callable[[], Any]) -> tuple[float, Any]:
    """After a call that compiles: on a CPU, which others disturb, the faster of two, and else the median of three."""
    timed(function)
    calls = sorted((timed(function) for _ in range(2 if ON_CPU else 3)), key=lambda pair: pair[0])
    return calls[0 if ON_CPU else 1]


def rate(function: Callable[[], Any], steps: int) -> tuple[float, Any]:
    """Millions of steps a second, and the result."""
    seconds, result = best_time(function)
    return steps / seconds / 1e6, result


def sweep_rate(
    agent: AgentArgument, env: EnvironmentArgument, runs: int, steps: int, **options: Any
) -> tuple[float, rl.Study]:
    """Through `rl.sweep` with its default reports, evaluation included."""
    return rate(lambda: rl.sweep(agent, env, seeds=runs, steps=steps, progress=False, **options), runs * steps)
