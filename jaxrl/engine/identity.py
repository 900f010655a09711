"""What the user's code computes now.

JAX knows a compiled program by its classes and shapes, so it would go on running one after a constant or a data file
had changed. Each function here traces the user's code afresh, and drops all programs if the result is new. Each gives
a hash, or None if there is no code of the user's.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.core import keys
from jaxrl.core.distributions import as_distribution, summaries_of
from jaxrl.core.draws import example_draw
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.hashing import hash_of, hash_of_computation
from jaxrl.core.resources import clear_programs
from jaxrl.core.structs import as_arrays, shapes_of
from jaxrl.core.training_only import without_training_parts
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import loop
from jaxrl.engine.experiment import Experiment
from jaxrl.games.contest import Contest, Versus
from jaxrl.games.players import Player
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import Changing, at_start, drifting, example_of
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import begin
from jaxrl.interface.game import Game, Position

# The hash of the code from which each kind of program was last made.
_compiled_from: dict[Hashable, str] = {}


def _drop_programs_if_changed(function: Callable[..., Any], arguments: tuple[Any, ...], code_hash: str) -> str:
    """`code_hash` is what `function` now computes for such arguments. It is returned as it is."""
    leaves, structure = jax.tree.flatten(arguments)
    kind = function, structure, tuple(shapes_of(leaves))
    if _compiled_from.setdefault(kind, code_hash) != code_hash:
        clear_programs()
        _compiled_from[kind] = code_hash
    return code_hash


def _hash_of_trace(function: Callable[..., Any], *arguments: Any) -> str:
    try:
        return hash_of_computation(function, *shapes_of(arguments))
    except Exception:  # Whatever needs to trace this code meets the same error, and reports it there.
        return hash_of(shapes_of(arguments), with_python=True)


# Each of the next functions is only traced. It calls the methods that one hash covers.


def _dynamics(env: Environment) -> Any:
    env = example_of(env)
    key = jax.random.key(0)
    state = begin(env, key).state
    outcome = env.step(key, state, env.action_space.example)
    return state, outcome, env.observe(state), env.legal(state), env.discount, env.time_limit


def _turns(game: Game) -> Any:
    state = begin(game, jax.random.key(0)).state
    searching = game.heuristic(state), game.is_settled(state), game.continuations(state), game.settling_moves
    return game.player(state), game.hides_information, searching


def _move(player: Player, game: Game) -> Any:
    return player.weights(game, Position.of(game, begin(game, jax.random.key(0)).state))


def _starts(game: Game) -> Any:
    return game.starts()


def _bounds(env: Environment) -> Any:
    return at_start(env).unshaped.return_bounds


def _model(env: Environment) -> Any:
    return example_of(env).mdp()


def _changes(env: Changing, steps: Any) -> Any:
    env = example_draw(env)
    values = env.values_after(steps, as_arrays(drifting(env)))
    return list(values.values()), list(env.drift(jax.random.key(0), values, 1).values())


def _learning(agent: Agent[Any], env: Environment) -> Any:
    setup = loop.Setup(agent, example_draw(env), keys.run_words(jax.random.key(0)))
    return loop.step_with(keys.as_threefry, setup, loop.start_with(keys.as_threefry, setup))


def _acting(agent: Agent[Any], learned: Any, obs: Observation) -> Any:
    obs = dataclasses.replace(obs, memory=as_arrays(agent.initial_memory(learned)))
    decision = Decision.of(agent.policy(learned, obs))
    distribution = as_distribution(decision.action)
    utility = agent.utility(learned, obs) if agent.estimates_utility else None
    return distribution.sample(jax.random.key(0)), summaries_of(distribution), decision.memory, utility


def of_environment(env: Environment) -> str | None:
    """A game's is that of its rules, whoever plays it."""
    if isinstance(env, Contest | Versus):
        env = env.game
    if not has_user_code(env):
        return None
    traces = [_hash_of_trace(_dynamics, env), _hash_of_trace(_bounds, env)]
    if env.has_mdp:
        traces.append(_hash_of_trace(_model, env))
    if isinstance(env, Game):
        traces += [_hash_of_trace(_turns, env), _hash_of_trace(_starts, env)]
    if isinstance(env, Changing):
        traces.append(_hash_of_trace(_changes, env, 0))
    declared = env.observation_space, env.action_space, env.metrics
    return _drop_programs_if_changed(_dynamics, (env,), hash_of([traces, declared]))


def of_learning(agent: Agent[Any], env: Environment) -> str | None:
    """Of a prepared agent's `init`, `act` and `update`, and of what it declares."""
    if not has_user_code(agent):
        return None
    declared = agent.collection.steps_per_update, agent.is_passive, agent.metrics
    return _drop_programs_if_changed(
        _learning, (agent, env), hash_of([_hash_of_trace(_learning, agent, env), declared])
    )


def of_acting(agent: Agent[Any], env: Environment) -> str | None:
    """Of a prepared agent's `policy`, `initial_memory` and `utility`."""
    if not has_user_code(agent):
        return None
    return of_policy(agent, without_training_parts(loop.learned_shapes(agent, env)), env)


def of_policy(agent: Agent[Any], learned: Any, env: Environment) -> str:
    """As `of_acting`, where the shapes of the learned state are at hand."""
    return of_function(_acting, agent, learned, jax.eval_shape(lambda: env.example_transition().obs))


def of_player(player: Player, game: Game) -> str | None:
    return of_function(_move, player, game) if has_user_code(player) else None


def of_function(function: Callable[..., Any], *arguments: Any) -> str:
    return _drop_programs_if_changed(function, arguments, _hash_of_trace(function, *arguments))


def of_experiment(experiment: Experiment) -> dict[str, str | None]:
    agent, env, evaluation_env = experiment
    hashes = {"env": of_environment(env), "learning": of_learning(agent, env), "acting": of_acting(agent, env)}
    if evaluation_env is not None:
        hashes["evaluation_env"] = of_environment(evaluation_env)
    for name, each in ("opponent", env), ("evaluation_opponent", evaluation_env):
        if isinstance(each, Versus):
            hashes[name] = of_player(each.opponent, each.game)
    return hashes


@contextlib.contextmanager
def watching(agent: Agent[Any], env: Environment) -> Iterator[None]:
    """Around a call that is too brief to trace again each time. This reads Python's objects in place of a jaxpr."""
    if not has_user_code((agent, env)):
        yield
        return
    kind = jax.tree.structure((agent, env))
    without_numbers = jax.tree.map(lambda _: None, (agent, env))
    code_hash = hash_of(without_numbers, with_python=True)
    if _compiled_from.get(kind, code_hash) != code_hash:
        clear_programs()
    try:
        yield
    finally:
        # Tracing may itself have changed a global, such as a counter.
        _compiled_from[kind] = hash_of(without_numbers, with_python=True)


@functools.cache
def of_release() -> str:
    """Of jaxrl's own source. The version number does not change with each commit."""
    return hash_of([path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def of_tracer() -> str:
    """Of what, beside the user's code, decides its hashes."""
    settings = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
    return hash_of([of_release(), jax.__version__, settings])
