"""Learning from recorded trials, in place of acting."""

from typing import Any

import jax
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Transition, Update
from jaxrl.core.structs import as_arrays
from jaxrl.core.trials import Trials
from jaxrl.engine import identity
from jaxrl.engine.experiment import Experiment
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment, state_observations, with_fixed_mask
from jaxrl.interface.policy import Policy


def learn(key: Array, agent: Agent[Any], env: Environment, trials: Trials) -> Policy:
    if not (agent.is_passive or agent.is_off_policy):
        raise InputError(
            f"{agent.class_name} learns only from its own actions. "
            "Recorded trials suit direct, adp, td, q-learning and active-adp."
        )
    if not agent.is_passive:
        if not trials.has_actions:
            raise InputError(f"{agent.class_name} needs to know the actions, and these trials have none.")
        if agent.has_memory:
            raise InputError(f"{agent.class_name} needs its memory at each step, which trials do not record.")
        if env.computes_legal_actions and not env.has_mdp:
            raise InputError("Trials do not record the legal actions, so an environment with legal() needs an mdp().")
    # A passive learner's own policy plays no part here, so a model-free environment need not have an optimal one.
    if env.has_mdp or not agent.is_passive:
        agent = agent.prepare(env)
    identity.of_experiment(Experiment(agent, env))
    return Policy.of(agent, _learn_in_order(key, *as_arrays((agent, env, trials.transitions(env.discount)))), env)


def _observations(env: Environment, values: Any) -> Observation:
    """With the legal actions, as far as they are known."""
    if env.computes_legal_actions and env.has_mdp:
        return jax.tree.map(lambda leaf: leaf[values], state_observations(env))
    return with_fixed_mask(env.action_space, values)


@jax.jit
def _learn_in_order(key: Array, agent: Agent[Any], env: Environment, steps: Transition) -> Any:
    def update(learned: Any, key_and_step: tuple[Array, Transition]) -> tuple[Any, None]:
        key, step = key_and_step
        return Update.of(agent.update(key, learned, step)).state, None

    steps = steps._replace(obs=_observations(env, steps.obs), next_obs=_observations(env, steps.next_obs))
    keys = jax.random.split(key, len(steps.reward) + 1)
    learned, _ = lax.scan(update, as_arrays(agent.init(keys[0], env)), (keys[1:], steps))
    return learned
