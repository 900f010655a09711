"""Those who can take a seat in a game: `random`, `minimax`, `perfect`, and any policy that has been learned."""

import abc
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical, Deterministic, as_distribution, as_table_row
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.spaces import conformed, have_same_meaning
from jaxrl.core.structs import struct
from jaxrl.games import inspection, minimax, solution
from jaxrl.games.observation_table import ObservationTable
from jaxrl.interface.adapters import as_agent
from jaxrl.interface.agent import Agent
from jaxrl.interface.game import Game, Position
from jaxrl.interface.policy import Policy

NAMES = "random", "minimax", "minimax:DEPTH", "perfect"
DEFAULT_DEPTH = 3
# The search tries every move, so each further one takes several times as long.
DEEPEST = 9
# Minimax prefers the nearer of two wins, and the further of two losses.
IMPATIENCE = 0.999
_NAME = re.compile(r"random|perfect|minimax(:(?P<depth>.*))?")


class Player(abc.ABC):
    """A pytree that chooses moves."""

    @abc.abstractmethod
    def weights(self, game: Game, position: Position) -> Array:
        """Its probability of each move, or any multiple of that, [action]."""

    def move(self, key: Array, game: Game, position: Position) -> Array:
        return Categorical(self.weights(game, position)).sample(key)


def evenly_among_best(values: Array) -> Array:
    return jnp.where(values == values.max(), 1.0, 0.0)


@struct
class RandomPlayer(Player):
    def weights(self, game: Game, position: Position) -> Array:
        return jnp.where(game.legal(position.state), 1.0, 0.0)


@struct
class _Heuristic:
    def __call__(self, game: Game, states: Any) -> Array:
        return jax.vmap(game.heuristic)(states)


@struct
class Minimax(Player):
    """Looks `depth` moves ahead, and then trusts the game's heuristic. It breaks ties at random."""

    depth: int = fields.static()

    def weights(self, game: Game, position: Position) -> Array:
        values = minimax.action_values(game, _Heuristic(), jax.random.key(0), position, self.depth, IMPATIENCE)
        return evenly_among_best(values)


@struct
class Perfect(Player):
    table: ObservationTable

    def weights(self, game: Game, position: Position) -> Array:
        return self.table(game.observe(position.state))


@struct
class Learned(Player):
    """An agent's policy. A deterministic one is mixed with a share `noise` of random moves."""

    agent: Agent[Any]
    learned: Any
    noise: float = fields.static(0.0)

    def weights(self, game: Game, position: Position) -> Array:
        legal = game.legal(position.state)
        value = conformed(game.observation_space, game.observe(position.state))
        obs = Observation(value, legal)
        if self.agent.sees_state:
            obs = Observation(value, legal, state=position.state, time_left=position.moves_left)
        distribution = as_distribution(Decision.of(self.agent.policy(self.learned, obs)).action)
        if not isinstance(distribution, Deterministic):
            return as_table_row(distribution)
        chosen = jax.nn.one_hot(distribution.mode, len(legal))
        return (1 - self.noise) * chosen + self.noise * legal / legal.sum() if self.noise else chosen


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text.lower()))


@struct
class Entrant:
    """A player as the user gave it, for whichever game: a name, and a `policy` if it is not a built-in one."""

    name: str = fields.data(static=True)
    policy: Policy | None = fields.data(None)

    @classmethod
    def of(cls, given: Any) -> "Entrant":
        if isinstance(given, Entrant):
            return given
        if isinstance(given, Policy):
            return cls(as_agent(given.agent).class_name, given)
        if not (isinstance(given, str) and (match := _NAME.fullmatch(given.lower()))):
            raise unknown("player", given, [*NAMES, "a saved study's folder"])
        depth = match["depth"]
        if depth is not None and not (depth.isdecimal() and 1 <= int(depth) <= DEEPEST):
            raise InputError(f"The depth of minimax must be a whole number from 1 to {DEEPEST}, not {depth!r}.")
        return cls(given.lower())

    def __str__(self) -> str:
        return self.name

    def player_in(self, game: Game) -> Player:
        if (policy := self.policy) is not None:
            spaces = (policy.observations, game.observation_space), (policy.actions, game.action_space)
            if not all(have_same_meaning(*pair) for pair in spaces):
                raise InputError(f"This {self.name} player learned another game than {game.class_name}.")
            require_no_memory(as_agent(policy.agent))
            return Learned(as_agent(policy.agent), policy.learned)
        if self.name == "random":
            return RandomPlayer()
        if self.name == "perfect":
            return Perfect(solution.solve(game).table)
        inspection.require_perfect_information(game, "minimax")
        inspection.require_no_chance(game, "minimax")
        return Minimax(int(self.name.partition(":")[2] or DEFAULT_DEPTH))


def require_no_memory(agent: Agent[Any]) -> None:
    if agent.has_memory:
        raise InputError(
            f"{agent.class_name} has memory here, so it cannot be an opponent, even its own. "
            "It can learn against another player, with self_play=false."
        )
