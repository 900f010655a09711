"""Learning from recorded trials, in place of acting."""

from typing import Any

import jax
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Transition
from jaxrl.core.trials import Trials
from jaxrl.engine import identity, loop
from jaxrl.engine.policy import Policy


def learn(key: Array, agent: Any, env: Any, trials: Trials) -> Policy:
    name, passive = type(agent).__name__, getattr(agent, "passive", False)
    if not (passive or getattr(agent, "off_policy", False)):
        raise InputError(
            f"{name} learns only from its own actions. Recorded trials suit direct, adp, td, q-learning and active-adp."
        )
    if not (passive or trials.has_actions):
        raise InputError(f"{name} needs to know the actions, and these trials have none.")
    # A passive learner's own policy plays no part here, so a model-free environment need not have an optimal one.
    agent = loop.prepared(agent, env) if hasattr(env, "mdp") else agent
    identity.of_run(agent, env)
    learned = _replayed(key, *loop.as_arrays((agent, env, trials.transitions(env.discount))))
    return Policy(agent, learned, env.observation_space, env.action_space)


@jax.jit
def _replayed(key: Array, agent: Any, env: Any, steps: Transition) -> Any:
    def update(learned: Any, each: tuple[Array, Transition]) -> tuple[Any, None]:
        return agent.update(each[0], learned, each[1]), None

    keys = jax.random.split(key, len(steps.reward) + 1)
    return lax.scan(update, loop.as_arrays(agent.init(keys[0], env)), (keys[1:], steps))[0]
