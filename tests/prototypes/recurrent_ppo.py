"""PPO with a GRU, and a task that needs memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxrl as rl

HIDDEN = 16


@rl.struct
class Recall:
    """A cue shows at the first step only. The last action pays 1 if it matches the cue."""

    length: int = 4
    discount: float = 1.0
    time_limit: int = 20

    observation_space = rl.Box(-1, 1, shape=2)
    action_space = rl.Discrete(2)

    def reset(self, key):
        return jax.random.bernoulli(key).astype(int), 0

    def step(self, key, state, action):
        cue, time = state
        is_last = time == self.length
        return (cue, time + 1), is_last & (action == cue), is_last

    def observe(self, state):
        cue, time = state
        return jnp.array([(2.0 * cue - 1) * (time == 0), time == self.length])


class Core(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, memory, inputs):
        memory, features = nn.GRUCell(HIDDEN)(memory, inputs)
        return memory, nn.Dense(self.actions)(features), nn.Dense(1)(features)[..., 0]


@rl.struct
class RecurrentPPO(rl.Agent):
    learning_rate: float = 0.01
    actions: int = rl.static(0)

    collection = rl.Rollouts(steps=16, environments=8)
    metrics = (rl.Metric("approx_kl"),)

    def prepare(self, env):
        return rl.agent(self, actions=env.action_space.size)

    def init(self, key, env):
        return rl.OptimiserState.start(Core(self.actions).init(key, jnp.zeros(HIDDEN), env.observation_space.example))

    def initial_memory(self, state):
        return jnp.zeros(HIDDEN)

    def policy(self, state, obs):
        memory, logits, _ = Core(self.actions).apply(state.parameters, obs.memory, obs.value)
        return rl.Decision(rl.distributions.Softmax.of(rl.rules.masked(logits, obs.legal)), memory)

    def replayed(self, parameters, step):
        """log π(a | s) and U(s), [time, environment], with the gradient passing through the memory."""

        def advance(memory, step):
            memory, logits, value = Core(self.actions).apply(parameters, memory, step.obs.value)
            policies = jax.vmap(rl.distributions.Softmax.of)(rl.rules.masked(logits, step.obs.legal))
            log_probability = rl.distributions.log_probabilities(policies, step.action)
            return jnp.where(step.ended[:, None], 0, memory), (log_probability, value)

        return jax.lax.scan(advance, step.obs.memory[0], step)[1]

    def update(self, key, state, step):
        old_log_probability, values = self.replayed(state.parameters, step)
        _, _, next_values = Core(self.actions).apply(state.parameters, step.next_obs.memory, step.next_obs.value)
        advantages = rl.rules.generalised_advantages(step, values, next_values, 0.95)

        def loss(parameters):
            log_probability, new_values = self.replayed(parameters, step)
            log_ratio = log_probability - old_log_probability
            value_loss = jnp.mean((new_values - values - advantages) ** 2) / 2
            return value_loss - rl.rules.clipped_surrogate(log_ratio, advantages, 0.2), log_ratio

        def epoch(state, _):
            gradient, log_ratio = jax.grad(loss, has_aux=True)(state.parameters)
            return state.step(gradient, self.learning_rate), rl.rules.approximate_kl(log_ratio)

        state, divergences = jax.lax.scan(epoch, state, length=4)
        return rl.Update(state, {"approx_kl": divergences[-1]})
