"""Every agent with its defaults, on a small and a large grid."""

import functools
import math
from collections.abc import Iterator

import jaxrl as rl
from bench.timing import ON_CPU, Row, timed
from jaxrl.engine import loop

_LEAST_SECONDS = 1.0
# PEGASUS's batch is 32,000 steps, and an MLP over 1,024 one-hot states is large.
_FEWER_RUNS = {"dqn", "ppo", "pegasus", "bayes"}


def _speed(name: str, env: str, runs: int) -> Row:
    """On a budget that grows until the sweep takes a second. It includes the reports and the exact scores."""
    sweep = functools.partial(rl.sweep, name, env, seeds=runs, progress=False)
    steps = max(200, loop.steps_per_update(loop.prepared(rl.agent(name), rl.env(env))))
    sweep(steps=steps, reports=1)
    while (measured := timed(functools.partial(sweep, steps=steps)))[0] < _LEAST_SECONDS:
        steps *= min(30, math.ceil(1.5 * _LEAST_SECONDS / measured[0]))
    seconds, study = measured
    return Row(
        f"`{name}` on `{env}` ({study.backends[0][0]})", runs, "M steps/s", study.finals["steps"].sum() / seconds / 1e6
    )


def every_agent() -> Iterator[Row]:
    for env, runs in ("4x3", 4096), ("sparse-grid", 64):
        for name in rl.agents.NAMES:
            yield _speed(name, env, (16 if name in _FEWER_RUNS else runs) if ON_CPU else 4096)
