"""Tic-tac-toe learned by self-play, from a search's results, and scored against a random opponent."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl as rl

CELLS = np.arange(9).reshape(3, 3)
LINES = np.array([*CELLS, *CELLS.T, CELLS.diagonal(), CELLS[::-1].diagonal()])


@rl.struct
class TicTacToe:
    """The board is seen from the side to move, whose marks are 1. A step pays the player who moved."""

    discount: float = 1.0
    time_limit: int = 9

    observation_space = rl.Box(-1, 1, shape=9, dtype=np.int8)
    action_space = rl.Discrete(9)

    def reset(self, key):
        return jnp.zeros(9, jnp.int8)

    def legal(self, state):
        return state == 0

    def step(self, key, state, action):
        board = state.at[action].set(1)
        has_won = jnp.any(board[LINES].sum(axis=1) == 3)
        return -board, 1.0 * has_won, has_won | jnp.all(board != 0)

    def observe(self, state):
        return state


@rl.struct
class AgainstRandom(TicTacToe):
    def step(self, key, state, action):
        board, reward, is_over = super().step(key, state, action)
        reply = rl.Categorical(1.0 * (board == 0)).sample(key)
        after_reply, loss, ends_then = super().step(key, board, reply)
        return jnp.where(is_over, board, after_reply), jnp.where(is_over, reward, -loss), is_over | ends_then


@rl.struct
class Searcher(rl.Agent):
    """Searches two plies with its network's values at the leaves. The network learns what the search found."""

    learning_rate: float = 3e-3
    epsilon: float = 0.3
    game: object = None

    sees_state = True
    collection = rl.Rollouts(steps=1, environments=32)

    def prepare(self, env):
        return rl.agent(self, game=env)

    def init(self, key, env):
        network = rl.approximators.MLP(activation="relu").init(key, env.observation_space, env.action_space.size)
        return rl.OptimiserState.start(network)

    def negamax(self, network, key, position, plies):
        """The value of each move to the player who makes it."""

        def value_of_move(action):
            successor, reward, is_over = self.game.step(key, position, action)
            return reward - jnp.where(is_over, 0, self.negamax(network, key, successor, plies - 1).max())

        values = jax.vmap(value_of_move)(jnp.arange(9)) if plies else jnp.tanh(network(self.game.observe(position)))
        return rl.rules.masked(values, self.game.legal(position))

    def act(self, key, state, obs):
        values = self.negamax(state.parameters, key, obs.state, plies=2)
        action = rl.rules.epsilon_greedy(values, self.epsilon).sample(key)
        return rl.Decision(action, extras=jnp.where(obs.legal, values, 0))

    def update(self, key, state, step):
        def loss(network):
            errors = jnp.tanh(network.on_batch(step.obs.value[0])) - step.extras[0]
            return jnp.mean(errors**2, where=step.obs.legal[0])

        return state.step(jax.grad(loss)(state.parameters), self.learning_rate)

    def policy(self, state, obs):
        return rl.rules.greedy_action(state.parameters(obs.value), obs.legal)
