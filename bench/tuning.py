"""What successive halving and population-based training find, beside full sweeps."""

from collections.abc import Iterator

import jaxrl as rl
from bench.timing import Row
from jaxrl.study.space import SearchSpace

_SEEDS = 8
_STEPS = 20_480
_GRID = rl.grid(
    {
        "learning_rate": [3e-5, 3e-4, 3e-3, 3e-2],
        "clip": [0.02, 0.05, 0.2, 0.5],
        "entropy_bonus": [0.0, 0.03, 0.3, 1.0],
    }
)
_SAMPLED_RANGES = {
    "learning_rate": rl.Range(1e-5, 1e-1, log=True),
    "trace_decay": rl.Range(0, 1),
    "discount": rl.Range(0.8, 1),
    "clip": rl.Range(0.02, 0.8, log=True),
}


def _halving_row(name: str, space: SearchSpace) -> Row:
    full = rl.sweep("ppo", "cartpole", space, seeds=_SEEDS, steps=_STEPS, progress=False)
    halved = rl.successive_halving("ppo", "cartpole", space, seeds=_SEEDS, steps=_STEPS, progress=False)
    table = full.table()
    winner = table.iloc[full.rows_with(halved.best().settings)[0]]
    full_steps = int(full.finals["steps"].sum())
    rank = 1 + (table["return"] > winner["return"]).sum()
    check = (
        f"{halved.steps / full_steps:.1%} of the steps; the winner is {'tied' if winner['tied'] else 'NOT tied'} with "
        f"the best, as {table['tied'].sum()} rows are; rank {rank}, {winner['return']:.0f} and "
        f"{table['return'].max():.0f}, median row {table['return'].median():.0f}; "
        f"{halved.best_return()[0]:.0f} on fresh seeds and {full.best_return()[0]:.0f} held out"
    )
    work = f"Successive halving of PPO on cartpole, {name}"
    # A row's ratio is of rates, so this counts what a fixed number of steps buys.
    unit = "configurations per M steps"
    rates = [len(table) / (steps / 1e6) for steps in (halved.steps, full_steps)]
    return Row(work, full.scores.size, unit, rates[0], "the full sweep", rates[1], check)


def halving() -> Iterator[Row]:
    yield _halving_row("a grid of 64", _GRID)
    yield _halving_row("a sample of 64", rl.sample(_SAMPLED_RANGES, 64))


def _population_row(agent: str, env: str, ranges: dict[str, rl.Range], members: int, seeds: int, steps: int) -> Row:
    """The same first members train without selection, and both winners are scored on the same fresh seeds."""
    tuned = rl.population_based_training(
        agent, env, ranges, population=members, seeds=seeds, steps=steps, fresh_seeds=4 * seeds, progress=False
    )
    fixed = rl.sweep(agent, env, rl.sample(ranges, members), seeds=seeds, steps=steps, progress=False)
    assert tuned.fresh is not None
    settings = {name: [value] for name, value in fixed.best().settings.items()}
    again = rl.sweep(agent, env, settings, seeds=tuned.fresh.run_options.seeds, steps=steps, progress=False)
    ours, theirs = tuned.fresh.table().iloc[0], again.table().iloc[0]
    intervals = " and ".join(f"{row['return_low']:.3g} to {row['return_high']:.3g}" for row in (ours, theirs))
    check = f"on fresh seeds, {intervals}; mean member {tuned.study.scores.mean():.3g} and {fixed.scores.mean():.3g}"
    work = f"Population-based training of {agent} on {env}"
    return Row(work, members * seeds, "return", ours["return"], "its best first member", theirs["return"], check)


def population() -> Iterator[Row]:
    yield _population_row("ppo", "cartpole", _SAMPLED_RANGES, members=16, seeds=_SEEDS, steps=_STEPS)
    ranges = {"learning_rate": rl.Range(0.001, 1, log=True), "epsilon": rl.Range(0, 1)}
    yield _population_row("q-learning", "4x3", ranges, members=16, seeds=64, steps=20_000)
