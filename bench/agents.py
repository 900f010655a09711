"""Every agent with its defaults, on a small and a large grid."""

from collections.abc import Iterator

import jaxrl as rl
from bench.timing import ON_CPU, Row, timed

_SECONDS = 3


def tabular() -> Iterator[Row]:
    for env in "4x3", "sparse-grid":
        for name in rl.agents.NAMES:
            runs = (256 if env == "sparse-grid" else 4096) if ON_CPU else 16_384
            # The budget grows until a sweep takes a few seconds.
            steps, seconds = 50, 0.0
            rl.sweep(name, env, seeds=runs, steps=600, progress=False)
            while seconds < _SECONDS / 2:
                steps *= 4 if seconds < _SECONDS / 4 else 2
                seconds, study = timed(lambda: rl.sweep(name, env, seeds=runs, steps=max(steps, 600), progress=False))  # noqa: B023
            yield Row(
                f"`{name}` on `{env}` ({study.backends[0][0]})",
                runs,
                "M steps/s",
                study.finals["steps"].sum() / seconds / 1e6,
            )
