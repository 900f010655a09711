"""The commands for games: reading their arguments, and a game against a person at the terminal."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl import api
from jaxrl.api.arguments import checked_game
from jaxrl.cli import parsing
from jaxrl.core.errors import InputError
from jaxrl.core.structs import as_arrays
from jaxrl.games import inspection
from jaxrl.games.matches import without_rounding
from jaxrl.interface.game import Game


def game_and_players(name: str, arguments: list[str]) -> tuple[Any, list[str]]:
    """From GAME, and arguments that are players or settings such as size=5."""
    settings = [each for each in arguments if "=" in each and not os.path.exists(each)]
    game, *others = api.environments(name, parsing.space(settings))
    if others:
        raise InputError("This command plays one game, so each field takes one value.")
    return game, [each for each in arguments if each not in settings]


def _ask(moves: dict[str, int]) -> int | None:
    """One of the legal moves, or None if the person has left."""
    by_spelling = {name.lower().replace(" ", ""): action for name, action in moves.items()}
    while True:
        try:
            typed = input(f"Your move ({', '.join(moves)}): ").strip()
        except EOFError:
            return None
        spelling = typed.lower().replace(" ", "")
        if spelling in by_spelling:
            return by_spelling[spelling]
        if spelling in ("q", "quit"):
            return None
        print(f"{typed!r} is not a legal move. Try again, or type quit.")


def _result(game: Game, opponent: Callable[..., Array], seat: int, key: Array) -> float | None:
    """What the person won, or None if they left."""
    step = jax.jit(game.step)
    start_key, key = jax.random.split(key)
    state = as_arrays(game.reset(start_key))
    rewards = []
    for moves_made in range(game.time_limit):
        key, move_key, step_key = jax.random.split(key, 3)
        names = game.move_names(state)
        is_own_turn = game.player(state) == seat
        if is_own_turn:
            print(f"\n{game.picture(state)}")
            action = _ask({names[each]: each for each in np.flatnonzero(game.legal(state)).tolist()})
            if action is None:
                return None
        else:
            action = int(opponent(move_key, state, moves_made))
            print(f"Your opponent plays {names[action]}.")
        state, reward, terminated = step(step_key, state, np.int32(action))
        rewards.append(float(reward if is_own_turn else -reward))
        if terminated:
            break
    if not inspection.hides_information(game):
        print(f"\n{game.picture(state).board}")
    return float(without_rounding(sum(rewards), sum(map(abs, rewards))))


def play(name: str, arguments: list[str], moves_second: bool, seed: int | None) -> None:
    contest, players = game_and_players(name, arguments)
    if len(players) != 1:
        raise InputError(f"Give one player to play against, as in: jaxrl play {name} random")
    key = jax.random.key(np.random.default_rng(seed).integers(2**31))
    result = _result(checked_game(contest), api.player(contest, players[0]), int(moves_second), key)
    if result is None:
        print("\nYou left the game.")
    elif result == 0:
        print("It is a draw.")
    else:
        amount = "" if abs(result) == 1 else f" {abs(result):g}"
        print(f"You {'win' if result > 0 else 'lose'}{amount}.")
