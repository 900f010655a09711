"""The commands. Each imports what it needs when it runs, so that help is instant."""

import atexit
import gc
import sys
import warnings
from typing import Annotated

import typer

app = typer.Typer(
    help="Reinforcement learning in JAX for massively parallel sweeps.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Agent = Annotated[str, typer.Argument(metavar="AGENT", help="An agent: see `jaxrl list`.")]
Env = Annotated[str, typer.Argument(metavar="ENV", help="An environment: see `jaxrl list`.")]
_SETTINGS = "slip=0.1 sets a field; slip=0,0.1 or slip=0:0.4:5 sweeps it. `jaxrl list NAME` shows the fields."
_INTERRUPTED = 130
Game = Annotated[str, typer.Argument(metavar="GAME", help="A game: see `jaxrl list`.")]
_PLAYER = "random, minimax, minimax:DEPTH, perfect, or a saved study's folder. FIELD=VALUE sets a field of the game."
Settings = Annotated[list[str] | None, typer.Argument(metavar="[FIELD=VALUES]...", help=_SETTINGS)]
Demos = Annotated[str, typer.Argument(metavar="DEMOS", help="A CSV file of episodes, as rollout writes.")]
Seeds = Annotated[float, typer.Option(metavar="N", help="Runs of each configuration.")]
Objective = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Rank by return, area, reward_rate or a metric. A saved study has its own."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only a JSON list, with an object for each configuration.")]


def _count(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="N", help=meaning)


@app.command("list")
def list_(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Any name in the list.")] = None,
    as_json: Json = False,
) -> None:
    """List the agents, environments and components, or the fields of one."""
    from jaxrl.cli import catalogue, output

    output.show(catalogue.everything() if name is None else catalogue.fields_of(name), as_json)


@app.command()
def solve(
    env: Env,
    settings: Settings = None,
    criterion: Annotated[
        str, typer.Option(metavar="discounted|average", help="average is the reward per step, with no discount.")
    ] = "discounted",
    method: Annotated[
        str | None, typer.Option(metavar="value-iteration|policy-iteration", help="average takes only the second.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="random|DIR", help="Evaluate this policy instead.")] = None,
    tolerance: Annotated[float, typer.Option(help="The largest error allowed in a utility.")] = 1e-9,
    as_json: Json = False,
) -> None:
    """Find the exact utilities, or the gain and the bias, and an optimal policy. Or solve a small game."""
    from jaxrl import api
    from jaxrl.agents import fixed_policy
    from jaxrl.cli import output, parsing
    from jaxrl.core.errors import InputError
    from jaxrl.games import Contest
    from jaxrl.planning import criteria, iteration, solution

    space = parsing.space(settings)
    planner, tolerance = criteria.planner_of(criterion, method, tolerance)
    envs = api.environments(env, space)
    if isinstance(envs[0], Contest):
        if (criterion, method, policy) != (criteria.DISCOUNTED, None, None):
            raise InputError("A game is solved in one way, with no --criterion, --method or --policy.")
        output.show_game_solutions(space, list(map(api.solve, envs)), as_json)
        return
    envs = criteria.environments_under(criterion, envs)
    arguments = [tolerance] * len(envs) if policy is None else fixed_policy.as_tables(parsing.policy(policy), envs)
    problems = list(zip(envs, arguments, strict=True))
    plan = criteria.plan_of(criterion, problems)
    solutions = solution.plan_each(planner if policy is None else iteration.policy_evaluation, problems, plan)
    output.show_solutions(space, solutions, as_json)


@app.command()
def safe(
    env: Env,
    settings: Settings = None,
    trials: Annotated[str | None, typer.Option(metavar="FILE", help="Experience that weighs the models.")] = None,
    as_json: Json = False,
) -> None:
    """Find one policy for all the models swept."""
    from jaxrl import api
    from jaxrl.cli import output, parsing

    space = parsing.space(settings)
    output.show_safe(space, api.candidates(env, space, trials=trials), as_json)


@app.command()
def learn(
    agent: Agent,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[ENV] FILE [FIELD=VALUES]...",
            help=f"FILE is a CSV log of s,a,r,sp rows, which needs no ENV, or a file of episodes. {_SETTINGS}",
        ),
    ],
    passes: Annotated[
        float | None, _count("Passes over FILE.  [default: episodes 1, a log until it converges]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Learn from a log or from recorded trials."""
    from jaxrl import api
    from jaxrl.cli import output, parsing
    from jaxrl.core.spaces import discrete
    from jaxrl.interface.adapters import as_environment
    from jaxrl.study.configuration import Configuration, configurations

    learner = api.agent(agent)
    env, source, space = parsing.experience(arguments)
    configs = configurations(Configuration(learner, env), space)
    discrete(as_environment(configs[0].env).observation_space, "This command", "states")
    learned = [api.learn(config.agent, config.env, source, passes=passes) for config in configs]
    output.show_learned(space, learned, as_json)


@app.command()
def sweep(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="An agent, several with commas, or a .toml study.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ENV [FIELD=VALUES]...", help=_SETTINGS)] = None,
    seeds: Annotated[float | None, _count("Runs of each configuration.  [default: 16]")] = None,
    steps: Annotated[float | None, _count("Environment steps for each run.")] = None,
    episodes: Annotated[float | None, _count("Episodes for each run, in place of --steps.")] = None,
    reports: Annotated[int | None, _count("Points on each curve.  [default: 20]")] = None,
    objective: Objective = None,
    backend: Annotated[str | None, typer.Option(metavar="auto|xla|fused", help="xla is the plain way.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Save here. The same command resumes, and a larger one grows it.")
    ] = None,
    keep_buffers: Annotated[
        bool, typer.Option("--keep-buffers", help="Keep replay and optimisers' moments, however large they are.")
    ] = False,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="DIR", help="Begin from what a saved study's runs learned.")
    ] = None,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the curves here for TensorBoard, as the study runs.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the work with the other processes of a TPU pod or of srun.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train and compare configurations over many seeds."""
    if distributed:
        import jax

        jax.distributed.initialize(shutdown_timeout_seconds=10)
    from jaxrl import api
    from jaxrl.cli import output, parsing

    options = {
        "seeds": seeds,
        "steps": steps,
        "episodes": episodes,
        "reports": reports,
        "objective": objective,
        "backend": backend,
        "out": out,
        "keep_buffers": keep_buffers or None,
        "start_from": start_from,
        "tensorboard": tensorboard,
        "cluster": cluster,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Interrupted")
        study = api.sweep(**parsing.study(agent, arguments or [], options))
    output.show_study(study, as_json)
    if not study.complete:
        raise typer.Exit(_INTERRUPTED)


@app.command()
def report(
    folders: Annotated[
        list[str],
        typer.Argument(metavar="DIR...", help="A saved study, which may still be running, or several to compare."),
    ],
    page: Annotated[
        str | None, typer.Option(metavar="FILE", help="[default: DIR/report.html, or benchmark.html]")
    ] = None,
    objective: Objective = None,
    as_json: Json = False,
) -> None:
    """Print a saved study's table, or the aggregates of several, and write it as a web page."""
    from jaxrl.cli import saved_studies

    saved_studies.report(folders, page, objective, as_json)


@app.command()
def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A saved study.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to write.")],
    batched: Annotated[bool, typer.Option("--batched", help="Take any number of observations at once.")] = False,
    as_json: Json = False,
) -> None:
    """Write the best policy, which jax.export.deserialize(bytes).call(obs) runs without jaxrl."""
    from jaxrl.cli import saved_studies

    saved_studies.export(folder, out, batched, as_json)


@app.command()
def rollout(
    env: Env,
    episodes: Annotated[float, _count("Episodes to record.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The CSV file to write.")],
    settings: Settings = None,
    policy: Annotated[str, typer.Option(metavar="optimal|random|expert|DIR", help="DIR is a saved study.")] = "optimal",
    noise: Annotated[float, typer.Option(metavar="P", help="The chance of a random action at each step.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="For the random numbers.")] = 0,
    as_json: Json = False,
) -> None:
    """Record episodes of a policy."""
    from jaxrl import api
    from jaxrl.cli import output, parsing
    from jaxrl.core.errors import InputError

    world, *others = api.environments(env, parsing.space(settings))
    if others:
        raise InputError("rollout records one environment, so each field takes one value.")
    trials = api.rollout(world, parsing.policy(policy), episodes=episodes, noise=noise, seed=seed)
    api.save_trials(world, trials, out)
    output.show(
        {"file": [out], "episodes": [trials.episodes], "steps": [len(trials.obs)], "return": [trials.returns.mean()]},
        as_json,
        wrap=False,
    )


@app.command()
def imitate(
    env: Env,
    demos: Demos,
    settings: Settings = None,
    expert: Annotated[
        str | None, typer.Option(metavar="optimal|expert|DIR", help="An expert to ask, for DAgger.")
    ] = None,
    seeds: Seeds = 1,
    as_json: Json = False,
) -> None:
    """Learn a policy from demonstrations."""
    from jaxrl import api
    from jaxrl.cli import output, parsing

    study = api.imitate(env, demos, parsing.space(settings), expert=expert and parsing.policy(expert), seeds=seeds)
    output.show_apprentices(study, as_json)


@app.command()
def irl(
    env: Env,
    demos: Demos,
    settings: Settings = None,
    method: Annotated[str, typer.Option(metavar="max-margin|projection|max-entropy")] = "max-margin",
    seeds: Seeds = 1,
    as_json: Json = False,
) -> None:
    """Learn the reward behind demonstrations."""
    from jaxrl import api
    from jaxrl.cli import output, parsing

    output.show_apprentices(api.irl(env, demos, parsing.space(settings), method=method, seeds=seeds), as_json)


@app.command()
def match(
    game: Game,
    players: Annotated[list[str], typer.Argument(metavar="PLAYER PLAYER...", help=_PLAYER)],
    games: Annotated[float, _count("Games for every two players, half in each seat.")] = 200,
    opening_moves: Annotated[int | None, _count("Random moves that begin each game.  [default: the game's]")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="For the random numbers.")] = 0,
    as_json: Json = False,
) -> None:
    """Let players meet in a game, and give their scores and Elo ratings."""
    from jaxrl import api
    from jaxrl.cli import output, playing

    contest, names = playing.game_and_players(game, players)
    output.show_overview(api.match(contest, names, games=games, opening_moves=opening_moves, seed=seed), as_json)


@app.command()
def play(
    game: Game,
    player: Annotated[list[str], typer.Argument(metavar="PLAYER", help=_PLAYER)],
    second: Annotated[bool, typer.Option("--second", help="Let your opponent move first.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="For the random numbers.")] = None,
) -> None:
    """Play a game yourself, against a built-in or a saved player."""
    from jaxrl.cli import playing

    playing.play(game, player, second, seed)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check each kind of kernel on this device against plain XLA, and time both."""
    from jaxrl.checker import doctor
    from jaxrl.cli import output

    findings = output.show_findings(doctor.versions(), doctor.findings(), as_json)
    if any(finding.failed for finding in findings):
        raise typer.Exit(1)


def main() -> None:
    from jaxrl.core.errors import InputError

    # At exit Python would search all of JAX's objects for cycles, which takes longer than a small sweep's training.
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Where in jaxrl a warning was raised means nothing to the user of a command.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # type: ignore[assignment]
    try:
        app(prog_name="jaxrl")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
