"""The contract for games: environments in which two players take turns, and what one wins the other loses."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core.display import Picture
from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.interface.environment import Environment


class Position(NamedTuple):
    """A state of a game, and the moves that its time limit still allows. A search must not count on any later ones."""

    state: Any
    moves_left: Array

    @classmethod
    def of(cls, game: "Game", state: Any, moves_made: ArrayLike = 0) -> "Position":
        return cls(state, game.time_limit - jnp.asarray(moves_made, jnp.int32))

    def after_move(self, successor: Any) -> "Position":
        return Position(successor, self.moves_left - 1)

    @property
    def is_out_of_time(self) -> Array:
        return self.moves_left <= 0


class Game(Environment):
    """The rules of a two-player zero-sum game.

    `step` pays the player who moved, and `observe` shows what the player to move may see, from that side. A player may
    move twice running. A game that reaches the time limit stands as it is, which is usually a draw. A class of your own
    need not inherit from this one: see docs/games.md.
    """

    @abc.abstractmethod
    def player(self, state: Any) -> Array:
        """Who is to move: 0 or 1."""

    @abc.abstractmethod
    def legal(self, state: Any) -> Array: ...

    def reward_to(self, player: ArrayLike, state: Any, reward: Array) -> Array:
        """What this player wins by a move from `state` that pays the mover `reward`."""
        return jnp.where(self.player(state) == player, reward, -reward)

    @property
    def moves(self) -> Discrete:
        """`action_space`, which for a game is discrete."""
        return discrete(self.action_space, "A game")

    @property
    def hides_information(self) -> bool | None:
        """Whether the player to move cannot see all that bears on the result. None leaves that to be found by play."""
        return None

    def starts(self) -> tuple[Any, Any] | None:
        """If `reset` is random: every first state, stacked, and their probabilities. Exact answers need them."""
        return None

    @property
    def is_too_large_to_solve(self) -> bool:
        """If so, no time is spent on finding that out."""
        return False

    @property
    def opening_moves(self) -> int:
        """The random moves with which a match varies its games, unless chance does."""
        return 2

    def heuristic(self, state: Any) -> Array:
        """What `minimax` takes an unfinished game to be worth to the player to move. It should be less than a win."""
        return jnp.zeros(())

    def features(self, state: Any) -> Array:
        """The numbers that `samuel` weighs, [feature], from the side of the player to move."""
        raise InputError(f"samuel needs a game with features(state), as checkers has. {self.class_name} has none.")

    def afterstate(self, state: Any) -> Array | None:
        """A vector for the position that a move leaves, without what chance then adds to it, such as the next roll."""
        return None

    @property
    def settling_moves(self) -> int:
        """How many moves further a search may look, to reach a state that `is_settled`."""
        return 0

    def is_settled(self, state: Any) -> Array:
        """Whether a state can be judged as it stands. One in the middle of a turn, or of an exchange, cannot."""
        return jnp.ones((), bool)

    def continuations(self, state: Any) -> Array:
        """The legal moves that a search must try in an unsettled state. It may skip other orders of the same moves."""
        return self.legal(state)

    def picture(self, state: Any) -> Picture:
        """What a person sees, who is the player to move."""
        return Picture(caption=str(jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), self.observe(state))))

    def move_names(self, state: Any) -> tuple[str, ...]:
        """What a person types for each action in this state."""
        return self.moves.labels
