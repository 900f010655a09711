"""Playing games: matches between players, and single moves."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxrl.api.arguments import checked_game, key_of, loaded_player
from jaxrl.core.errors import InputError
from jaxrl.core.fields import Number
from jaxrl.core.structs import as_arrays
from jaxrl.engine import identity
from jaxrl.engine.budget import count_of
from jaxrl.games import matches
from jaxrl.games.matches import Match
from jaxrl.games.players import Entrant, Player
from jaxrl.interface.game import Game, Position
from jaxrl.registry.names import EnvironmentArgument


def match(
    game: EnvironmentArgument,
    players: Sequence[Any] | Mapping[str, Any],
    *,
    games: float = 200,
    opening_moves: int | None = None,
    seed: int = 0,
) -> Match:
    """Let every two players meet, in both seats, and give scores and Elo ratings with their intervals.

    Args:
        game: a name or an environment.
        players: a list, or a dict by name. Each is "random", "minimax", "minimax:DEPTH", "perfect", a study or its
            folder (for its best run), a run, or a policy.
        games: for each two players, rounded up to an even number.
        opening_moves: the random moves that begin each game. By default the game's own number, or 0 if it has chance.
        seed: of the openings, the luck and the players' random choices.
    """
    rules = checked_game(game)
    if isinstance(players, str) or not 2 <= len(players) <= matches.MOST_PLAYERS:
        raise InputError(f"A match needs from 2 to {matches.MOST_PLAYERS} players.")
    count = count_of("games", games, matches.MOST_GAMES)
    if opening_moves is not None:
        opening_moves = Number(0, whole=True).accept("opening_moves", opening_moves)
    given = list(players.values() if isinstance(players, Mapping) else players)
    loaded = [Entrant.of(loaded_player(each, rules)) for each in given]
    names = list(map(str, players)) if isinstance(players, Mapping) else list(map(_name, given, loaded))
    names = [f"{name} #{place + 1}" if names.count(name) > 1 else name for place, name in enumerate(names)]
    seated = {name: _seated(each, rules) for name, each in zip(names, loaded, strict=True)}
    return matches.round_robin(key_of(seed), rules, seated, count, opening_moves)


def _seated(entrant: Entrant, game: Game) -> Player:
    """A user's agent is traced again, in case it has changed since it was compiled."""
    seated = entrant.player_in(game)
    identity.of_player(seated, game)
    return seated


def _name(given: Any, entrant: Entrant) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else entrant.name


def player(game: EnvironmentArgument, who: Any) -> Callable[..., Array]:
    """A function from a key and a state of the game to a move.

    Its third argument, if given, is the number of moves made so far. A search then stops at the time limit.

    Args:
        game: a name or an environment.
        who: any player that `match` takes.
    """
    rules = checked_game(game)
    seated = _seated(Entrant.of(loaded_player(who, rules)), rules)
    return jax.tree_util.Partial(_move, *as_arrays((seated, rules)))


@jax.jit
def _move(player: Player, game: Game, key: Array, state: Any, moves_made: int = 0) -> Array:
    return player.move(key, game, Position.of(game, state, moves_made))
