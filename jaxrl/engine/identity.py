"""What the user's code computes now.

JAX knows a compiled program by its classes and shapes, so it would go on running one after a constant or a data file
had changed. Each function here traces the user's code afresh, and drops all programs if the result is new. Each gives
a hash, or None if there is no code of the user's.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.core import keys
from jaxrl.core.distributions import as_distribution
from jaxrl.core.hashing import hash_of, hash_of_computation
from jaxrl.core.protocols import Agent, Environment, Outcome, emptied, is_finite
from jaxrl.core.resources import clear_programs
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import loop
from jaxrl.envs.shaping import unshaped

_DECLARATIONS = "collects", "passive", "offline"
# The hash of the code from which each kind of program was last made.
_compiled_from: dict[Hashable, str] = {}


def _noted(function: Callable[..., Any], arguments: tuple[Any, ...], found: str) -> str:
    leaves, structure = jax.tree.flatten(arguments)
    kind = function, structure, tuple(_shapes(leaves))
    if _compiled_from.setdefault(kind, found) != found:
        clear_programs()
        _compiled_from[kind] = found
    return found


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jax.numpy.shape(leaf), jax.numpy.result_type(leaf)), tree)


def _traced(function: Callable[..., Any], *arguments: Any) -> str:
    try:
        return hash_of_computation(function, *_shapes(arguments))
    except Exception:  # Whatever needs to trace this code meets the same error, and reports it there.
        return hash_of(_shapes(arguments), with_python=True)


def _dynamics(env: Environment) -> Any:
    key = jax.random.key(0)
    state = loop.begin(env, key).state
    outcome = Outcome.of(env.step(key, state, env.action_space.example))
    return state, outcome, env.observe(state), env.discount, env.time_limit


def _bounds(env: Any) -> Any:
    return getattr(unshaped(env), "return_bounds", None)


def _model(env: Any) -> Any:
    return env.mdp()


def _learning(agent: Any, env: Environment) -> Any:
    setup = loop.Setup(agent, env, keys.run_words(jax.random.key(0)))
    carry = loop.step_with(keys.as_threefry, setup, loop.start_with(keys.as_threefry, setup))
    return carry, agent.measures(carry.learned) if hasattr(agent, "measures") else None


def _acting(agent: Any, learned: Any, obs: jax.Array) -> Any:
    choice = as_distribution(agent.policy(learned, obs))
    summaries = [getattr(choice, name, None) for name in ("mode", "probabilities")]
    utility = agent.utility(learned, obs) if hasattr(agent, "utility") else None
    return choice.sample(jax.random.key(0)), [each for each in summaries if not callable(each)], utility


def of_environment(env: Environment) -> str | None:
    if not has_user_code(env):
        return None
    model = _traced(_model, env) if is_finite(env) else None
    found = hash_of([_traced(_dynamics, env), _traced(_bounds, env), model, env.observation_space, env.action_space])
    return _noted(_dynamics, (env,), found)


def of_learning(agent: Agent, env: Environment) -> str | None:
    """Of a prepared agent's `init`, `act`, `update` and `measures`."""
    if not has_user_code(agent):
        return None
    declared = [getattr(agent, name, None) for name in _DECLARATIONS]
    return _noted(_learning, (agent, env), hash_of([_traced(_learning, agent, env), declared]))


def of_acting(agent: Agent, env: Environment) -> str | None:
    """Of a prepared agent's `policy` and `utility`."""
    if not has_user_code(agent):
        return None
    learned = emptied(loop.learned_shapes(agent, env))
    return of_function(_acting, agent, learned, jax.eval_shape(lambda: env.observation_space.example))


def of_function(function: Callable[..., Any], *arguments: Any) -> str:
    return _noted(function, arguments, _traced(function, *arguments))


def of_run(agent: Agent, env: Environment) -> dict[str, str | None]:
    return {"env": of_environment(env), "learning": of_learning(agent, env), "acting": of_acting(agent, env)}


@contextlib.contextmanager
def watching(agent: Agent, env: Environment) -> Iterator[None]:
    """Around a call that is too brief to trace again each time. This reads Python's objects in place of a jaxpr."""
    if not has_user_code((agent, env)):
        yield
        return
    kind = jax.tree.structure((agent, env))
    code = jax.tree.map(lambda _: None, (agent, env))
    found = hash_of(code, with_python=True)
    if _compiled_from.get(kind, found) != found:
        clear_programs()
    try:
        yield
    finally:
        # Tracing may itself have changed a global, such as a counter.
        _compiled_from[kind] = hash_of(code, with_python=True)


@functools.cache
def of_release() -> str:
    """Of jaxrl's own source. The version number does not change with each commit."""
    return hash_of([path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def of_tracer() -> str:
    """Of what, beside the user's code, decides its hashes."""
    settings = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
    return hash_of([of_release(), jax.__version__, settings])
