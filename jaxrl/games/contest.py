"""A game together with who it is played against, and the two environments that come of that."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrl.core import changes, fields
from jaxrl.core.display import Picture
from jaxrl.core.draws import undrawn_fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Outcome
from jaxrl.core.structs import as_arrays, settings_html, struct
from jaxrl.games import inspection, players
from jaxrl.games.adapter import SimpleGame, as_game
from jaxrl.games.players import Entrant, Learned, Player, RandomPlayer
from jaxrl.games.tree import GameTree, Unsolvable, tree_of
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import cast_like
from jaxrl.interface.game import Game, Position
from jaxrl.interface.wrapper import Wrapper

# Against a copy of itself that never varied, a learner would meet few of the game's positions.
_NOISE_IN_SELF_PLAY = 0.1


class _OfGame(Wrapper):
    """It has the spaces and the limits of `game`."""

    game: Game
    has_mdp = False

    @property
    def inner(self) -> Environment:
        return self.game

    @property
    def discount(self) -> float:
        return self.game.discount

    @property
    def time_limit(self) -> int:
        return self.game.time_limit

    @property
    def return_bounds(self) -> tuple[float, float]:
        """What the opponent wins counts too, so they are symmetric."""
        largest = max(map(abs, self.game.return_bounds))
        return -largest, largest

    @property
    def class_name(self) -> str:
        return self.game.class_name


@struct
class Contest(_OfGame):
    """A game as `jaxrl.env` gives it: its `rules`, and who a learner meets.

    As an environment it is self-play, in which one agent makes every move. When the turn passes, the successor's
    utility is the other player's, so its weight in the `Transition` is −γ. The return is player 0's.
    """

    rules: Game | SimpleGame
    opponent: Entrant = fields.field(
        Entrant("random"),
        "The player against whom the return is measured.",
        fields.Converted(f"{', '.join(players.NAMES)}, or a saved study's folder", Entrant.of),
    )
    self_play: bool = fields.flag(True, "Learn by playing both sides. If false, learn against the opponent.")

    def __check_init__(self) -> None:
        if changing := changes.changing_fields(self.rules) or undrawn_fields(self.rules):
            raise InputError(f"A game's rules must be the same in every run and step. Give {changing[0]} one value.")

    @property
    def game(self) -> Game:  # type: ignore[override]
        return as_game(self.rules)

    def reset(self, key: Array) -> Any:
        return self.game.reset(key)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = self.game.step(key, state, action)
        score = self.game.reward_to(0, state, outcome.reward)
        return dataclasses.replace(outcome, score=score, passes_turn=self.player(outcome.state) != self.player(state))

    def observe(self, state: Any) -> Any:
        return self.game.observe(state)

    def legal(self, state: Any) -> Array:
        return self.game.legal(state)

    def player(self, state: Any) -> Array:
        return self.game.player(state)

    def picture(self, state: Any) -> Picture:
        """What the player to move sees. It prints as text, and draws itself in a notebook."""
        return self.game.picture(state)

    def _repr_html_(self) -> str:
        return self.picture(as_arrays(self.reset(jax.random.key(0))))._repr_html_() + settings_html(self)


class Seated(NamedTuple):
    """The state of `Versus`. The opponent's first moves come before any step, so the learner's first accounts for them.

    Attributes:
        seat: the learner's.
        moves: those of both players so far.
        reward, score, duration: of the moves that no step has accounted for yet. The score leaves out any that are past
            the time limit: in training a reply is finished, so that the learner's last observation is its own.
    """

    game_state: Any
    seat: Array
    moves: Array
    is_over: Array
    reward: Array
    score: Array
    duration: Array

    @classmethod
    def owing_nothing(cls, game_state: Any, seat: Array, moves: Array, is_over: Array) -> "Seated":
        return cls(game_state, seat, moves, is_over, jnp.zeros(()), jnp.zeros(()), jnp.int32(0))


def position_in(obs: Observation) -> Position:
    """For an agent that `sees_state`, in either environment."""
    if obs.state is None or obs.time_left is None:
        raise InputError(
            "This policy looks ahead by the game's rules, so it needs a state and not an observation. "
            "Use jaxrl.player(game, policy), or jaxrl.match."
        )
    if isinstance(obs.state, Seated):
        return Position(obs.state.game_state, obs.time_left - obs.state.duration)
    return Position(obs.state, obs.time_left)


@struct
class Versus(_OfGame):
    """A game as one player meets it. The seat is drawn for each episode, and a step includes the opponent's reply.

    A step's metrics are those of the learner's own move.

    Attributes:
        is_self_play: whether the opponent is to be the learner as it is at each update.
        is_for_scoring: whether a reply stops at the time limit, since no learner needs the observation after it.
        tree: the game's, if it has one and this environment scores a policy.
    """

    game: Game
    opponent: Player
    is_self_play: bool = fields.data(False, static=True)
    is_for_scoring: bool = fields.data(False, static=True)
    tree: GameTree | None = fields.data(None, static=True)

    @classmethod
    def of(cls, contest: Contest) -> "Versus":
        return cls(contest.game, contest.opponent.player_in(contest.game))

    def reset(self, key: Array) -> Seated:
        seat_key, start_key, reply_key = jax.random.split(key, 3)
        seat = jax.random.bernoulli(seat_key).astype(jnp.int32)
        first = Seated.owing_nothing(as_arrays(self.game.reset(start_key)), seat, jnp.int32(0), jnp.zeros((), bool))
        return self._after_reply(reply_key, first)

    def step(self, key: Array, state: Seated, action: Array) -> Outcome:
        move_key, reply_key = jax.random.split(key)
        outcome = self.game.step(move_key, state.game_state, action)
        moved = optax.tree.where(state.is_over, state, self._after_move(state, outcome))
        replied = self._after_reply(reply_key, moved)
        successor = Seated.owing_nothing(replied.game_state, replied.seat, replied.moves, replied.is_over)
        metrics = {name: jnp.where(state.is_over, jnp.nan, value) for name, value in (outcome.metrics or {}).items()}
        return Outcome(successor, replied.reward, replied.is_over, replied.score, replied.duration, metrics)

    def _after_move(self, state: Seated, outcome: Outcome) -> Seated:
        successor, reward, terminated = outcome
        to_learner = self.game.reward_to(state.seat, state.game_state, reward).astype(state.reward.dtype)
        return Seated(
            cast_like(state.game_state, successor, "step", "reset"),
            state.seat,
            moves=state.moves + 1,
            is_over=jnp.asarray(terminated, bool),
            reward=state.reward + to_learner,
            score=state.score + jnp.where(state.moves < self.time_limit, to_learner, 0),
            duration=state.duration + 1,
        )

    def _after_reply(self, key: Array, state: Seated) -> Seated:
        """A reply that goes on for as long as a whole game may ends the game."""

        def is_to_reply(carry: tuple[Seated, Array]) -> Array:
            state, _ = carry
            is_cut_short = self.is_for_scoring & (state.moves >= self.time_limit)
            return ~state.is_over & ~is_cut_short & (self.game.player(state.game_state) != state.seat)

        def reply(carry: tuple[Seated, Array]) -> tuple[Seated, Array]:
            state, moves = carry
            choice_key, move_key = jax.random.split(jax.random.fold_in(key, moves))
            action = self.opponent.move(choice_key, self.game, Position.of(self.game, state.game_state, state.moves))
            moved = self._after_move(state, self.game.step(move_key, state.game_state, action))
            # An illegal reply spoils the episode, as the learner's own would.
            score = jnp.where(self.game.legal(state.game_state)[action], moved.score, jnp.nan)
            is_endless = (not self.is_for_scoring) & (moves + 1 >= self.time_limit)
            return moved._replace(score=score, is_over=moved.is_over | is_endless), moves + 1

        return lax.while_loop(is_to_reply, reply, (state, jnp.int32(0)))[0]

    def observe(self, state: Seated) -> Any:
        return self.game.observe(state.game_state)

    def legal(self, state: Seated) -> Array:
        # If the opponent's first moves ended the game, the learner still takes a step, which does nothing.
        return self.game.legal(state.game_state) | state.is_over


def game_for(user: str, env: Environment) -> Game:
    """The game of an agent that learns by self-play alone."""
    if not isinstance(env, Contest):
        raise InputError(f"{user} needs a game for two players, such as tic-tac-toe, and {env.class_name} is not one.")
    if not env.self_play:
        raise InputError(f"{user} learns only by self-play. Leave self_play true.")
    return env.game


def training_environment(agent: Agent[Any], env: Environment) -> Environment:
    """The one in which this agent learns. Anything but a game stays as it is."""
    if not isinstance(env, Contest):
        return env
    if not env.self_play:
        return Versus.of(env)
    # With hidden information, the utility of what the other player sees is not minus that of this player's move.
    if agent.learns_both_sides and not inspection.hides_information(env.game):
        return env
    players.require_no_memory(agent)
    return Versus(env.game, RandomPlayer(), is_self_play=True)


def scoring_environment(agent: Agent[Any], contest: Contest) -> Versus:
    """It has the game's tree if the policy can be scored exactly."""
    try:
        tree = None if agent.has_memory else tree_of(contest.game)
    except Unsolvable:
        tree = None
    return dataclasses.replace(Versus.of(contest), is_for_scoring=True, tree=tree)


def facing(env: Environment, agent: Agent[Any], learned: Any) -> Environment:
    """The environment as it is for a learner in this state. Only self-play from one seat depends on that."""
    if isinstance(env, Versus) and env.is_self_play:
        return dataclasses.replace(env, opponent=Learned(agent, learned, _NOISE_IN_SELF_PLAY))
    return env


def is_self_play(env: Environment) -> bool:
    return isinstance(env, Contest) or (isinstance(env, Versus) and env.is_self_play)
