"""The functions that users call. Each takes names or objects, and checks its input before anything compiles."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxrl import envs as built_in
from jaxrl.agents import fixed_policy
from jaxrl.apprenticeship import IRL_METHODS, Cloning, recording
from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.bridges import optuna_search
from jaxrl.checker import checks, tracers
from jaxrl.core import draws, paths
from jaxrl.core.errors import InputError, missing_extra, unknown
from jaxrl.core.fields import Flag, Number, refusal
from jaxrl.core.paths import configure
from jaxrl.core.spaces import as_label
from jaxrl.core.trials import Trials
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import batch as batch_learning
from jaxrl.engine import identity, recorded
from jaxrl.engine.budget import Budget, count_of
from jaxrl.engine.checks import check_environments
from jaxrl.engine.results import RunOptions
from jaxrl.engine.train import Trained
from jaxrl.engine.train import train as train_one
from jaxrl.envs.logged import Log
from jaxrl.formats import logs
from jaxrl.formats import trials as recordings
from jaxrl.interface import changing
from jaxrl.interface.adapters import EnvironmentLike, as_agent, as_environment, original
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.policy import Policy
from jaxrl.planning import criteria, solution
from jaxrl.planning.candidates import Candidates
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import TOLERANCE, Solution
from jaxrl.registry import names
from jaxrl.registry.names import AgentArgument, EnvironmentArgument
from jaxrl.study import starting, storage
from jaxrl.study import sweep as sweeping
from jaxrl.study.configuration import EVALUATION_ENV, Configuration, configurations, sets_evaluation
from jaxrl.study.plan import Plan
from jaxrl.study.run import Run
from jaxrl.study.space import SearchSpace
from jaxrl.study.study import Study
from jaxrl.study.watching import Callback

if TYPE_CHECKING:
    from distributed import Client

Axes = SearchSpace | Mapping[str, Any] | None
Agents = AgentArgument | Sequence[AgentArgument]
Environments = EnvironmentArgument | Sequence[EnvironmentArgument]


def env(name: EnvironmentArgument, /, **settings: Any) -> Any:
    """An environment by name, with any fields changed: `env("4x3", slip=0.1)`.

    A log, as a file or as columns, gives its maximum-likelihood model.
    """
    return configure(names.environment(name), settings)


def agent(name: AgentArgument, /, **settings: Any) -> Any:
    """An agent by name, with any fields changed: `agent("q-learning", epsilon=0.1)`."""
    return configure(names.agent(name), settings)


def draw(key: Array, env: EnvironmentArgument) -> Any:
    """The environment that the run with this key meets, with its drawn fields set. Seed n has `jax.random.key(n)`."""
    return draws.draw(key, names.environment(env))


def at_step(env: EnvironmentArgument, steps: int) -> Any:
    """The fixed environment that a run in a changing one meets once it has taken so many steps."""
    steps = Number(0, whole=True).accept("steps", steps)
    adapted = _environment(env)
    if steps and changing.drifting(adapted):
        raise InputError("This environment drifts at random, so after step 0 it differs by run. Use a run's `env`.")
    return original(changing.after_steps(adapted, steps, {}))


def with_objects_for_names(space: SearchSpace) -> SearchSpace:
    return space.converted({"agent": names.agent, "env": names.environment, EVALUATION_ENV: names.environment})


def environments(env: Environments, axes: Axes) -> list[Environment]:
    """One for each configuration, checked."""
    first, space = with_list_as_axis("env", env, axes)
    if any(map(sets_evaluation, space.names)):
        raise InputError(f"Only a sweep has an {EVALUATION_ENV}.")
    base = Configuration(None, names.environment(first))  # type: ignore[arg-type]
    space = with_objects_for_names(space)
    envs = [as_environment(config.env) for config in configurations(base, space)]
    if has_user_code((base, space)):
        check_environments(envs)
    return envs


def _environment(env: EnvironmentArgument) -> Environment:
    return as_environment(names.environment(env))


def _checked_environment(env: EnvironmentArgument) -> Environment:
    adapted = _environment(env)
    check_environments([adapted])
    return adapted


def _agent(agent: AgentArgument) -> Agent[Any]:
    return as_agent(names.agent(agent))


def _key(seed: Any) -> Array:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < sweeping.SEEDS:
        raise refusal("seed", f"a whole number from 0 to {sweeping.SEEDS - 1:,}", seed)
    return jax.random.key(np.uint32(seed))


def with_list_as_axis(name: str, given: Any, axes: Axes) -> tuple[Any, SearchSpace]:
    """A list of agents or of environments is one more axis."""
    if isinstance(given, list | tuple):
        space = SearchSpace.of({name: given})
        return given[0], space * SearchSpace.of(axes)
    return given, SearchSpace.of(axes)


def _plan(
    planner: Any, arguments: Callable[[list[Any]], list[Any]], env: Environments, axes: Axes, criterion: str
) -> Solution:
    env, space = with_list_as_axis("env", env, axes)
    envs = criteria.environments_under(criterion, environments(env, space))
    problems = list(zip(envs, arguments(envs), strict=True))
    solved = solution.plan_stacked(planner, problems, criteria.plan_of(criterion, problems))
    return jax.tree.map(lambda array: array.reshape(space.shape + array.shape[1:])[()], solved)


def solve(
    env: Environments,
    axes: Axes = None,
    *,
    criterion: str = criteria.DISCOUNTED,
    method: str | None = None,
    tolerance: float = TOLERANCE,
) -> Solution:
    """The optimal utilities and policy of a finite environment, ignoring its time limit.

    With `axes`, or a list of environments, all are solved at once and each array of the solution begins with those
    axes. `method` is "value-iteration", the default, or "policy-iteration".

    `criterion="average"` maximises the reward per step, by policy iteration, and gives the `gain` and the `bias`.
    They are also given, outside `jit`, wherever a discount of 1 leaves some utilities infinite.
    """
    planner, tolerance = criteria.planner_of(criterion, method, tolerance)
    return _plan(planner, lambda envs: [tolerance] * len(envs), env, axes, criterion)


def evaluate(env: Environments, policy: Any, axes: Axes = None, *, criterion: str = criteria.DISCOUNTED) -> Solution:
    """The exact utilities of a policy, in any form that a passive agent's can take. `criterion` is as for `solve`."""
    return _plan(policy_evaluation, functools.partial(fixed_policy.as_tables, policy), env, axes, criterion)


def candidates(env: Environments, axes: Axes = None, *, prior: Any = None, trials: Any = None) -> Candidates:
    """Candidate models, as a list of environments or as one with `axes`, weighed by `prior` and by any `trials`."""
    models = Candidates.of(environments(env, axes), prior)
    # What one candidate rules out another may allow, so the trials are not checked against any one.
    return models if trials is None else models.updated(recordings.load(models.envs[0], trials, use_model=False))


def trials(env: EnvironmentArgument, source: Any) -> Trials:
    """Recorded episodes, checked against the environment.

    `source` is a CSV file's path, a mapping of its columns, or a list of episodes that are each a list of states.
    """
    return recordings.load(_checked_environment(env), source)


def own_log(source: Any) -> Log:
    """A log that stands in place of an environment."""
    if isinstance(source, Environment) or (isinstance(source, str) and source.lower() in built_in.NAMES):
        raise InputError("After the environment, give the log or the trials to learn from.")
    return logs.read(source)


def learn(
    agent: AgentArgument,
    env: EnvironmentArgument,
    source: Any = None,
    *,
    discount: float | None = None,
    passes: float | None = None,
    seed: int = 0,
) -> Policy:
    """What an agent learns without acting: `learn(agent, log)`, or `learn(agent, env, source)`.

    Args:
        env: an environment; or in its place a log, which then gives the states and the actions itself. A log is a CSV
            file's path, a pandas table or a mapping of columns, with rows (s, a, r, sp) in any order.
        source: a log, or episodes as for `trials`.
        discount: in place of the environment's. A log's own is 1.
        passes: over the data. By default episodes beside an environment get one, and a log as many as converge.
    """
    learner = _agent(agent)
    key = _key(seed)
    count = None if passes is None else count_of("passes", passes)
    if source is None:
        source = own_log(env)
        env = source.model
    adapted = _checked_environment(
        configure(names.environment(env), {} if discount is None else {"discount": discount})
    )
    experience = source if isinstance(source, Log) else logs.read_beside(adapted, source)
    if isinstance(experience, Log):
        return batch_learning.learn(key, learner, adapted, experience, count)
    return recorded.learn(key, learner, adapted, experience, count or 1)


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
    """One run, as a pure function that may be jitted and vmapped. `jax.random.key(n)` gives a sweep's seed n.

    `start_from` is an earlier result, a study's run, or the `state` of either. With a fixed number of `steps`,
    `jax.grad` passes through, to the fields of the agent and of the environment and to the starting state.
    """
    learner = _agent(agent)
    adapted = _environment(env)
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
    evaluation_episodes: int = 16,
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
        steps: each run's budget, unless `episodes` is.
        reports: how many points each curve has, or at which steps or episodes. By default 20, or one for each episode
            up to 500, or at the spacing of the study in `out`.
        objective: what ranks the configurations: "return", "area", "reward_rate" or a metric. By default that of the
            study in `out`, or else the return.
        backend: "xla" (plain vmap), "fused" (one compiled function or kernel), or "auto" for fused where it can run.
        evaluation_env: the one that scores the policies, or a list of them. By default each run's own. The axis
            `evaluation_env.FIELD` changes a field for the scoring alone.
        evaluation_episodes: those on which each final policy is scored, where its return is not computed exactly.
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
    run_options = RunOptions(
        sweeping.seeds_of(seeds),
        Budget.of(steps, episodes, reports),
        backend,
        count_of("evaluation_episodes", evaluation_episodes, 10**6),
        tuple(map(as_label, [watch] if isinstance(watch, str) else watch)),
        Flag().accept("keep_buffers", keep_buffers),
    )
    plan = Plan(
        Configuration(names.agent(agent), names.environment(env)),
        with_objects_for_names(space),
        space.labelled(),
        run_options,
    )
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
    """Let Optuna choose the configurations, `batch` at a time, each batch being one sweep.

    `ranges` gives each field a `Range` or a list. `sampler` is Optuna's, and `options` are those of `sweep` but `out`
    and `tensorboard`. The winner is then run on fresh seeds, for `best_return`.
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

    Loading runs no code, so give as `using` any functions of yours that a policy needs.
    """
    return Study.of(storage.load(path, using))


def rollout(
    env: EnvironmentArgument, policy: Any = "optimal", *, episodes: float, noise: float = 0.0, seed: int = 0
) -> Trials:
    """Record episodes of a policy: a name, a run's policy, or any form that a passive agent's can take.

    With probability `noise`, a step takes a uniformly random action instead.
    """
    count = count_of("episodes", episodes, recording.MAX_STEPS)
    return recording.record(_key(seed), _checked_environment(env), policy, count, noise)


def save_trials(env: EnvironmentArgument, recorded: Trials, path: str | os.PathLike[str]) -> None:
    """Write a CSV file that `trials` reads."""
    recordings.save(_environment(env), recorded, Path(path))


def _as_observed(env: EnvironmentLike, axes: Axes) -> EnvironmentLike:
    """The one against which demonstrations are read: `env`, unless the axes' first values change its observations."""
    known = [path for path, _, _ in paths.walk(env, ("env",))]
    columns = SearchSpace.of(axes).only(0).columns()
    settings = {name: values for name, values in columns.items() if paths.matches(known, name)}
    (first,) = environments(env, settings)
    return env if first.observation_space == as_environment(env).observation_space else first


def _sweep_apprentice(apprentice: Agent[Any], env: EnvironmentLike, axes: Axes, options: dict[str, Any]) -> Study:
    """Each step is one iteration, so the budget is the most iterations that any configuration asks for."""
    space = SearchSpace.of(axes)
    configs: list[Any] = configurations(Configuration(apprentice, env), with_objects_for_names(space))
    rounds = max(
        config.agent.iterations or config.agent.prepare(as_environment(config.env)).iterations for config in configs
    )
    return sweep(apprentice, env, space, **{"seeds": 1, "steps": rounds, "reports": min(rounds, 100)} | options)


def imitate(
    env: EnvironmentArgument, demonstrations: Any, axes: Axes = None, *, expert: Any = None, **options: Any
) -> Study:
    """Clone the behaviour in demonstrations, or with an `expert` to ask, run DAgger.

    `demonstrations` is as for `trials`, and `options` are those of `sweep`. Each step is one iteration.
    """
    resolved = names.environment(env)
    apprentice = Cloning(Demonstrations.of(trials(_as_observed(resolved, axes), demonstrations)), expert=expert)
    return _sweep_apprentice(apprentice, resolved, axes, options)


def irl(
    env: EnvironmentArgument,
    demonstrations: Any,
    axes: Axes = None,
    *,
    method: str = "max-margin",
    recorded_in: EnvironmentArgument | None = None,
    **options: Any,
) -> Study:
    """Recover a reward from demonstrations, by "max-margin", "projection" or "max-entropy".

    `demonstrations` is as for `trials`, or a `Solution` whose policy is the expert's. With `recorded_in`, the reward is
    learned in that environment, and the policy planned in `env`. `options` are those of `sweep`.
    """
    if method not in IRL_METHODS:
        raise unknown("method", method, IRL_METHODS)
    resolved = names.environment(env)
    source = None if recorded_in is None else names.environment(recorded_in)
    observed = source or _as_observed(resolved, axes)
    data = demonstrations if isinstance(demonstrations, Solution) else trials(observed, demonstrations)
    return _sweep_apprentice(IRL_METHODS[method](data=data, recorded_in=source), resolved, axes, options)


def check_env(env: EnvironmentArgument) -> str:
    """Raise `InputError` with an environment's first fault and its fix, or else say whether it can be fused."""
    return checks.check_env(_environment(env))


def check_agent(agent: AgentArgument, env: EnvironmentArgument = "4x3") -> str:
    """Raise `InputError` with an agent's first fault on `env` and its fix, or else say whether it can be fused."""
    return checks.check_agent(_agent(agent), _environment(env))


def to_gymnasium(env: EnvironmentArgument, copies: int | None = None) -> Any:
    """A Gymnasium `Env`, or with `copies` a `VectorEnv`."""
    with missing_extra("gymnasium"):
        from jaxrl.bridges.to_gymnasium import Exported, ExportedOne
    adapted = _checked_environment(env)
    return ExportedOne(adapted) if copies is None else Exported(adapted, count_of("copies", copies))
