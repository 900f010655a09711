"""A checkpoint: some runs of one job as far as they have got, as one flat mapping of arrays.

    runs          their numbers in the job
    curves/...    [run, report]
    finals/...    [run]
    learned/N     the leaves that results keep of the agents' states
    drifted/N     the values of the environments' fields that drift
    carry/...     all else that it takes to go on: the clock, the episode under way, the tally, moments and replay
    backend       the back end's name, and why it ran

Every array but the last begins with an axis over the runs. So any of the runs can be taken out, numbered for another
job, and trained to a larger budget.
"""

import jax
import numpy as np

from jaxrl.core.structs import with_leaves
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine.loop import Carry
from jaxrl.engine.results import Arrays, blank

RUNS = "runs"
BACKEND = "backend"
FINISHED = "finals/finished"
REPORTED = "carry/reported"
EVALUATED = "carry/evaluated"
DIVERGED_AT = "carry/diverged_at"
STEPS_IN_EPISODES = "carry/steps_in_episodes"


def leaf_names(carry: Carry, keep_buffers: bool) -> list[str]:
    """The name of each leaf of a carry. What the results hold is not held a second time under `carry`."""
    names = [f"carry/{position}" for position in range(len(jax.tree.leaves(carry)))]
    positions = with_leaves(carry, range(len(names)))
    kept = positions.learned if keep_buffers else without_training_parts(positions.learned)
    for section, part in ("learned", kept), ("drifted", positions.drifted):
        for number, position in enumerate(jax.tree.leaves(part)):
            names[position] = f"{section}/{number}"
    return names


def is_of_carry(name: str) -> bool:
    return name.startswith("carry/")


def has_carry(checkpoint: Arrays) -> bool:
    return REPORTED in checkpoint


def without_carry(checkpoint: Arrays) -> Arrays:
    return {name: array for name, array in checkpoint.items() if not is_of_carry(name)}


def is_finished(checkpoint: Arrays) -> bool:
    return bool(checkpoint[FINISHED].all())


def take(checkpoint: Arrays, rows: np.ndarray | slice) -> Arrays:
    """That of some of its runs."""
    return {name: array if name == BACKEND else array[rows] for name, array in checkpoint.items()}


def extended(checkpoint: Arrays, reports: int) -> Arrays:
    """For a larger budget, which begins with the same reports and has so many in all. It must have its carry."""
    runs = len(checkpoint[RUNS])
    unfinished = {
        FINISHED: np.zeros(runs, bool),
        "finals/diverged_at": checkpoint[DIVERGED_AT],
    }
    scores = "finals/return", "finals/reward_rate", "finals/truncated_episodes"
    unfinished |= {name: np.full(runs, np.nan) for name in scores if name in checkpoint}
    for name, curve in checkpoint.items():
        if name.startswith("curves/"):
            unfinished[name] = np.hstack([curve, blank(curve, (runs, reports - curve.shape[1]), name)])
    return checkpoint | unfinished
