"""Adapting a user's own class to the contract for games."""

from typing import Any, Protocol, cast

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core.display import Picture
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Outcome
from jaxrl.core.spaces import described
from jaxrl.core.structs import struct
from jaxrl.core.user_code import is_ours
from jaxrl.interface.adapters import AdaptedEnvironment, SimpleEnvironment, has_method
from jaxrl.interface.game import Game


class SimpleGame(SimpleEnvironment, Protocol):
    """It may also have any other member of `Game`."""

    def player(self, state: Any, /) -> ArrayLike: ...

    def legal(self, state: Any, /) -> ArrayLike: ...


def as_game(rules: Game | SimpleGame) -> Game:
    return rules if isinstance(rules, Game) and is_ours(type(rules)) else AdaptedGame(rules)


@struct
class AdaptedGame(AdaptedEnvironment, Game):
    env: SimpleGame

    def _own_or_default(self, name: str) -> Any:
        return getattr(self.env, name) if hasattr(self.env, name) else getattr(super(), name)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = super().step(key, state, action)
        for name in "score", "duration", "passes_turn":
            if getattr(outcome, name) is not None:
                raise InputError(
                    f"A game's step() cannot give {name}. Its reward is the result, each move takes one step, "
                    "and player() says who moves next."
                )
        return outcome

    def player(self, state: Any) -> Array:
        player = jnp.asarray(self.env.player(state))
        if player.shape != () or jnp.issubdtype(player.dtype, jnp.floating):
            raise InputError(f"player() must give one integer, 0 or 1, not {described(player)}.")
        return player.astype(jnp.int32)

    def legal(self, state: Any) -> Array:
        return cast(Array, super().legal(state))

    @property
    def hides_information(self) -> bool | None:
        return self._own_or_default("hides_information")

    @property
    def is_too_large_to_solve(self) -> bool:
        return self._own_or_default("is_too_large_to_solve")

    @property
    def opening_moves(self) -> int:
        return self._own_or_default("opening_moves")

    @property
    def settling_moves(self) -> int:
        return self._own_or_default("settling_moves")

    def _method(self, name: str) -> Any:
        return getattr(self.env if has_method(self.env, name) else super(), name)

    def starts(self) -> tuple[Any, Any] | None:
        return self._method("starts")()

    def heuristic(self, state: Any) -> Array:
        return jnp.asarray(self._method("heuristic")(state), float)

    def features(self, state: Any) -> Array:
        return jnp.asarray(self._method("features")(state), float)

    def afterstate(self, state: Any) -> Array | None:
        return self._method("afterstate")(state)

    def is_settled(self, state: Any) -> Array:
        return self._method("is_settled")(state)

    def continuations(self, state: Any) -> Array:
        return self._method("continuations")(state)

    def picture(self, state: Any) -> Picture:
        picture = self._method("picture")(state)
        return picture if isinstance(picture, Picture) else Picture(caption=str(picture))

    def move_names(self, state: Any) -> tuple[str, ...]:
        return self._method("move_names")(state)
