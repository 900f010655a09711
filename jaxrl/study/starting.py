"""Beginning a study from what other runs learned."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import draws, keys
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import have_same_meaning
from jaxrl.core.structs import shapes_of
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.initial_states import InitialStates
from jaxrl.interface.environment import Environment
from jaxrl.interface.policy import Policy
from jaxrl.study import storage
from jaxrl.study.configuration import sets_evaluation
from jaxrl.study.encoding import Encoder
from jaxrl.study.gathering import learned_leaves
from jaxrl.study.plan import Plan
from jaxrl.study.results import Results
from jaxrl.study.run import Run
from jaxrl.study.space import label_of

Source = Results | Run | str | os.PathLike[str]


def refuse_new_draws(env: Environment) -> None:
    if undrawn := draws.undrawn_fields(env):
        raise InputError(
            f"A new key would draw {undrawn[0]} afresh, so training would go on in another problem. "
            "Give the earlier run's environment, or a new one, as jaxrl.draw(key, env)."
        )


def require_same_spaces(policy: Policy, env: Environment) -> None:
    same_observations = have_same_meaning(policy.observations, env.observation_space)
    if not (same_observations and have_same_meaning(policy.actions, env.action_space)):
        raise InputError("start_from was learned with other observations or actions than this environment has.")


def initial_states(
    source: Source | None, plan: Plan, experiments: Sequence[Experiment], groups: Sequence[list[int]]
) -> Sequence[InitialStates | None]:
    """For each group's runs."""
    if source is None:
        return [None] * len(groups)
    if isinstance(source, str | os.PathLike):
        # The new study has the functions that the saved states need.
        encode = Encoder()
        storage.description(plan, encode)
        source = storage.load(source, encode.using)
    if not isinstance(source, Results | Run):
        raise InputError(f"start_from must be a study, its folder or one of its runs, not a {type(source).__name__}.")
    seeds = plan.run_options.seeds
    source_seeds = [source.seed] if isinstance(source, Run) else source.run_options.seeds
    seed_places = _paired_seeds(source_seeds, seeds)
    envs = [experiments[positions[0]].env for positions in groups]
    for env in envs:
        if env.is_changing:
            raise InputError(
                "start_from needs an environment that does not change, since its changes would begin again from "
                "step 0. To train further in the same one, give the same `out` more steps."
            )
        if not set(seeds) <= set(source_seeds) and (undrawn := draws.undrawn_fields(env)):
            raise InputError(
                f"Each seed draws its own {undrawn[0]}, so on a seed that start_from lacks, training would go on in "
                "another problem. Give only its seeds, or a fixed environment such as the run's own `env`."
            )
    if isinstance(source, Run):
        return [_from_run(source, env, len(each) * len(seeds)) for env, each in zip(envs, groups, strict=True)]
    rows = _paired_configurations(source, plan)
    if not source.finals["finished"][np.ix_(rows, seed_places)].all():
        raise InputError("Some of the runs in start_from are unfinished. Finish that study first.")
    return [_from_study(source, env, rows[each], seed_places) for env, each in zip(envs, groups, strict=True)]


def _paired_seeds(source_seeds: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
    """For each seed, the place of the one that it begins from. A single one serves all."""
    if len(source_seeds) == 1:
        return np.zeros(len(seeds), int)
    places = {seed: place for place, seed in enumerate(source_seeds)}
    for seed in seeds:
        if seed not in places:
            raise InputError(
                f"start_from has no seed {seed}, and each run begins from the one with its own seed. "
                f"Give only seeds among its {len(places):,}, or start from one run, such as study.best()."
            )
    return np.array([places[seed] for seed in seeds])


def _paired_configurations(source: Results, plan: Plan) -> np.ndarray:
    """For each configuration, the row of `source` that has its values of the fields that `source` varies."""
    # Runs that differ only in how they were scored learned the same.
    varied = [name for name in source.varied if not sets_evaluation(name)]
    count = int(np.prod(plan.space.shape))
    values: dict[str, list[Any]] = {"agent": [plan.base.agent] * count, "env": [plan.base.env] * count}
    values |= plan.space.columns()
    labels = plan.labels.columns()
    shared = [name for name in varied if name in values]
    source_values = source.plan.space.columns()
    source_labels = source.space.columns()
    by_label = {name: dict(zip(source_labels[name], source_values[name], strict=True)) for name in shared}

    def source_label(name: str, position: int) -> object:
        """An equal value may have another label, as a name has beside the object that it stands for."""
        value = values[name][position]
        label = labels[name][position] if name in labels else label_of(value)
        if label in by_label[name]:
            return label
        alike = [known for known, other in by_label[name].items() if other == value]
        if not alike and name == "agent":
            # An agent goes on from the only one of its class, whatever its fields.
            alike = [known for known, other in by_label[name].items() if type(other) is type(value)]
        return alike[0] if len(alike) == 1 else label

    # For the values of the shared fields, the first row with each setting of all the varied ones.
    candidates: dict[tuple[object, ...], dict[tuple[object, ...], int]] = {}
    for row in range(len(source.places)):
        settings = candidates.setdefault(tuple(source_labels[name][row] for name in shared), {})
        settings.setdefault(tuple(source_labels[name][row] for name in varied), row)

    rows: list[int] = []
    for position in range(count):
        wanted = tuple(source_label(name, position) for name in shared)
        if wanted not in candidates:
            named = ", ".join(f"{name}={label}" for name, label in zip(shared, wanted, strict=True))
            raise InputError(
                f"start_from has no runs with {named}. Give values that it has, or start from one run, "
                "such as study.best()."
            )
        if len(candidates[wanted]) > 1:
            named = ", ".join(name for name in varied if name not in shared)
            raise InputError(
                f"start_from varies {named}, so it is not clear which runs to begin from. Give this study one or more "
                "of those values as an axis, or start from one run, such as study.best()."
            )
        rows += candidates[wanted].values()
    return np.array(rows)


def _from_run(run: Run, env: Environment, runs: int) -> InitialStates:
    require_same_spaces(run.policy, env)
    leaves = [np.asarray(keys.as_numbers(leaf))[None] for leaf in jax.tree.leaves(run.state)]
    return InitialStates(shapes_of(run.state), leaves, np.zeros(runs, int))


def _from_study(source: Results, env: Environment, rows: np.ndarray, seed_places: np.ndarray) -> InitialStates:
    """`rows` has one of `source` for each configuration of a group."""
    seeds = len(source.run_options.seeds)
    source_runs, state_of_run = np.unique((rows[:, None] * seeds + seed_places).ravel(), return_inverse=True)
    source_groups, places = source.places[source_runs // seeds].T
    places_in_group = places * seeds + source_runs % seeds
    forms = []
    parts = []
    for group, first in zip(*np.unique(source_groups, return_index=True), strict=True):
        run = source.run_at(*divmod(int(source_runs[first]), seeds))
        require_same_spaces(run.policy, env)
        forms.append(shapes_of(run.state))
        parts.append(
            [leaf[places_in_group[source_groups == group]] for leaf in learned_leaves(source, group, forms[-1])]
        )
    if any(jax.tree.flatten(form) != jax.tree.flatten(forms[0]) for form in forms):
        raise InputError("The runs of start_from have states of several forms, which cannot all suit this agent.")
    # The parts are in the order of their groups.
    new_numbers = np.argsort(np.argsort(source_groups, kind="stable"))
    return InitialStates(forms[0], list(map(np.concatenate, zip(*parts, strict=True))), new_numbers[state_of_run])
