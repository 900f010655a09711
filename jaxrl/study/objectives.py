"""Objectives: the number for each run by which a study ranks its configurations."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl.agents.cfr import CFR
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.metrics import (
    ENGINE_METRICS,
    EVALUATION_RETURN,
    EXPLOITABILITY,
    ONLINE_RETURN,
    POLICY_LOSS,
    REWARD_RATE,
    RMS_ERROR,
    Metric,
)
from jaxrl.engine.budget import Budget
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.results import Arrays
from jaxrl.games.contest import is_self_play
from jaxrl.interface.collection import Offline

RETURN = Metric("return", better="higher")
AREA = Metric("area", better="higher")
_BUILT_IN = RETURN, AREA, REWARD_RATE
# The objectives that are in the units of the return in the evaluation environment.
RETURNS = RETURN.name, AREA.name, EVALUATION_RETURN.name


def named(name: object, declared: Iterable[Metric]) -> Metric:
    """The objective with this name, as a metric that has a direction. `max:NAME` and `min:NAME` give it one."""
    if not isinstance(name, str):
        raise InputError(f"An objective is a name, such as 'area', not {name!r}.")
    own = {metric.name: metric for metric in declared}
    known = {metric.name: metric for metric in (*_BUILT_IN, *ENGINE_METRICS)}
    prefix, _, rest = name.partition(":")
    has_direction = prefix in ("max", "min") and name not in own
    bare_name = rest if has_direction else name
    if bare_name in known and bare_name in own:
        raise InputError(f"The objective {bare_name!r} is also the name of a metric of yours. Rename the metric.")
    known |= own
    if bare_name not in known:
        raise unknown("objective", bare_name, known)
    metric = known[bare_name]
    if has_direction:
        return dataclasses.replace(metric, better="higher" if prefix == "max" else "lower")
    if metric.better is None:
        raise InputError(
            f"The metric {name!r} does not declare whether higher or lower is better. "
            f"Give the objective as max:{name} or min:{name}."
        )
    return metric


def check(name: object, experiments: Sequence[Experiment]) -> None:
    """Before any training: raise `InputError` unless some of these experiments will record the objective."""
    objective = named(name, (metric for experiment in experiments for metric in experiment.metrics))
    if objective.name == REWARD_RATE.name and all(isinstance(each.agent.collection, Offline) for each in experiments):
        raise InputError("The objective reward_rate needs an agent that acts while it learns.")
    if objective.name in (REWARD_RATE.name, ONLINE_RETURN.name) and any(is_self_play(each.env) for each in experiments):
        raise InputError(f"In self-play {objective.name} says nothing of strength. Rank by return or by area.")
    if objective.name == EXPLOITABILITY.name and not any(each.has_game_tree for each in experiments):
        raise InputError("The objective exploitability needs a game that can be solved, and an agent without memory.")
    memoryless = [experiment for experiment in experiments if not experiment.agent.has_memory]
    if objective.name == POLICY_LOSS.name and not any(each.scored_in.has_mdp for each in memoryless):
        raise InputError("The objective policy_loss needs an environment with a model, and an agent without memory.")
    estimating = [experiment for experiment in memoryless if experiment.agent.estimates_utility]
    if objective.name == RMS_ERROR.name and not any(each.env.has_mdp for each in estimating):
        raise InputError("The objective rms_error needs an environment with a model, and an agent with utilities.")


def usual(experiments: Sequence[Experiment]) -> str | None:
    """The objective of a study that names none, or None for the return.

    CFR seeks an equilibrium, and a policy that is further from one can win more from a given opponent.
    """
    return EXPLOITABILITY.name if all(isinstance(each.agent, CFR) for each in experiments) else None


def curve_of(objective: Metric) -> str:
    """The curve that shows best how an objective came about."""
    curves = {
        RETURN.name: ONLINE_RETURN.name,
        AREA.name: EVALUATION_RETURN.name,
        REWARD_RATE.name: ONLINE_RETURN.name,
    }
    return curves.get(objective.name, objective.name)


def meaning_of(objective: Metric) -> str:
    meanings = {
        RETURN.name: "the final policy's return",
        AREA.name: "the mean of the evaluation curve",
        REWARD_RATE.name: "the reward per step while learning",
    }
    return meanings.get(objective.name, "its last recorded value")


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Every run's value of an objective, in the objective's own units.

    Attributes:
        values: [configuration, seed]. An unfinished run has NaN, and a failed one has its configuration's `worst`.
        failed: whether each run diverged, or finished with no finite value, [configuration, seed].
        worst: the worst value that each ever recorded, [configuration]. NaN if none of its runs failed, or all did.
        is_infinite: whether some run of each is infinitely bad, and so its mean is too, [configuration].
        bounds: the least and the most that a mean can be, as far as is known, [configuration, 2].
    """

    objective: Metric
    values: np.ndarray
    failed: np.ndarray
    worst: np.ndarray
    is_infinite: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(
        cls, objective: Metric, curves: Arrays, finals: Arrays, return_bounds: np.ndarray, budget: Budget
    ) -> "Scores":
        finished = finals["finished"]
        values, history = _recorded(objective, curves, finals, budget)
        failed = (finals["diverged_at"] >= 0) | (finished & ~np.isfinite(values))
        is_infinite = np.any(finished & (values == objective.worst), axis=1)
        values = np.where(finished & ~failed, values, np.nan)
        worst = np.full(len(values), np.nan)
        rows = failed.any(axis=1)
        worst[rows] = _worst(objective, values[rows], history[rows].astype(float))
        values = np.where(failed & finished, worst[:, None], values)
        bounds = return_bounds if objective.name in RETURNS else np.tile(objective.bounds, (len(values), 1))
        return cls(objective, values, failed, worst, is_infinite, bounds)

    @property
    def sign(self) -> int:
        return 1 if self.objective.better == "higher" else -1

    @property
    def signed(self) -> np.ndarray:
        """The values, negated if lower is better, so that selection can always take the highest."""
        return self.sign * self.values


def _worst(objective: Metric, values: np.ndarray, history: np.ndarray) -> np.ndarray:
    """The worst finite value that each configuration ever recorded, or NaN if none of its runs has a final one."""
    worse = np.fmin if objective.better == "higher" else np.fmax
    worst_final = worse.reduce(values, axis=1)
    worst_on_the_way = worse.reduce(history, axis=(1, 2), where=np.isfinite(history), initial=np.nan)
    return np.where(np.isnan(worst_final), np.nan, worse(worst_final, worst_on_the_way))


def _recorded(objective: Metric, curves: Arrays, finals: Arrays, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
    """Each run's value, [configuration, seed], and those that it had on the way, [configuration, seed, report]."""
    if objective.name == RETURN.name:
        return finals[RETURN.name], curves[ONLINE_RETURN.name]
    if objective.name == REWARD_RATE.name:
        rates = _array(REWARD_RATE.name, finals, objective, finals)
        return rates.astype(float), rates[..., None]
    curve = np.atleast_3d(_array(curve_of(objective), curves, objective, finals))
    if objective.name == AREA.name:
        return mean_along_curve(curve, budget), curve
    last_recorded = curve.shape[2] - 1 - np.argmax(~np.isnan(curve[..., ::-1]), axis=2, keepdims=True)
    return np.take_along_axis(curve, last_recorded, axis=2)[..., 0].astype(float), curve


def mean_along_curve(curve: np.ndarray, budget: Budget) -> np.ndarray:
    """From [..., report] to [...], or NaN if no report has a value. Each stands for the time since the one before."""
    has_value = np.isfinite(curve)
    windows = budget.report_weights[: curve.shape[-1]]
    weights = np.where(has_value, windows.astype(np.float32), 0)
    if np.any(has_value[..., 1:] & ~has_value[..., :-1]):
        time_of_latest_value = np.maximum.accumulate(np.where(has_value, windows.cumsum(), 0), axis=-1)
        weights = np.diff(time_of_latest_value, axis=-1, prepend=0).astype(np.float32)
    totals = np.sum(np.where(weights > 0, curve, 0) * weights, axis=-1, dtype=float)
    lengths = weights.sum(axis=-1, dtype=float)
    return np.divide(totals, lengths, out=np.full_like(totals, np.nan), where=lengths > 0)


def _array(name: str, arrays: Arrays, objective: Metric, finals: Arrays) -> np.ndarray:
    """An unfinished study may not have recorded it yet, and gets NaN for each run."""
    array = arrays.get(name)
    if array is None and not finals["finished"].all():
        return np.full(finals["finished"].shape, np.nan)
    # Every run with a return has these two, unless it was saved without them and its study has grown since.
    is_always_recorded = name in (EVALUATION_RETURN.name, REWARD_RATE.name)
    if array is not None and not (is_always_recorded and _lacks_last_value(array, finals)):
        return array
    advice = "Its agents and environments do not give one."
    if is_always_recorded:
        advice = "Runs saved by earlier releases of jaxrl lack it, so run this study again in a new folder."
    raise InputError(f"This study cannot be ranked by {objective.name}, because it did not record {name}. {advice}")


def _lacks_last_value(array: np.ndarray, finals: Arrays) -> bool:
    """In any run that has a return. `array` is [configuration, seed], or has reports too."""
    return bool(np.any(np.isnan(np.atleast_3d(array)[..., -1]) & np.isfinite(finals[RETURN.name])))
