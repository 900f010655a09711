"""Finding each agent's runs on each task among several studies, and choosing its settings."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.engine import identity
from jaxrl.envs.shaping import without_shaping
from jaxrl.games import Contest
from jaxrl.study import encoding, labels, tasks
from jaxrl.study.configuration import EVALUATION_ENV, Configuration, configurations
from jaxrl.study.encoding import Absent
from jaxrl.study.objectives import AREA
from jaxrl.study.results import Results
from jaxrl.study.selection import Comparison
from jaxrl.study.space import SearchSpace


@dataclasses.dataclass(frozen=True, eq=False)
class Candidates:
    """The configurations of one study in which one agent meets one task."""

    study: Results
    rows: np.ndarray

    @property
    def settings(self) -> list[frozenset[tuple[str, Any]]]:
        """Each one's values of the fields in which they differ."""
        columns = {name: [self.study.summary[name][row] for row in self.rows] for name in self.study.varied}
        differing = {name: values for name, values in columns.items() if len(set(values)) > 1}
        return [
            frozenset((name, values[place]) for name, values in differing.items()) for place in range(len(self.rows))
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """The runs that stand for an agent on a task.

    Attributes:
        row: their configuration.
        values: of the objective, [run]. NaN if every run of the configuration failed.
        failed: how many of them diverged, or have no finite value.
        choice: how the configuration was chosen, as the end of a sentence. Empty if there was no other.
        chosen_fields: those in which it differed from the others.
    """

    study: Results
    row: int
    values: np.ndarray
    failed: int
    choice: str = ""
    chosen_fields: frozenset[str] = frozenset()

    @classmethod
    def of(cls, study: Results, row: int, first_seed: int = 0) -> "Entry":
        scores = study.objective_scores
        if scores.is_infinite[row]:
            raise InputError(
                f"Some runs have an infinite {scores.objective.name}, which cannot be normalised. "
                "Compare them by another objective, such as the return."
            )
        return cls(study, row, scores.values[row, first_seed:], int(scores.failed[row, first_seed:].sum()))

    @property
    def settings(self) -> str:
        """Its values of the study's axes, apart from those that name the agent and the task."""
        study = self.study
        omitted = {"agent", *study.tasks.axes} - self.chosen_fields
        return labels.Labels(study).of(self.row, [name for name in study.space.names if name not in omitted])

    @property
    def budget(self) -> str:
        budget = self.study.run_options.budget
        text = f"{budget.total:,} {budget.unit}s"
        # An area is a mean over the reports, so it depends on where they are.
        is_area = self.study.objective_scores.objective.name == AREA.name
        return f"{text} in {budget.reports:,} reports" if is_area else text


class _Subject(NamedTuple):
    """An agent or a task: a key that is the same in every study, the object, and any name that the user gave it."""

    key: Hashable
    thing: object
    typed_name: str | None


def _axis_value(study: Results, row: int, axis: str, default: object) -> tuple[object, str | None]:
    """The object that a configuration has for an axis, and the name that it was given by."""
    if axis not in study.space.names:
        return default, None
    (thing,) = study.plan.space.only(row).columns()[axis]
    return thing, labels.typed_name(thing, study.summary[axis][row])


def _agent(study: Results, row: int) -> _Subject:
    agent, name = _axis_value(study, row, "agent", study.plan.base.agent)
    return _Subject(tasks.content(agent), agent, name)


def _scoring_axis(study: Results) -> str:
    """The one that gives the environment in which policies are scored."""
    return EVALUATION_ENV if EVALUATION_ENV in study.space.names else "env"


def _task(study: Results, row: int) -> _Subject:
    """Its environment has the swept fields set, so that a study that sets them in another way has the same task."""
    axis = _scoring_axis(study)
    env, name = _axis_value(study, row, axis, study.plan.base.env)
    columns = study.plan.space.only(row).columns()
    settings = {field: columns[field] for field in study.tasks.axes if field != axis}
    if any(isinstance(part, Absent) and not part.is_function for part in encoding.contents(env)):
        env = without_shaping(env)
        values = {field.rpartition(".")[2]: value for field, (value,) in settings.items()}
        class_name = env.name if isinstance(env, Absent) else encoding.name_of(type(env))
        env = Absent(class_name, {**tasks.fields_of(env), **values})
    else:
        (config,) = configurations(Configuration(None, env), SearchSpace.of(settings))  # type: ignore[arg-type]
        env = without_shaping(config.env if config.evaluation_env is None else config.evaluation_env)
    return _Subject(tasks.content(env), env, name and name.removeprefix("shaped:"))


def _tasks_of(study: Results) -> list[_Subject]:
    """Two classes with one name are told apart within a study, by their code, and so are numbered here."""
    seen: collections.Counter[Hashable] = collections.Counter()
    subjects = []
    for rows in study.tasks.rows():
        task = _task(study, int(rows[0]))
        subjects.append(task._replace(key=(task.key, seen[task.key])))
        seen[task.key] += 1
    return subjects


def _names(subjects: Sequence[_Subject], by_content: bool = False) -> dict[Hashable, str]:
    """By key, in order of appearance."""
    things = {subject.key: subject.thing for subject in subjects}
    typed = {subject.key: subject.typed_name for subject in subjects if subject.typed_name}
    names = labels.distinct_names(list(things.values()), list(map(typed.get, things)), by_content)
    return dict(zip(things, names, strict=True))


def _code_of_task(study: Results, row: int) -> tuple[Hashable, str | None]:
    """All but the code that decides a hash, and the hash of what the user's environment computes, if there is one."""
    group = study.places[row, 0]
    hashed_row = int(np.argmax(study.places[:, 0] == group))
    axis = _scoring_axis(study)
    env, _ = _axis_value(study, hashed_row, axis, study.plan.base.env)
    if env is not without_shaping(env):
        return None, None  # The hash takes in the shaping, which is no part of the task.
    values = dict(tasks.fields_of(env.rules if isinstance(env, Contest) else env))
    for name, (value,) in study.plan.space.only(hashed_row).columns().items():
        if (field := name.rpartition(".")[2]) in values:
            values[field] = value
    # A discount of 1 is traced otherwise than one of 1.0.
    types = frozenset((field, type(value)) for field, value in values.items() if isinstance(value, int | float))
    tracer = identity.of_tracer() if study.plan.stored is None else study.plan.stored.manifest.get("tracer")
    code = study.plan.code.get(str(group), {})
    return (tracer, types), code.get(EVALUATION_ENV, code.get("env"))


def _require_same_code(tasks_met: Sequence[tuple[str, Candidates]]) -> None:
    """A class of the user's may have been edited between two studies, and still have the same name and fields."""
    hashes: dict[Hashable, str] = {}
    for task, each in tasks_met:
        kind, code_hash = _code_of_task(each.study, int(each.rows[0]))
        if code_hash is not None and hashes.setdefault((task, kind), code_hash) != code_hash:
            raise InputError(
                f"The code of {task} computed something else in one of these studies than in another, so their scores "
                "cannot be compared. Run the older one again."
            )


def candidates(studies: Sequence[tuple[str | None, Results]]) -> dict[str, dict[str, Candidates]]:
    """By agent and then by task, with the tasks in one order. A study may come with the name of its agent."""
    found: list[tuple[_Subject, _Subject, Candidates]] = []
    for name, study in studies:
        is_by_agent = name is None and "agent" in study.space.names
        agent_numbers = tasks.codes(study.summary["agent"]) if is_by_agent else np.zeros(len(study.places), int)
        for task, task_rows in zip(_tasks_of(study), study.tasks.rows(), strict=True):
            for number in np.unique(agent_numbers[task_rows]):
                rows = task_rows[agent_numbers[task_rows] == number]
                agent = _agent(study, int(rows[0])) if name is None else _Subject(name, None, name)
                found.append((agent, task, Candidates(study, rows)))
    agent_names = _names([agent for agent, _, _ in found])
    # References go by these names, so they must not depend on the order of the studies.
    task_names = _names([task for _, task, _ in found], by_content=True)
    _require_same_code([(task_names[task.key], each) for _, task, each in found])

    table: dict[str, dict[str, Candidates]] = {name: {} for name in agent_names.values()}
    for agent, task, each in found:
        agent_name, task_name = agent_names[agent.key], task_names[task.key]
        if table[agent_name].setdefault(task_name, each) is not each:
            raise InputError(
                f"{agent_name} meets the task {task_name} twice. Leave one study out, "
                "or to compare the two, give a mapping from a name for each agent to its studies."
            )
    for agent_name, by_task in table.items():
        if missing := [name for name in task_names.values() if name not in by_task]:
            raise InputError(
                f"{agent_name} has no runs on {'; '.join(missing)}, and every agent needs every task. If its fields "
                "differ from task to task, give a mapping from a name for each agent to its studies."
            )
    return {agent: {task: by_task[task] for task in task_names.values()} for agent, by_task in table.items()}


def chosen(agent: str, by_task: dict[str, Candidates], per_task: bool) -> dict[str, Entry]:
    """One configuration for each task, with only the runs that had no part in choosing it."""
    entries = {}
    open_choices = {}
    for task, each in by_task.items():
        if not (
            each.study.diverged[each.rows].any() or np.isfinite(each.study.objective_scores.values[each.rows]).any()
        ):
            raise InputError(f"{agent} has no finite {each.study.objective_scores.objective.name} on {task}.")
        if each.study.fresh_runs is not None:
            entries[task] = _winner_of_search(agent, each)
        elif len(set(each.settings)) == 1:
            entries[task] = Entry.of(each.study, int(each.rows[0]))
        else:
            open_choices[task] = each
    if per_task:
        for task, each in open_choices.items():
            entries |= _best_on_other_seeds(agent, {task: each}, "for each task")
    elif open_choices:
        entries |= _best_on_other_seeds(agent, open_choices, "across the tasks")
    return {task: entries[task] for task in by_task}


def _winner_of_search(agent: str, each: Candidates) -> Entry:
    study = each.study
    assert study.fresh_runs is not None
    if len(each.rows) < len(study.places):
        raise InputError("A search has fresh runs only of its one winner, so it can stand for one agent on one task.")
    objective = study.objective_scores.objective
    values = study.fresh_runs.values_of(objective)
    if values is None:
        raise InputError(f"The search for {agent} had another objective, so its fresh runs have no {objective.name}.")
    failed = int(np.isnan(values).sum())
    return Entry(study, study.fresh_runs.row, values, failed, "chosen by a search, and scored on fresh seeds")


def _best_on_other_seeds(agent: str, by_task: dict[str, Candidates], scope: str) -> dict[str, Entry]:
    """The first half of the seeds chooses the settings that do best across these tasks, as `Results.best` would."""
    settings = [each.settings for each in by_task.values()]
    if any(set(each) != set(settings[0]) for each in settings):
        raise InputError(
            f"{agent} was swept over different settings on different tasks, so none can be chosen for them all. "
            "Give per_task=True to choose for each task."
        )
    choosing = min(len(each.study.run_options.seeds) for each in by_task.values()) // 2
    if not choosing:
        raise InputError(f"{agent} has several settings and one seed. It needs a seed to choose and another to score.")
    parts = [(each.study.objective_scores, each.rows) for each in by_task.values()]
    flat_settings = [values for of_task in settings for values in of_task]
    winner = Comparison.across_tasks(
        np.concatenate([scores.sign * scores.values[rows, :choosing] for scores, rows in parts]),
        np.concatenate([scores.failed[rows, :choosing] for scores, rows in parts]),
        np.repeat(np.arange(len(settings)), list(map(len, settings))),
        tasks.codes(list(flat_settings)),
    ).winner()
    # If every run failed, any settings stand for the rest.
    best = flat_settings[winner or 0]
    choice = (
        f"the best of {len(set(flat_settings)):,}, chosen {scope} on the first {choosing:,} of the seeds, "
        "and scored on the rest"
    )
    entries = {}
    for (task, each), of_task in zip(by_task.items(), settings, strict=True):
        entry = Entry.of(each.study, int(each.rows[of_task.index(best)]), first_seed=choosing)
        entries[task] = dataclasses.replace(entry, choice=choice, chosen_fields=frozenset(name for name, _ in best))
    return entries
