"""Reference scores: for each task of a benchmark, the scores that count as 0 and as 1."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, group, map_exactly
from jaxrl.core.draws import undrawn_fields
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import all_if_none
from jaxrl.engine import scoring
from jaxrl.interface.environment import Environment
from jaxrl.planning import horizon
from jaxrl.planning.solution import model_shape, model_size
from jaxrl.study import objectives, statistics
from jaxrl.study.benchmark_entries import Entry

# The scores for each task by its name, or where to find them.
ReferencesArgument = Mapping[str, Sequence[float]] | str | None
# Every agent's entry, for each task by its name.
EntriesByTask = Mapping[str, Sequence[Entry]]
# A random policy that is within this share of the optimal return gives no scale: a poor run would score far below 0.
_LEAST_GAP = 0.01
_DECIMALS = 12


@dataclasses.dataclass(frozen=True)
class References:
    """The scores that count as 0 and as 1 in each task, a note on where they come from, and any reason for that."""

    by_task: dict[str, tuple[float, float]]
    note: str
    reason: str = ""

    def normalised(self, task: str, values: np.ndarray) -> np.ndarray:
        zero, one = self.by_task[task]
        if _are_equal(zero, one):
            return np.where(np.isnan(values), np.nan, 1.0)
        # Two optimal policies must tie, and not pass 1, whatever the rounding in their exact returns.
        return np.round((values - zero) / (one - zero), _DECIMALS)


def _are_equal(zero: float, one: float) -> bool:
    return not abs(one - zero) > statistics.ROUNDING * abs(one)


def references(given: ReferencesArgument, entries: EntriesByTask, objective: Metric) -> References:
    """By default from the models, if every task has one, and otherwise from the runs. All tasks get the same kind."""
    if isinstance(given, Mapping):
        return _from_user(given, list(entries), objective)
    if not isinstance(given, str | None) or given not in (None, "model", "runs"):
        raise InputError(f'references must be "model", "runs" or a mapping from task to two scores, not {given!r}.')
    if given == "runs":
        return _from_runs(entries, objective)
    try:
        return _from_models(entries, objective)
    except InputError as obstacle:
        if given == "model":
            raise
        return _from_runs(entries, objective, str(obstacle))


def _from_user(given: Mapping[str, Sequence[float]], tasks: Sequence[str], objective: Metric) -> References:
    """A table of references may cover more tasks than were run."""
    by_task = {}
    for task in tasks:
        if task not in given:
            if strangers := [name for name in given if name not in tasks]:
                raise InputError(f"references lacks the task {task!r}. {unknown('task', strangers[0], tasks)}")
            raise InputError(f"references lacks the task {task!r}. Give two scores for every task, or for none.")
        pair = np.asarray(given[task])
        if pair.shape != (2,) or pair.dtype.kind not in "iuf" or not np.isfinite(pair).all():
            raise InputError(f"The references of {task} must be two finite numbers, not {given[task]!r}.")
        zero, one = pair.astype(float).tolist()
        if _are_equal(zero, one) or (one > zero) != (objective.better == "higher"):
            raise InputError(
                f"The references of {task} are the scores that count as 0 and as 1, so the second must be "
                f"{objective.better} than the first, not {given[task]!r}."
            )
        by_task[task] = zero, one
    return References(by_task, "In each task, 0 and 1 are the reference scores that were given.")


def _from_runs(entries: EntriesByTask, objective: Metric, reason: str = "") -> References:
    by_task = {}
    for task, of_task in entries.items():
        values = np.concatenate([entry.values for entry in of_task])
        least, most = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        by_task[task] = (least, most) if objective.better == "higher" else (most, least)
    notes = ["In each task, 0 and 1 are the worst and the best of these runs, so they depend on the agents compared."]
    if tied := [task for task, pair in by_task.items() if _are_equal(*pair)]:
        notes.append(f"On {' and '.join(tied)} all runs score the same, which counts as 1.")
    return References(by_task, " ".join(notes), reason)


def _environment_with_model(entry: Entry) -> Environment | None:
    """The one that scored the runs, if it is the same for them all and its returns can be found exactly."""
    try:
        experiment = entry.study.plan.rebuild(entry.row, int(entry.study.places[entry.row, 0])).experiment
    except InputError:  # A stored study needs code that is not at hand.
        return None
    env = experiment.scored_in
    is_fixed = not (env.is_changing or undrawn_fields(env))
    return env if is_fixed and scoring.has_exact_return(env) and model_shape(env).instant is None else None


def _from_models(entries: EntriesByTask, objective: Metric) -> References:
    refusal = "The models give no references:"
    if objective.name not in objectives.RETURNS:
        raise InputError(f"{refusal} {objective.name} is not a return.")
    if objective.better != "higher":
        raise InputError(f"{refusal} the optimal policy has the highest return, and not the lowest.")
    envs = []
    for task, of_task in entries.items():
        if (env := _environment_with_model(of_task[0])) is None:
            raise InputError(f"{refusal} {task} has none that is fixed and exact.")
        envs.append(env)
    pairs = np.zeros((len(envs), 2))
    for places in group(envs):
        alike = Batch.of([envs[place] for place in places])
        pairs[places] = map_exactly(_random_and_best_returns, alike, len(places), model_size(envs[places[0]]))
    by_task = {task: (zero, one) for task, (zero, one) in zip(entries, pairs.tolist(), strict=True)}
    for task, (zero, one) in by_task.items():
        if not one - zero > _LEAST_GAP * abs(one):
            raise InputError(f"{refusal} on {task} the random policy's return is all but optimal.")
    note = "In each task, 0 is the random policy's return and 1 is the optimal return within the time limit."
    return References(by_task, note)


def _random_and_best_returns(env: Environment) -> Array:
    mdp = env.mdp().unshaped
    limit = jnp.asarray(env.time_limit)
    legal = all_if_none(mdp.available[: env.observation_space.size])
    uniform = legal / legal.sum(axis=1, keepdims=True)
    _, best = horizon.return_bounds(mdp, limit)
    return jnp.stack([horizon.expected_return(mdp, uniform, limit, may_be_long=False), best])
