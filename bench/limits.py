"""Studies at sizes that are too slow for the tests. Each row also shows that the study came out whole."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxrl as rl
from bench.timing import Row, timed


def many_groups() -> Iterator[Row]:
    seconds, table = timed(
        lambda: rl.sweep("q-learning", "forest", {"ages": range(2, 302)}, seeds=1, steps=100).table()
    )
    yield Row("300 static groups in one process", 300, "s", seconds, check=f"{table.runs.sum()} runs finished")


def large_curve() -> Iterator[Row]:
    runs = 2**20
    reports = 520
    env = rl.env("cartpole", time_limit=1)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "study"
        seconds = timed(lambda: rl.sweep("random", env, seeds=runs, steps=reports, reports=reports, out=out).complete)[
            0
        ]
        curve = rl.load(out).curves["online_return"]
    check = f"{curve.nbytes / 2**30:.2f} GiB read back, {np.count_nonzero(curve != 1)} values wrong"
    yield Row("A curve of over 2 GiB, trained and saved", runs, "s", seconds, check=check)
