"""A round robin: every two players meet, in both seats."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxrl.core import display
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.resources import usable_cores
from jaxrl.core.structs import as_arrays
from jaxrl.games import inspection, ratings
from jaxrl.games.players import Player, RandomPlayer
from jaxrl.interface.episodes import cast_like
from jaxrl.interface.game import Game, Position

if TYPE_CHECKING:
    import pandas as pd

MOST_GAMES = 10**6
MOST_PLAYERS = 32
_GAMES_AT_ONCE = 128
_ROUNDING = 4 * np.finfo(np.float32).eps


def without_rounding(result: Any, paid: Any) -> np.ndarray:
    """A game whose rewards cancel but for rounding is a draw. `paid` is the sum of their sizes."""
    return np.where(np.abs(result) <= _ROUNDING * paid, 0.0, result)


class _Progress(NamedTuple):
    """Of one game.

    Attributes:
        result: to player 0.
        paid: the sum of the rewards' sizes.
        offender: the seat that made an illegal move, or −1.
    """

    state: Any
    moves: Array
    result: Array
    paid: Array
    has_ended: Array
    offender: Array


@jax.jit
def _begin(game: Game, keys: Array) -> _Progress:
    def begin(key: Array) -> _Progress:
        zero = jnp.zeros(())
        return as_arrays(_Progress(game.reset(key), jnp.int32(0), zero, zero, jnp.zeros((), bool), jnp.int32(-1)))

    return jax.vmap(begin)(keys)


@jax.jit
def _play_turns(game: Game, player: Player, keys: Array, games: _Progress, seat: Array, until: Array) -> _Progress:
    """`player` moves in each game for as long as `seat` is to move, or either if that is −1, up to move `until`."""

    def is_to_move(progress: _Progress) -> Array:
        has_turn = (seat < 0) | (game.player(progress.state) == seat)
        return has_turn & ~progress.has_ended & (progress.moves < until)

    def move(key: Array, before: _Progress) -> _Progress:
        choice_key, step_key = jax.random.split(jax.random.fold_in(key, before.moves))
        weights = player.weights(game, Position.of(game, before.state, before.moves))
        action = Categorical(weights).sample(choice_key)
        is_legal = game.legal(before.state)[action] & (weights[action] > 0)
        state, reward, terminated = game.step(step_key, before.state, action)
        mover = jnp.asarray(game.player(before.state), jnp.int32)
        after = _Progress(
            cast_like(before.state, state, "step", "reset"),
            moves=before.moves + 1,
            result=before.result + game.reward_to(0, before.state, reward).astype(before.result.dtype),
            paid=before.paid + jnp.abs(reward).astype(before.paid.dtype),
            has_ended=jnp.asarray(terminated, bool) | ~is_legal,
            offender=jnp.where(is_legal, before.offender, mover),
        )
        return optax.tree.where(is_to_move(before), after, before)

    return lax.while_loop(
        lambda games: jax.vmap(is_to_move)(games).any(), functools.partial(jax.vmap(move), keys), games
    )


def _play(game: Game, seated: Mapping[str, Player], opening_moves: int, keys: Array) -> _Progress:
    """Each player has one compiled program, whoever it meets and in whichever seat."""
    start_keys, move_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    limit = np.int32(game.time_limit)
    games = _begin(game, start_keys)
    if opening_moves:
        games = _play_turns(game, RandomPlayer(), move_keys, games, np.int32(-1), np.minimum(limit, opening_moves))
        if np.all(np.asarray(games.has_ended) | (opening_moves >= limit)):
            raise InputError(f"The games end within their {opening_moves} random moves. Give fewer opening_moves.")
    while not np.all(np.asarray(games.has_ended) | (np.asarray(games.moves) >= limit)):
        moves_before = int(games.moves.sum())
        for seat, player in enumerate(seated.values()):
            games = _play_turns(game, player, move_keys, games, np.int32(seat), limit)
        if games.moves.sum() == moves_before:
            raise InputError(f"In {game.class_name}, player() must give 0 or 1.")
    for seat, name in enumerate(seated):
        if np.any(games.offender == seat):
            raise InputError(f"{name} made an illegal move, or had none to make. Has its training diverged?")
    return jax.device_get(games._replace(state=None))


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """The results of a round robin.

    Attributes:
        results: for each two players, by their places in `players`, what the first of them won, [seat, opening].
        cut_short: the games that reached the time limit, and count as they stood.
    """

    players: tuple[str, ...]
    results: dict[tuple[int, int], np.ndarray]
    opening_moves: int
    cut_short: int
    largest_result: float

    def _results_of(self, player: int) -> np.ndarray:
        """[opponent, seat, opening]"""
        with_player = (pair for pair in self.results if player in pair)
        return np.array([self.results[pair] if pair[0] == player else -self.results[pair] for pair in with_player])

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The columns of the table, each with a value for every player."""
        from scipy import stats

        pair_scores = {pair: (1 + np.sign(results)).mean(axis=0) / 2 for pair, results in self.results.items()}
        results = np.array(list(map(self._results_of, range(len(self.players)))))
        means = results.mean(axis=(1, 2, 3))
        by_opening = results.mean(axis=(1, 2))
        openings = by_opening.shape[1]
        spread = by_opening.std(axis=1, ddof=min(1, openings - 1))
        # Results that all agree say nothing of how far off they may be.
        margins = np.where(spread > 0, stats.t.ppf(0.975, openings - 1) * spread / openings**0.5, np.nan)
        return {
            "player": list(self.players),
            "games": np.full(len(self.players), results[0].size),
            "wins": np.sum(results > 0, axis=(1, 2, 3)),
            "draws": np.sum(results == 0, axis=(1, 2, 3)),
            "losses": np.sum(results < 0, axis=(1, 2, 3)),
            **ratings.columns(pair_scores, len(self.players)),
            "mean_result": means,
            "mean_result_low": np.maximum(means - margins, -self.largest_result),
            "mean_result_high": np.minimum(means + margins, self.largest_result),
        }

    def table(self) -> "pd.DataFrame":
        """A row for each player, with `score`, `elo` and `mean_result` and their intervals."""
        import pandas as pd

        return pd.DataFrame(self.summary)

    @property
    def _has_stakes(self) -> bool:
        return any(not np.isin(results, (-1, 0, 1)).all() for results in self.results.values())

    @property
    def overview(self) -> dict[str, Any]:
        """The table as people read it."""
        summary = self.summary
        columns = {name: summary[name] for name in ("player", "wins", "draws", "losses")}
        styles = {"score": ".3f", "elo": ".0f"} | ({"mean_result": ".3f"} if self._has_stakes else {})
        for name, style in styles.items():
            rows = zip(summary[name], summary[f"{name}_low"], summary[f"{name}_high"], strict=True)
            columns[name] = [f"{value:{style}} ({low:{style}} to {high:{style}})" for value, low, high in rows]
        return columns

    @property
    def notes(self) -> list[str]:
        games = next(iter(self.results.values())).size
        opening = f", after {display.counted(self.opening_moves, 'random move')}" if self.opening_moves else ""
        notes = [f"Every two players met in {games:,} games, half in each seat{opening}. Intervals are 95%."]
        if self._has_stakes:
            notes.append("score and elo count only who won. mean_result counts how much, which is what the game pays.")
        if self.cut_short:
            notes.append(f"{display.counted(self.cut_short, 'game')} reached the time limit.")
        return notes

    def __repr__(self) -> str:
        return self.table().to_string(index=False)

    def _repr_html_(self) -> str:
        return display.table(self.overview, self.notes)


def round_robin(key: Array, game: Game, players: Mapping[str, Player], games: int, opening_moves: int | None) -> Match:
    """Two games, one in each seat, share an opening and their luck. So an odd number of `games` is rounded up."""
    if opening_moves is None:
        is_varied = inspection.has_random_steps(game) or inspection.hides_information(game)
        opening_moves = 0 if is_varied else game.opening_moves
    largest_result = max(map(abs, game.return_bounds))
    game = as_arrays(game)
    players = {name: as_arrays(player) for name, player in players.items()}
    names = list(players)
    openings = -(-games // 2)
    blocks = -(-openings // _GAMES_AT_ONCE)
    pairs = list(itertools.combinations(range(len(names)), 2))

    def play_block(task: tuple[int, int, int]) -> _Progress:
        number, seat, block = task
        keys = jax.random.split(jax.random.fold_in(key, number * blocks + block), -(-openings // blocks))
        order = pairs[number][::-1] if seat else pairs[number]
        return _play(game, {names[place]: players[names[place]] for place in order}, opening_moves, keys)

    with ThreadPoolExecutor(usable_cores()) as pool:
        played = list(pool.map(play_block, np.ndindex(len(pairs), 2, blocks)))
    outcome = jax.tree.map(lambda *parts: np.reshape(parts, (len(pairs), 2, -1))[..., :openings], *played)
    results = without_rounding(outcome.result.astype(float), outcome.paid) * np.array([[1], [-1]]) + 0.0
    by_pair = dict(zip(pairs, results, strict=True))
    return Match(tuple(names), by_pair, opening_moves, int(np.sum(~outcome.has_ended)), largest_result)
