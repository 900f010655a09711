"""The checks that every built-in environment and agent passes, for the user's own."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.agents import Random
from jaxrl.checker.games import check_game
from jaxrl.checker.models import check_model
from jaxrl.checker.random_play import STEPS, play_at_random
from jaxrl.checker.tracers import explaining_tracers
from jaxrl.core import fields, paths
from jaxrl.core.batches import Batch, group
from jaxrl.core.draws import example_draw
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Transition
from jaxrl.core.spaces import Discrete, Space, leaf_spaces
from jaxrl.core.structs import fingerprint
from jaxrl.engine import chunks, identity, loop
from jaxrl.engine.checks import check_environments
from jaxrl.engine.evaluation import Evaluator
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.train import Trained, train
from jaxrl.games.contest import Contest, training_environment
from jaxrl.interface.adapters import original
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import at_start, extremes
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import Actor, begin_with, next_memory, observe
from jaxrl.kernels import cards, program
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.values import Target

_BOUNDS_SLACK = 1e-5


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


def _fusion_verdict(agent: Agent[Any], env: Environment) -> str:
    from jaxrl.kernels import cpu

    setups = chunks.training_setups(Batch.of([Experiment(agent, env)]), np.zeros((1, 2), np.uint32), None)

    def obstacle_on(target: Target) -> str | None:
        def build(setups: Batch) -> int:
            repetition = program.Repetition(loop.step, setups.tree, setups.stacked, setups.map(loop.start), 1)
            return program.build(repetition, target).runs

        try:
            jax.eval_shape(build, setups)
        except Unsupported as cause:
            return f"the step uses {cause}"
        return None

    on_gpu = obstacle_on(cards.TARGET)
    if on_gpu is None:
        return "It passes, and can run as one GPU kernel, or as one compiled function on a CPU."
    on_cpu = obstacle_on(cpu.TARGET)
    if on_cpu is None:
        return f"It passes, and is fused on a CPU. It cannot run as one GPU kernel, since {on_gpu}."
    return f"It passes. It cannot run as one GPU kernel or be fused on a CPU, since {on_cpu}."


def check_env(env: Environment) -> str:
    """Raises `InputError` with the first fault and its fix. Otherwise says whether the environment can be fused."""
    _check_fields(original(env))
    with explaining_tracers():
        env = example_draw(env)
        moments = extremes(env)
        if isinstance(env, Contest):
            check_game(env.game)
    for moment in moments:
        _check_play(moment)
    with explaining_tracers():
        return _fusion_verdict(Random(), env)


def _check_play(env: Environment) -> None:
    with explaining_tracers():
        played = play_at_random(env)
        _require(
            fingerprint(played) == fingerprint(play_at_random(env)),
            "The same key gave different steps. Draw random numbers only from `key`, with jax.random.",
        )
    steps = played.transition
    _require(np.isfinite(steps.reward).all(), "step() paid a reward that is NaN or infinite. Look for a division by 0.")
    _check_observations(env.observation_bounds, steps)
    _require(
        np.isfinite(played.score).all(),
        "Either legal() allowed no action in a state that is not terminal, a program took an illegal action, "
        "or observe() gave a whole number that does not fit the type of its box.",
    )
    if env.has_mdp:
        check_environments([env])
        check_model(env, steps)


def _check_observations(space: Space, steps: Transition) -> None:
    observed = jax.tree.map(lambda *both: np.concatenate(both), steps.obs.value, steps.next_obs.value)
    for part, values in zip(leaf_spaces(space), jax.tree.leaves(observed), strict=True):
        if isinstance(part, Discrete):
            _require(
                0 <= values.min() <= values.max() < part.size,
                f"observe() gave {values.min()} to {values.max()}. Widen observation_space, "
                f"which has {part.size} states, to cover final states too.",
            )
            continue
        _require(
            np.isfinite(values).all(), "observe() gave NaN or infinity. Bound the state, or end the episode sooner."
        )
        low, high = part.bounds
        is_within = (values >= low - _BOUNDS_SLACK) & (values <= high + _BOUNDS_SLACK)
        _require(is_within.all(), "observe() left observation_space. Widen its bounds.")


def check_agent(agent: Agent[Any], env: Environment) -> str:
    """Raises `InputError` with the first fault and its fix. Otherwise says whether the agent can be fused."""
    _check_fields(original(agent))
    agent = agent.prepare(env)
    env = example_draw(training_environment(agent, env))
    key = jax.random.key(0)

    def trained() -> Trained:
        return train(key, agent, env, steps=max(STEPS, 4 * agent.collection.steps_per_update), reports=1)

    with explaining_tracers():
        identity.of_experiment(Experiment(agent, env))
        run = trained()
        _require(
            not run.diverged,
            "The run diverged: act() gave an action that is illegal or outside action_space, or the state holds NaN "
            "or infinity. Keep it finite, from init() on.",
        )
        jax.clear_caches()  # A second trace shows any randomness that does not come from the key.
        _require(
            fingerprint(jax.device_get(run.returns)) == fingerprint(jax.device_get(trained().returns)),
            "The same key gave different runs. Draw random numbers only from `key`, with jax.random.",
        )
        evaluator = Evaluator(agent, run.state)
        first = at_start(env)
        episode = begin_with(Actor(evaluator, None, first), key)
        obs = dataclasses.replace(observe(first, episode), state=episode.state if agent.sees_state else None)
        decision = Decision.of(evaluator.act(key, None, obs))
        next_memory(obs.memory, decision)
    _, is_legal = env.action_space.clip_and_check(decision.action, obs.legal)
    _require(is_legal, f"policy() gave {decision.action}, which is not an available action.")
    return _fusion_verdict(agent, env)
