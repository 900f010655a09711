"""Small environments and agents, written as a user would write them."""

import jax
import jax.numpy as jnp

import jaxrl as rl


@rl.struct
class Forever:
    """One state that pays on every step."""

    reward: float = 1.0
    discount: float = 0.9
    time_limit: int = 5

    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, self.reward, False

    def observe(self, state):
        return state


@rl.struct
class Counter:
    """Counts up from 0, and terminates on reaching `end`."""

    end: int = 4
    discount: float = 0.5
    time_limit: int = 100

    observation_space = rl.Discrete(8)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state + 1, 1.0, state + 1 >= self.end

    def observe(self, state):
        return state


@rl.struct
class Bandit:
    noise: float = 1.0
    discount: float = 1.0
    time_limit: int = 10

    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(5)

    def reset(self, key):
        return {"pulls": 0}

    def step(self, key, state, action):
        reward = jnp.array([0.1, 0.5, 0.2, 0.9, 0.3])[action] + self.noise * jax.random.normal(key)
        return {"pulls": state["pulls"] + 1}, reward, False

    def observe(self, state):
        return jnp.zeros((), int)


@rl.struct
class UpperConfidence:
    bonus: float = 1.0

    def init(self, key, env):
        return jnp.zeros(env.action_space.size), jnp.ones(env.action_space.size)

    def act(self, key, state, obs):
        totals, counts = state
        jitter = 0.01 * jax.random.uniform(key, totals.shape)
        return jnp.argmax(totals / counts + self.bonus * jnp.sqrt(jnp.log(counts.sum()) / counts) + jitter)

    def update(self, key, state, step):
        totals, counts = state
        return totals.at[step.action].add(step.reward), counts.at[step.action].add(1)

    def policy(self, state, obs):
        return jnp.argmax(state[0] / state[1])


@rl.struct
class Auditor:
    """Counts, in `Counter`: steps, steps whose successor is not obs + 1, terminations and truncations."""

    collects: tuple = rl.static(())
    action: int = 0

    def init(self, key, env):
        return jnp.zeros(4, int)

    def act(self, key, state, obs):
        return self.action

    def update(self, key, state, step):
        events = [step.obs >= 0, step.next_obs != step.obs + 1, step.terminated, step.truncated]
        return state + jnp.stack([jnp.sum(event) for event in events])

    def policy(self, state, obs):
        return self.action


@rl.struct
class Model:
    """An environment that is only its model, for the planner."""

    model: rl.MDP

    reset = step = observe = discount = time_limit = None

    @property
    def observation_space(self):
        return rl.Discrete(self.model.successors.shape[0])

    @property
    def action_space(self):
        return rl.Discrete(self.model.successors.shape[1])

    def mdp(self):
        return self.model
