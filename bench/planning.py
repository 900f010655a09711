"""Value iteration beside mdpax."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxrl as rl
from bench.timing import Row, best_time, timed

_DISCOUNT = 0.96
_ERROR = 1e-4
_LOOPED = 5


def _mdpax(ages: int, fire: float = 0.1) -> Any:
    from mdpax.problems.forest import Forest
    from mdpax.solvers.value_iteration import ValueIteration

    return ValueIteration(Forest(S=ages, p=fire), gamma=_DISCOUNT, epsilon=_ERROR, verbose=0)


def _solved_again(solver: Any) -> Any:
    """From zero, but with the solver's functions already compiled."""
    solver.values = 0 * solver.values
    solver.iteration = 0
    return solver.solve().policy


def _agreement(ours: Any, theirs: Any) -> str:
    return f"{np.mean(ours == np.reshape(theirs, ours.shape)):.2%} of actions equal"


def value_iteration() -> Iterator[Row]:
    x64 = jax.config.read("jax_enable_x64")
    try:
        for ages in 1_000_000, 30_000:
            seconds, solution = best_time(functools.partial(rl.solve, rl.env("forest", ages=ages), tolerance=_ERROR))
            theirs, policy = best_time(functools.partial(_solved_again, _mdpax(ages)))
            work = f"Value iteration, forest of {ages:,} states"
            yield Row(work, 1, "s", seconds, "mdpax, compiled", theirs, _agreement(solution.policy, policy))

        fires = np.linspace(0.01, 0.5, 10_000)
        seconds, solution = best_time(lambda: rl.solve(rl.env("forest", ages=10), {"fire": fires}, tolerance=_ERROR))
        sample = slice(None, None, len(fires) // _LOOPED)
        looped, policies = timed(lambda: [_mdpax(10, float(fire)).solve().policy for fire in fires[sample]])
        baseline = f"mdpax in a loop, from {_LOOPED} of them"
        theirs = looped / _LOOPED * len(fires)
        check = _agreement(solution.policy[sample], policies)
        yield Row("Value iteration, forests of 10 states", len(fires), "s", seconds, baseline, theirs, check)
    finally:
        jax.config.update("jax_enable_x64", x64)  # mdpax turns it on for the whole process.
