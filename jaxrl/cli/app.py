"""The commands. Each imports what it needs when it runs, so that help is instant."""

import sys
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
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FIELD=VALUES]...",
        help="slip=0.1 sets a field; slip=0,0.1 or slip=0:0.4:5 sweeps it. `jaxrl list NAME` shows the fields.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only a JSON list, with an object for each configuration.")]


def _count(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="N", help=meaning)


@app.command("list")
def list_(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="An agent or an environment.")] = None,
    as_json: Json = False,
) -> None:
    """List the agents and environments, or the fields of one."""
    from jaxrl.cli import catalogue, output

    output.show(catalogue.everything() if name is None else catalogue.fields_of(name), as_json)


@app.command()
def solve(
    env: Env,
    settings: Settings = None,
    method: Annotated[str, typer.Option(metavar="value-iteration|policy-iteration")] = "value-iteration",
    policy: Annotated[str | None, typer.Option(metavar="random", help="Evaluate this policy instead.")] = None,
    tolerance: Annotated[float, typer.Option(help="The largest error allowed in a utility.")] = 1e-9,
    as_json: Json = False,
) -> None:
    """Find the exact utilities and optimal policy."""
    from jaxrl import api
    from jaxrl.agents import given
    from jaxrl.cli import output, parsing
    from jaxrl.planning import iteration, solution

    space, (planner, tolerance) = parsing.space(settings), solution.planner_of(method, tolerance)
    envs = api.environments(env, space)
    problems = [(each, tolerance if policy is None else given.as_table(policy, each)) for each in envs]
    solutions = solution.plan_each(planner if policy is None else iteration.policy_evaluation, problems)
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
    env: Env,
    trials: Annotated[str, typer.Argument(metavar="TRIALS", help="A CSV file of episodes.")],
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Learn utilities from recorded trials."""
    from jaxrl import api
    from jaxrl.cli import output, parsing
    from jaxrl.core.spaces import discrete
    from jaxrl.study.space import Configuration, configurations

    space = parsing.space(settings)
    configs = configurations(Configuration(api.agent(agent), api.env(env)), space)
    discrete(configs[0].env.observation_space, "This command", "states")
    output.show_learned(space, [api.learn(config.agent, config.env, trials) for config in configs], as_json)


@app.command()
def sweep(
    agent: Agent,
    env: Env,
    settings: Settings = None,
    seeds: Annotated[float, _count("Runs of each configuration.")] = 16,
    steps: Annotated[float | None, _count("Environment steps for each run.")] = None,
    episodes: Annotated[float | None, _count("Episodes for each run, in place of --steps.")] = None,
    backend: Annotated[str, typer.Option(metavar="auto|xla|fused", help="fused is one GPU kernel.")] = "auto",
    as_json: Json = False,
) -> None:
    """Train and compare configurations over many seeds."""
    from jaxrl import api
    from jaxrl.cli import output, parsing

    study = api.sweep(agent, env, parsing.space(settings), seeds=seeds, steps=steps, episodes=episodes, backend=backend)
    output.show_study(study, as_json)


def main() -> None:
    from jaxrl.core.errors import InputError

    try:
        app(prog_name="jaxrl")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
