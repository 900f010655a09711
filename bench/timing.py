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
_REPEATS = 3 if ON_CPU else 2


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


def best_time(function: Callable[[], Any], repeats: int = _REPEATS) -> tuple[float, Any]:
    """The fastest of several calls. The first includes compilation, so it is never that one."""
    return min((timed(function) for _ in range(repeats)), key=lambda pair: pair[0])


def rate(function: Callable[[], Any], steps: int, repeats: int = _REPEATS) -> tuple[float, Any]:
    """Millions of steps a second, and the result."""
    seconds, result = best_time(function, repeats)
    return steps / seconds / 1e6, result


def sweep_rate(
    agent: AgentArgument, env: EnvironmentArgument, runs: int, steps: int, **options: Any
) -> tuple[float, rl.Study]:
    """Through `rl.sweep` with its default reports, evaluation included."""
    return rate(lambda: rl.sweep(agent, env, seeds=runs, steps=steps, progress=False, **options), runs * steps)
