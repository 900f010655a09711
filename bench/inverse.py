"""Many inverse RL problems at once, beside a NumPy loop of the same method."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxrl as rl
from bench.timing import Row, best_time, timed
from jaxrl.planning.solution import model_of

_PROBLEMS = 1024
_DEMONSTRATIONS = 20
_ITERATIONS = 30
_DISCOUNT = 0.99


def _by_policy_iteration(rewards: np.ndarray, onward: np.ndarray) -> np.ndarray:
    states = np.arange(len(rewards))
    policy = rewards.argmax(axis=1)
    while True:
        system = np.eye(len(states)) - _DISCOUNT * onward[states, policy]
        q = rewards + _DISCOUNT * onward @ np.linalg.solve(system, rewards[states, policy])
        better = q.max(axis=1) > q[states, policy] + 1e-9
        if not better.any():
            return policy
        policy = np.where(better, q.argmax(axis=1), policy)


def _by_value_iteration(rewards: np.ndarray, onward: np.ndarray) -> np.ndarray:
    values = np.zeros(len(rewards))
    while True:
        q = rewards + _DISCOUNT * (onward @ values)
        before = values
        values = q.max(axis=1)
        if np.abs(values - before).max() < 1e-3:
            return q.argmax(axis=1)


def _projection(planner: Any, moves: np.ndarray, onward: np.ndarray, start: np.ndarray, expert: np.ndarray) -> float:
    """The projection loop. Gives the last distance."""
    states = np.arange(len(start))
    mixed = None
    gap = expert
    for _ in range(_ITERATIONS):
        policy = planner(moves @ (gap / np.linalg.norm(gap)), onward)
        system = np.eye(len(start)) - _DISCOUNT * onward[states, policy]
        found = (1 - _DISCOUNT) * np.linalg.solve(system.T, start) @ moves[states, policy]
        if mixed is None:
            mixed = found
        else:
            step = found - mixed
            mixed = mixed + np.clip(step @ gap / max(step @ step, 1e-30), 0, 1) * step
        gap = expert - mixed
    return float(np.linalg.norm(gap))


def many_problems() -> Iterator[Row]:
    world = rl.env("4x3")
    demonstrations = rl.rollout(world, episodes=200)
    model = model_of(world)
    axes = {"demonstrations": _DEMONSTRATIONS, "iterations": _ITERATIONS, "tolerance": 0}
    seconds, study = best_time(
        lambda: rl.irl(world, demonstrations, axes, method="projection", seeds=_PROBLEMS, progress=False)
    )

    leads_to = model.successors[..., None] == np.arange(len(model.start))
    moves, onward = (
        np.einsum("sao,saot->sat", model.probabilities * kept, leads_to) for kept in (1, ~model.terminated)
    )
    experts = [np.asarray(study.run(seed=seed).state.expert, float) for seed in range(_PROBLEMS)]
    for name, planner in ("policy iteration, as ours", _by_policy_iteration), ("value iteration", _by_value_iteration):
        solve = functools.partial(_projection, planner, moves, onward, model.start)
        measure = timed if planner is _by_value_iteration else best_time
        theirs, distances = measure(lambda: list(map(solve, experts)))  # noqa: B023
        check = f"median distance {np.median(study.curves['distance'][0, :, -1]):.5f} and {np.median(distances):.5f}"
        yield Row("Inverse RL by projection, 4×3", _PROBLEMS, "s", seconds, f"a NumPy loop, by {name}", theirs, check)
