"""What a study costs beyond its training, and large inputs."""

import functools
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxrl as rl
from bench.timing import Row, timed

_sweep = functools.partial(rl.sweep, "q-learning", "4x3", {"epsilon": [0.1, 0.2, 0.4, 0.8]}, progress=False)


def overheads() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        _sweep(seeds=1024, steps=100, out=Path(folder) / "warm").table()
        bare = timed(lambda: _sweep(seeds=1024, steps=600_000, reports=1).finals)[0]
        full = timed(lambda: _sweep(seeds=1024, steps=600_000, out=Path(folder) / "study").table().shape)[0]
    yield Row("A sweep with reports, statistics and saving", 4096, "s", full, "training alone", bare)
    tenth = timed(lambda: _sweep(seeds=1024, steps=60_000, reports=1).finals)[0]
    yield Row("Ten times the steps", 4096, "s", bare, "10 × the shorter sweep", 10 * tenth)
    wide = timed(lambda: _sweep(seeds=10_240, steps=60_000, reports=1).finals)[0]
    yield Row("Ten times the runs", 40_960, "s", wide, "10 × the smaller sweep", 10 * tenth)
    study = _sweep(seeds=250_000, steps=10, reports=1)
    yield Row("The table of a million runs", 1_000_000, "s", timed(lambda: study.table().shape)[0])


def large_table() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    states = 125_000
    state, action, _ = np.indices((states, 2, 4)).reshape(3, -1)
    columns = state, action, rng.integers(states, size=len(state)), rng.normal(size=len(state))
    rows = (f"s{s},a{a},s{n},0.25,{r:.4f}\n" for s, a, n, r in zip(*(each.tolist() for each in columns), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        path.write_text("state,action,next_state,probability,reward\n" + "".join(rows))
        command = [sys.executable, "-m", "jaxrl", "solve", str(path), "discount=0.95", "--json"]
        seconds = timed(lambda: subprocess.run(command, capture_output=True, check=True).returncode)[0]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    yield Row("`jaxrl solve` of a million-row table", 1, "s", seconds, check=f"peak memory {peak:.2f} GB")
