"""Games as a user writes them, with known answers."""

import jax
import jax.numpy as jnp

import jaxrl as rl


@rl.struct
class Nim:
    """Take 1 to 3 stones, and win by taking the last. A multiple of 4 is lost."""

    stones: int = 10

    discount = 1.0
    time_limit = 20
    observation_space = rl.Discrete(21)
    action_space = rl.Discrete(3)

    def reset(self, key):
        return self.stones, 0

    def player(self, state):
        return state[1]

    def legal(self, state):
        return jnp.arange(1, 4) <= state[0]

    def step(self, key, state, action):
        left = state[0] - action - 1
        return (left, 1 - state[1]), jnp.where(left == 0, 1.0, 0.0), left == 0

    def observe(self, state):
        return state[0]

    def features(self, state):
        return jax.nn.one_hot(state[0] % 4, 4)


@rl.struct
class Pennies:
    """Player 1 guesses player 0's hidden coin, and a right guess wins 3 for heads or 1 for tails. The value is −¾."""

    discount = 1.0
    time_limit = 2
    observation_space = rl.Discrete(2)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return 0, 0

    def player(self, state):
        return state[0]

    def legal(self, state):
        return jnp.ones(2, bool)

    def step(self, key, state, action):
        player, coin = state
        return (1, action), jnp.where((player == 1) & (action == coin), 3.0 - 2 * coin, 0.0), player == 1

    def observe(self, state):
        return state[0]


@rl.struct
class Gamble(Pennies):
    """One move, which wins ½ for certain, or else 3 with the chance 1 in 3 and −3 otherwise."""

    def step(self, key, state, action):
        return state, jnp.where(action == 1, 0.5, jnp.where(jax.random.uniform(key) < 1 / 3, 3.0, -3.0)), True


@rl.struct
class Endless(Pennies):
    """Move n pays the mover n, and only the time limit ends it."""

    time_limit = 3

    def step(self, key, state, action):
        player, moves = state
        return (1 - player, moves + 1), moves + 1.0, False
