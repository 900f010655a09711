"""A plan's configurations in groups that share a compiled program, with a job for each."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl.core.batches import distinct, group
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.core.metrics import Metric
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import checks
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.job import Job
from jaxrl.engine.store import Store
from jaxrl.interface.adapters import as_environment
from jaxrl.study import encoding, objectives, starting, tasks
from jaxrl.study.configuration import Configuration, configurations, experiments
from jaxrl.study.gathering import gathered
from jaxrl.study.plan import Plan
from jaxrl.study.results import RESERVED, Results
from jaxrl.study.statistics import UNBOUNDED, needs_bounds

# A folder keeps what more steps need unless that takes more than this, beyond the results.
MOST_CARRY_BYTES = 100 * 10**6


def check_names(axes: Sequence[str], metrics: Sequence[Metric]) -> None:
    names = {metric.name for metric in metrics}
    if clashes := sorted(names & RESERVED):
        raise InputError(f"The metric {clashes[0]!r} has the name of another result. Rename it.")
    if clashes := sorted((RESERVED | names).intersection(axes)):
        name = clashes[0]
        raise InputError(f"{name} is also the name of a result. Write it as agent.{name} or env.{name}.")


def _metrics_of(jobs: Sequence[Job]) -> tuple[Metric, ...]:
    """Those that any agent or environment declares. Several may share a name, if they sum it up alike."""
    by_name: dict[str, Metric] = {}
    for metric in (metric for job in jobs for metric in job.example.metrics):
        if by_name.setdefault(metric.name, metric).over_steps != metric.over_steps:
            raise InputError(f"Two metrics of this study are called {metric.name!r} and differ in over_steps.")
    return tuple(by_name.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """A study that is ready to run.

    Attributes:
        groups: the positions of each group's configurations.
        jobs: one for each group.
        is_continued: whether a later study will go on from its runs, and so needs their carries at any size.
    """

    plan: Plan
    configs: list[Configuration]
    experiments: list[Experiment]
    groups: list[list[int]]
    jobs: list[Job]
    is_continued: bool = False

    @classmethod
    def of(
        cls, plan: Plan, start_from: starting.Source | None, width: int | None, processors: int | None
    ) -> "Grouping":
        """`width` and `processors` are as for a `Job`."""
        configs = configurations(plan.base, plan.space)
        if has_user_code((plan.base, plan.space)):
            envs = [env for config in configs for env in (config.env, config.evaluation_env) if env is not None]
            checks.check_environments(list(map(as_environment, distinct(envs)[0])), are_played=True)
        prepared = experiments(configs)
        groups = group(prepared)
        initial_states = starting.initial_states(start_from, plan, prepared, groups)
        jobs = [
            Job([prepared[position] for position in positions], plan.run_options, states, width, processors)
            for positions, states in zip(groups, initial_states, strict=True)
        ]
        check_names(plan.space.names, _metrics_of(jobs))
        code = {str(number): job.code for number, job in enumerate(jobs) if any(job.code.values())}
        grouping = cls(plan, configs, prepared, groups, jobs)
        start_hash = grouping.start_hash(np.arange(len(configs)), slice(None))
        return dataclasses.replace(grouping, plan=dataclasses.replace(plan, code=code, start_hash=start_hash))

    @functools.cached_property
    def places(self) -> np.ndarray:
        """Each configuration's group, and its position there, [configuration, 2]."""
        places = np.zeros((len(self.configs), 2), np.int32)
        for number, positions in enumerate(self.groups):
            places[positions, 0] = number
            places[positions, 1] = np.arange(len(positions))
        return places

    def start_hash(self, positions: np.ndarray, seed_places: np.ndarray | slice) -> str | None:
        """Of the states from which these configurations begin, on the seeds at these places, if they have any."""
        hashes = [job.initial_states.hashes for job in self.jobs if job.initial_states is not None]
        if not hashes:
            return None
        by_config = [each.reshape(-1, len(self.plan.run_options.seeds), each.shape[-1]) for each in hashes]
        return hash_of(np.stack([by_config[number][row, seed_places] for number, row in self.places[positions]]))

    @property
    def usual_objective(self) -> str | None:
        return objectives.usual([job.example for job in self.jobs])

    @property
    def keeps_carries(self) -> bool:
        is_asked_to = self.is_continued or self.plan.run_options.keep_buffers
        return is_asked_to or sum(job.carry_bytes for job in self.jobs) <= MOST_CARRY_BYTES

    @functools.cached_property
    def leaf_names(self) -> list[list[str]]:
        """Those under which each group's learned states are stored."""
        return [encoding.leaf_names(job.kept) for job in self.jobs]

    @functools.cached_property
    def outline(self) -> Results:
        """The study without the results of its runs."""
        study_tasks = tasks.find(self.plan.base, self.plan.space, with_code=True)
        bounds = np.tile(UNBOUNDED, (len(self.configs), 1))
        return Results(self.plan, {}, {}, [], self.places, [], study_tasks, bounds, _metrics_of(self.jobs))

    def outline_with_bounds(self, job_numbers: Iterable[int]) -> Results:
        """With the least and the most return of these jobs' configurations, if the intervals need them."""
        bounds = self.outline.bounds.copy()
        if needs_bounds(len(self.plan.run_options.seeds)):
            for number in job_numbers:
                bounds[self.groups[number]] = self.jobs[number].return_bounds
        return dataclasses.replace(self.outline, bounds=bounds)

    def results(self, store: Store) -> Results:
        outline = self.outline_with_bounds({number for number, _ in store.each()})
        return gathered(outline, self.leaf_names, store.each())
