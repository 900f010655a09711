"""What a chunk's runs are measured against."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.batches import Batch, distinct_rows, float64_is_on_a_cpu
from jaxrl.core.metrics import EVALUATION_RETURN, POLICY_LOSS
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays
from jaxrl.engine.scoring import References


class Yardstick:
    """For runs of the configurations `configs`, [run]. Where environments change, it serves one moment only.

    Attributes:
        experiments: each run's, on the device, with environments that do not change.
    """

    def __init__(self, job: Job, experiments: Batch, configs: np.ndarray, device: Any) -> None:
        self._job = job
        self._configs = configs
        self._device = device
        self._on_host = experiments
        self.experiments = jax.device_put(experiments, device)
        self.scorer = job.scorer(experiments) if job.has_policy_loss else None

    @functools.cached_property
    def references(self) -> References:
        """Of each run. They are first needed at a report, so the training need not wait for the planner."""
        training, optimum = self._job.references_of_runs(self._on_host, self._configs)
        return References(jax.device_put(training), optimum)

    def scores(self, names: Sequence[str], runs: np.ndarray, policies: np.ndarray) -> Arrays:
        """The named curves' values for a policy of each of these runs. A run may be there many times."""
        distinct = places = np.arange(len(runs))
        # An accelerator scores policies faster than the host can compare them.
        if len(runs) and float64_is_on_a_cpu():
            distinct, places = distinct_rows([self._problem_numbers[runs], policies], len(runs))
        scores = {name: np.zeros(len(distinct)) for name in names}
        for first in range(0, len(distinct), self._job.width):
            batch = slice(first, first + self._job.width)
            count = len(distinct[batch])
            # Some are repeated rather than compile for another width.
            rows = np.resize(distinct[batch], self._job.width)
            for name, values in self._scores_of_batch(names, runs[rows], policies[rows]).items():
                scores[name][batch] = values[:count]
        return {name: values[places] for name, values in scores.items()}

    @functools.cached_property
    def _problem_numbers(self) -> np.ndarray:
        """Equal for runs that are scored in the same environment, [run]."""
        return np.arange(self._job.width) if self._job.draws or self._job.changes else self._configs

    def _scores_of_batch(self, names: Sequence[str], runs: np.ndarray, policies: np.ndarray) -> Arrays:
        has_own_problems = np.array_equal(self._problem_numbers[runs], self._problem_numbers)
        scorer = self.scorer if has_own_problems else self._job.scorer(self._on_host.take(runs))
        assert scorer is not None
        on_device = jax.device_put(policies, self._device)
        scores = {}
        if EVALUATION_RETURN.name in names:
            scores[EVALUATION_RETURN.name] = scorer.returns(on_device)
        if POLICY_LOSS.name in names:
            optimum = jax.tree.map(lambda array: array[runs], self.references.optimum)
            scores[POLICY_LOSS.name] = scorer.losses(on_device, optimum)
        return scores
