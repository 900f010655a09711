"""The checks that every built-in environment and agent passes, for the user's own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents import Random
from jaxrl.checker.tracers import explaining_tracers
from jaxrl.core import fields, paths
from jaxrl.core.batches import Batch, group
from jaxrl.core.distributions import checked_sample
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Transition, is_finite
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.structs import fingerprint
from jaxrl.engine import chunks, identity, loop, train
from jaxrl.engine.checks import check_environments
from jaxrl.envs.shaping import unshaped
from jaxrl.kernels import program
from jaxrl.kernels.graph import Unsupported
from jaxrl.planning.solution import model_of

_STEPS = 2000


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise InputError(problem)


def _check_fields(tree: Any) -> None:
    group([tree])
    for path, spec, value in paths.walk(tree):
        if np.isscalar(value):
            fields.declaration(spec).accept(".".join(path), value)
    try:
        hash(jax.tree.structure(tree).node_data())  # type: ignore[attr-defined]
    except TypeError:
        raise InputError("A static field must be hashable. Use a tuple in place of a list or an array.") from None


def _fusion(agent: Any, env: Any) -> str:
    setups = chunks.setups_of(Batch.of([(agent, env)]), np.zeros((1, 2), np.uint32), None)
    try:
        jax.eval_shape(
            lambda setups: program.build(loop.step, setups.tree, setups.stacked, setups.map(loop.start)).runs, setups
        )
    except Unsupported as cause:
        return f"It passes. It cannot run as one GPU kernel, since the step uses {cause}."
    return "It passes, and can run as one GPU kernel."


def check_env(env: Any) -> str:
    """Raises `InputError` with the first fault and its fix. Otherwise says whether the environment can be fused."""
    _check_fields(env)
    for name in "observation_space", "action_space":
        _require(isinstance(getattr(env, name), Discrete | Box), f"{name} must be a jaxrl.Discrete or a jaxrl.Box.")

    def played(seed: int) -> Transition:
        def play(env: Any, run: Any) -> Transition:
            key = jax.random.wrap_key_data(run, impl="threefry2x32")
            return loop.play(Random(), env, Random().init(key, env), key, _STEPS)[1].transition

        return jax.device_get(jax.jit(play)(loop.as_arrays(env), np.array([0, seed], np.uint32)))

    with explaining_tracers():
        steps, space = played(0), env.observation_space
        _require(
            fingerprint(steps) == fingerprint(played(0)),
            "The same key gave different steps. Draw random numbers only from `key`, with jax.random.",
        )
    _require(np.isfinite(steps.reward).all(), "step() paid a reward that is NaN or infinite. Look for a division by 0.")
    seen = np.concatenate([steps.obs, steps.next_obs])
    if isinstance(space, Discrete):
        _require(
            seen.ndim == 1 and seen.dtype.kind in "iu",
            f"observe() must give one integer, not {seen.dtype}{list(seen.shape[1:])}.",
        )
        _require(
            0 <= seen.min() <= seen.max() < space.size,
            f"observe() gave {seen.min()} to {seen.max()}. Widen observation_space, "
            f"which has {space.size} states, to cover final states too.",
        )
    else:
        _require(
            seen.shape[1:] == (space.size,),
            f"observe() must give {space.size} numbers in a flat vector, not shape {seen.shape[1:]}.",
        )
        bounds = getattr(unshaped(env), "observation_bounds", space)
        _require(np.isfinite(seen).all(), "observe() gave NaN or infinity. Bound the state, or end the episode sooner.")
        _require(
            np.all((seen >= np.array(bounds.low) - 1e-5) & (seen <= np.array(bounds.high) + 1e-5)),
            "observe() left observation_space. Widen its bounds.",
        )
    if is_finite(env):
        check_environments([env])
        _check_model(model_of(env), steps, env)
    return _fusion(Random(), env)


def _check_model(model: Any, steps: Transition, env: Any) -> None:
    states, actions = env.observation_space, env.action_space
    totals = model.probabilities.sum(axis=-1)
    _require(
        np.all(model.terminated | (totals.sum(axis=1) > 0)[model.successors] | (model.probabilities == 0)),
        "In mdp(), mark each transition into a terminal state as terminated.",
    )
    if model.instant is None:
        at = np.asarray(steps.obs), np.asarray(steps.action)
        fits = (
            (model.probabilities[at] > 0)
            & (model.successors[at] == steps.next_obs[:, None])
            & (model.terminated[at] == steps.terminated[:, None])
        )
        for step in np.flatnonzero(
            ~np.any(fits & np.isclose(model.rewards[at], steps.reward[:, None], atol=1e-4), axis=1)
        ):
            move = (
                f"from {states.labels[at[0][step]]} by {actions.labels[at[1][step]]} to "
                f"{states.labels[steps.next_obs[step]]}"
            )
            raise InputError(
                f"step() went {move} for {steps.reward[step]:g}, which mdp() rules out. Write the dynamics once, "
                "for both."
            )


def check_agent(agent: Any, env: Any) -> str:
    """Raises `InputError` with the first fault and its fix. Otherwise says whether the agent can be fused."""
    _check_fields(agent)
    agent = loop.prepared(agent, env)

    def trained() -> Any:
        steps = max(_STEPS, 4 * loop.steps_per_update(agent))
        return train.train(jax.random.key(0), agent, env, steps, None, 1, False)

    with explaining_tracers():
        identity.of_run(agent, env)
        run = trained()
        _require(
            not run.diverged,
            "The run diverged: act() gave an action outside action_space, or the state holds NaN or infinity. "
            "Keep it finite, from init() on.",
        )
        jax.clear_caches()  # A second trace shows any randomness that does not come from the key.
        again = trained()
        _require(
            fingerprint(jax.device_get(run.returns)) == fingerprint(jax.device_get(again.returns)),
            "The same key gave different runs. Draw random numbers only from `key`, with jax.random.",
        )
        obs = env.observe(env.reset(jax.random.key(0)))
        action = checked_sample(agent.policy(run.state, jnp.asarray(obs)), jax.random.key(0))
    _require(
        env.action_space.clip_and_check(action, obs)[1], f"policy() gave {action}, which is not an available action."
    )
    return _fusion(agent, env)
