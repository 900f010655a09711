"""Times jaxrl beside its baselines on the device that is here, and prints a Markdown table."""

import argparse
import functools
from collections.abc import Callable, Iterator

from bench import (
    against_rejax,
    bandits,
    commands,
    deep,
    game_rules,
    game_speed,
    inverse,
    learning,
    limits,
    planning,
    scaling,
    self_play,
    small,
    studies,
    tabular,
    tasks,
    tuning,
)
from bench.timing import Row, machine

SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "q-learning": small.q_learning,
    "numba-q-learning": tabular.q_learning,
    "numba-td": tabular.td,
    "numba-active-adp": tabular.active_adp,
    "numba-dyna-q": tabular.dyna_q,
    "numba-prioritised-sweeping": tabular.prioritised_sweeping,
    "numba-tiled-sarsa": tabular.tiled_sarsa,
    "cartpole": small.cartpole,
    "reinforce": small.reinforce,
    "taxi": small.taxi,
    "dyna-q": small.dyna_q,
    "ppo": functools.partial(deep.speed, "ppo"),
    "dqn": functools.partial(deep.speed, "dqn"),
    **{name: functools.partial(against_rejax.speed, name) for name in ("sac", "td3", "pqn")},
    **{f"{name}-curves": functools.partial(against_rejax.curves, name) for name in ("sac", "td3", "pqn")},
    "compilation": deep.compilation,
    "curves": deep.curves,
    "planning": planning.value_iteration,
    "irl": inverse.many_problems,
    "bandits": bandits.regret,
    "defaults": learning.defaults,
    "control": tasks.control,
    "cartpole-curves": tasks.cartpole,
    "memory": tasks.memory,
    "pixels": tasks.pixels,
    "robots": tasks.robots,
    "driving": tasks.driving,
    "connect-four": game_speed.connect_four,
    "checkers": game_speed.checkers,
    "search": game_speed.search,
    "cfr": game_speed.cfr,
    "move-counts": game_rules.counts,
    "backgammon-rules": game_rules.backgammon_plays,
    "td-gammon": self_play.td_gammon,
    "samuel": self_play.samuel,
    "alphazero-tic-tac-toe": self_play.tic_tac_toe,
    "alphazero-connect-four": self_play.connect_four,
    "alphazero-go": self_play.go,
    "precision": learning.precision,
    "halving": tuning.halving,
    "population": tuning.population,
    "overheads": studies.overheads,
    "large-table": studies.large_table,
    "tenfold": scaling.tenfold,
    "many-groups": limits.many_groups,
    "large-curve": limits.large_curve,
    "cold-start": commands.cold_start,
}


def _figure(value: float | None, suffix: str) -> str:
    return "" if value is None else (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") + suffix


def _line(row: Row) -> str:
    ours, theirs = (_figure(value, f" {row.unit}") for value in (row.ours, row.theirs))
    cells = (
        row.work,
        f"{row.runs:,}" if row.runs else "",
        ours,
        row.baseline,
        theirs,
        _figure(row.ratio, "×"),
        row.check,
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    names = parser.parse_args().suites or list(SUITES)
    if strangers := set(names) - set(SUITES):
        parser.error(f"no suite is called {', '.join(strangers)}")
    print(f"{machine()}\n")
    print("| Work | Runs | jaxrl | Baseline | Theirs | Ratio | Check: ours and theirs |\n|---|--:|--:|---|--:|--:|---|")
    for name in names:
        try:
            for row in SUITES[name]():
                print(_line(row), flush=True)
        except ModuleNotFoundError as missing:
            print(f"| {name}: not run, since {missing.name} is not installed | | | | | | |")


main()
