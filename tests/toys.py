"""Small environments and agents, written as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl as rl
from jaxrl.planning.solution import model_of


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


@rl.struct
class Doors:
    """A lamp shows which of three doors pays 1. One of the others is locked, and to try it would pay 100."""

    discount: float = 0.5
    time_limit: int = 4

    observation_space = rl.Dict({"lamp": rl.Discrete(3), "picture": rl.Box(0, 255, shape=(3, 2), dtype=jnp.uint8)})
    action_space = rl.Discrete(3)
    metrics = (rl.Metric("illegal", over_steps="sum"),)

    def reset(self, key):
        lamp, offset = jax.random.randint(key, (2,), jnp.array([0, 1]), 3)
        return {"lamp": lamp, "locked": (lamp + offset) % 3}

    def legal(self, state):
        return jnp.arange(3) != state["locked"]

    def step(self, key, state, action):
        is_illegal = action == state["locked"]
        reward = (action == state["lamp"]) + 100.0 * is_illegal
        return rl.Outcome(self.reset(key), reward, False, metrics={"illegal": is_illegal})

    def observe(self, state):
        return {"lamp": state["lamp"], "picture": jnp.zeros((3, 2), jnp.uint8).at[state["lamp"]].set(255)}


@rl.struct
class Remembers(rl.Agent):
    """Solves `Recall` by keeping the sum of the cues. It counts the steps whose memory or extras were not as due."""

    collects: object = rl.static(rl.SingleSteps())

    @property
    def collection(self):
        return self.collects

    def init(self, key, env):
        return 0

    def initial_memory(self, state):
        return {"cue": 0.0, "time": 0}

    def policy(self, state, obs):
        cue = obs.memory["cue"] + obs.value[0]
        return rl.Decision((cue > 0).astype(int), {"cue": cue, "time": obs.memory["time"] + 1}, extras=2 * cue)

    def update(self, key, state, step):
        time = step.obs.memory["time"]
        is_due = (step.next_obs.memory["time"] == time + 1) & (step.extras == 2 * step.next_obs.memory["cue"])
        is_due &= (time == 0) == (step.obs.value[..., 0] != 0)
        return state + jnp.sum(~is_due)


@rl.struct
class RandomInRollouts:
    """For four actions."""

    collects = (5, 3)

    def init(self, key, env):
        return None

    def act(self, key, state, obs):
        return rl.Categorical(np.ones(4)).sample(key)

    def update(self, key, state, step):
        return state

    def policy(self, state, obs):
        return 0


def shortest_path(grid):
    """The fewest steps from the start to an exit of a grid without slips."""
    model = model_of(grid)
    reached = np.flatnonzero(model.start)
    for steps in range(1, len(model.start)):
        if model.terminated[reached, :, 0].any():
            return steps
        reached = np.unique(model.successors[reached, :, 0])


@rl.struct
class Steered:
    """A discrete environment with a continuous action, from 10 to 30. Above 20 it is action 1."""

    env: object

    action_space = rl.Box((10,), (30,))
    observation_space = property(lambda self: self.env.observation_space)
    discount = property(lambda self: self.env.discount)
    time_limit = property(lambda self: self.env.time_limit)

    def reset(self, key):
        return self.env.reset(key)

    def step(self, key, state, action):
        return self.env.step(key, state, (action[0] > 20).astype(jnp.int32))

    def observe(self, state):
        return self.env.observe(state)
