"""What is checked of a game, beyond what is checked of any environment."""

from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.structs import as_arrays
from jaxrl.games import inspection
from jaxrl.interface.game import Game

_RESETS = 4000


def check_game(game: Game) -> None:
    states = inspection.random_steps(game).extras
    if not jax.vmap(game.legal)(states).any(axis=1).all():
        raise InputError(
            "legal() allowed no action in a state that is not terminal. End the game there, or add a pass."
        )
    players = set(np.unique(jax.vmap(game.player)(states)).tolist())
    if not players <= {0, 1}:
        raise InputError(f"player() must give 0 or 1, and gave {sorted(players)}.")
    if game.hides_information is False and inspection.is_seen_to_hide(game):
        raise InputError(
            "hides_information is false, but one move had different results in two states that look alike. "
            "Let observe() show all that bears on the result, or set it true."
        )
    if (starts := game.starts()) is not None:
        _check_starts(game, *starts)


def _check_starts(game: Game, listed: Any, probabilities: Any) -> None:
    drawn = jax.vmap(lambda key: as_arrays(game.reset(key)))(jax.random.split(jax.random.key(0), _RESETS))
    shares: dict[tuple[float, ...], float] = {}
    for states, weights in (listed, probabilities), (drawn, np.full(_RESETS, -1 / _RESETS)):
        rows = np.column_stack([np.reshape(leaf, (len(weights), -1)) for leaf in jax.tree.leaves(states)])
        for row, weight in zip(map(tuple, rows.tolist()), weights, strict=True):
            shares[row] = shares.get(row, 0) + weight
    # Six standard errors of the most variable share.
    if max(map(abs, shares.values())) > 3 / _RESETS**0.5 or not np.isclose(np.sum(probabilities), 1):
        raise InputError("starts() must list the states that reset() gives, with their probabilities, and does not.")
