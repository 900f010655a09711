"""Learning by acting: one run, a sweep or a search."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax import Array

from jaxrl.api.arguments import (
    Agents,
    Axes,
    Environments,
    adapted_agent,
    adapted_environment,
    evaluation_episodes_for,
    with_list_as_axis,
    with_objects_for_names,
)
from jaxrl.bridges import optuna_search
from jaxrl.checker import tracers
from jaxrl.core.errors import InputError
from jaxrl.core.fields import Flag
from jaxrl.core.spaces import as_label
from jaxrl.engine import identity
from jaxrl.engine.budget import Budget, count_of
from jaxrl.engine.results import RunOptions
from jaxrl.engine.train import Trained
from jaxrl.engine.train import train as train_one
from jaxrl.interface.environment import Environment
from jaxrl.interface.policy import Policy
from jaxrl.registry import names
from jaxrl.registry.names import AgentArgument, EnvironmentArgument
from jaxrl.study import starting, storage
from jaxrl.study import sweep as sweeping
from jaxrl.study.configuration import EVALUATION_ENV, Configuration
from jaxrl.study.plan import Plan
from jaxrl.study.run import Run
from jaxrl.study.study import Study
from jaxrl.study.watching import Callback

if TYPE_CHECKING:
    from distributed import Client


def train(
    key: Array,
    agent: AgentArgument,
    env: EnvironmentArgument,
    *,
    steps: Any = None,
    episodes: Any = None,
    reports: int | None = None,
    keep_buffers: bool = False,
    start_from: Any = None,
) -> Trained:
    """One run, as a pure function that may be jitted and vmapped.

    With a fixed number of `steps`, `jax.grad` passes through, to the fields of the agent and of the environment and
    to the starting state.

    Args:
        key: `jax.random.key(n)` gives a sweep's seed n.
        steps, episodes, reports, keep_buffers: as for `sweep`.
        start_from: an earlier result, a study's run, or the `state` of either.
    """
    learner = adapted_agent(agent)
    adapted = adapted_environment(env)
    with identity.watching(learner, adapted):
        return train_one(
            key,
            learner.prepare(adapted),
            adapted,
            steps=steps,
            episodes=episodes,
            reports=reports,
            keep_buffers=keep_buffers,
            learned=_state_to_start_from(start_from, adapted),
        )


def _state_to_start_from(given: Any, env: Environment) -> Any:
    if given is not None:
        starting.refuse_new_draws(env)
    if isinstance(given, Trained | Run):
        given = given.policy
    if not isinstance(given, Policy):
        return given
    starting.require_same_spaces(given, env)
    return given.learned


def sweep(
    agent: Agents,
    env: Environments,
    axes: Axes = None,
    *,
    seeds: Any,
    steps: float | None = None,
    episodes: float | None = None,
    reports: int | Sequence[int] | None = None,
    objective: str | None = None,
    backend: str = "auto",
    evaluation_env: Environments | None = None,
    evaluation_episodes: int | None = None,
    watch: Sequence[str] = (),
    keep_buffers: bool = False,
    out: str | os.PathLike[str] | None = None,
    start_from: starting.Source | None = None,
    cluster: "str | Client | None" = None,
    chunk: int | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> Study:
    """Train every configuration on every seed.

    Args:
        agent, env: a name or an object, or a list of them to compare.
        axes: values for fields of the agent or the environment, by bare name or dotted path.
        seeds: how many, or which.
        steps, episodes: each run's budget. Give one of the two.
        reports: how many points each curve has, or at which steps or episodes. By default 20, or one for each episode
            up to 500, or at the spacing of the study in `out`.
        objective: what ranks the configurations: "return", "area", "reward_rate" or a metric. By default that of the
            study in `out`, or else the return. A study of "cfr" alone is ranked by exploitability.
        backend: "xla" (plain vmap), "fused" (one compiled function or kernel), or "auto" for fused where it can run.
        evaluation_env: the one that scores the policies, or a list of them. By default each run's own. The axis
            `evaluation_env.FIELD` changes a field for the scoring alone.
        evaluation_episodes: those on which each final policy is scored, where its return is not computed exactly.
            By default 16, or 256 for a game.
        watch: states whose utility estimates are recorded as curves, each named "utility LABEL".
        keep_buffers: whether results hold replay buffers, optimisers' moments and target networks too. `out` then keeps
            what more steps need, however large that is.
        out: a folder to save the study in as it goes. The same call again resumes it, and one with more seeds,
            values, steps or episodes grows it.
        start_from: a study, its folder, or one run, from whose learned states the runs begin.
        cluster: a Dask scheduler's address, or a `Client`, whose workers do the training.
        chunk: the runs to advance together. By default as many as suit the device.
        progress: whether long work shows a bar, with the online return so far.
        callback: gets a `Report` whenever all the seeds of a configuration have made one. An exception stops the study.
        tensorboard: a folder in which to write the curves as TensorBoard's event files, as the study runs.
    """
    agent, space = with_list_as_axis("agent", agent, axes)
    env, space = with_list_as_axis("env", env, space)
    if evaluation_env is not None:
        space *= {
            EVALUATION_ENV: list(evaluation_env) if isinstance(evaluation_env, list | tuple) else [evaluation_env]
        }
    base = Configuration(names.agent(agent), names.environment(env))
    with_objects = with_objects_for_names(space)
    envs = next((axis.columns["env"] for axis in with_objects.axes if "env" in axis.columns), [base.env])
    run_options = RunOptions(
        sweeping.seeds_of(seeds),
        Budget.of(steps, episodes, reports),
        backend,
        evaluation_episodes_for(evaluation_episodes, envs),
        tuple(map(as_label, [watch] if isinstance(watch, str) else watch)),
        Flag().accept("keep_buffers", keep_buffers),
    )
    plan = Plan(base, with_objects, space.labelled(), run_options)
    width = None if chunk is None else count_of("chunk", chunk)
    resources = sweeping.Resources(out, cluster, width, progress, callback, tensorboard)
    with tracers.explaining_tracers():
        return Study.of(sweeping.sweep(plan, resources, start_from, reports is not None, objective))


def search(
    agent: AgentArgument,
    env: EnvironmentArgument,
    ranges: Mapping[str, Any],
    *,
    trials: int,
    batch: int = 16,
    sampler: Any = None,
    **options: Any,
) -> Study:
    """Let Optuna choose the configurations. The winner is then run on fresh seeds, for `best_return`.

    Args:
        ranges: a `Range` or a list for each field.
        trials: how many configurations to try.
        batch: how many to try at a time, in one sweep.
        sampler: one of Optuna's.
        options: those of `sweep`, but for `out` and `tensorboard`.
    """
    if "out" in options:
        raise InputError("A search cannot be resumed, so it takes no `out`. Call save on its result.")
    if options.get("tensorboard") is not None:
        raise InputError("Event files are of one sweep, and a search makes one for each batch. Give it a callback.")
    if isinstance(agent, list | tuple) or isinstance(env, list | tuple):
        raise InputError('To search over agents or environments, list them in ranges under "agent" or "env".')
    if (evaluation_env := options.pop(EVALUATION_ENV, None)) is not None:
        if isinstance(evaluation_env, list | tuple) or EVALUATION_ENV in ranges:
            raise InputError("A search takes one evaluation_env.")
        ranges = {**ranges, EVALUATION_ENV: [evaluation_env]}
    run = functools.partial(sweep, names.agent(agent), names.environment(env), **options)
    return Study.of(optuna_search.search(run, ranges, count_of("trials", trials), count_of("batch", batch), sampler))


def load(path: str | os.PathLike[str], using: Iterable[Any] = ()) -> Study:
    """A saved study, or an unfinished one as far as its checkpoints go.

    Args:
        path: its folder.
        using: any functions or classes of yours that a policy needs, since loading runs no code.
    """
    return Study.of(storage.load(path, using))
