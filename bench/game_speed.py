"""Games, tree search and CFR, beside pgx, OpenSpiel and mctx."""

import random
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxrl as rl
from bench.timing import ON_CPU, Row, best_time, rate, sweep_rate
from jaxrl.core.resources import usable_cores
from jaxrl.envs import from_pgx
from jaxrl.games import tree_search

_GAMES = 1024
_MOVES = 100_000
_PGX_STEPS = 500
_OPEN_SPIEL_GAMES = 1000
_WIDTH = 16


def _random_play(name: str) -> tuple[float, float]:
    """Millions of moves a second through `rl.sweep`, and the mean length of a game."""
    speed, study = sweep_rate("random", name, _GAMES, _MOVES, evaluation_episodes=16)
    return speed, float(study.data.episode_length.mean())


def connect_four() -> Iterator[Row]:
    import pgx

    env = pgx.make("connect_four")

    def play(key: Array) -> Array:
        def move(state: Any, key: Array) -> tuple[Any, Array]:
            move_key, reset_key = jax.random.split(key)
            state = env.step(state, rl.Categorical(1.0 * state.legal_action_mask).sample(move_key))
            return optax.tree.where(state.terminated, env.init(reset_key), state), state.terminated

        return lax.scan(move, env.init(key), jax.random.split(key, _PGX_STEPS))[1].sum()

    batched = jax.jit(jax.vmap(play))
    theirs, games = rate(lambda: batched(jax.random.split(jax.random.key(0), _GAMES)), _GAMES * _PGX_STEPS)
    ours, length = _random_play("connect-four")
    check = f"game length {length:.1f} and {_PGX_STEPS / games.mean():.1f}"
    yield Row("Connect Four, random play", _GAMES, "M moves/s", ours, "pgx", theirs, check)


def checkers() -> Iterator[Row]:
    """OpenSpiel plays on one core, so its speed is multiplied by the cores."""
    import pyspiel

    game = pyspiel.load_game("checkers")

    def play() -> int:
        moves = 0
        for _ in range(_OPEN_SPIEL_GAMES):
            state = game.new_initial_state()
            while not state.is_terminal():
                state.apply_action(random.choice(state.legal_actions()))
                moves += 1
        return moves

    seconds, moves = best_time(play)
    ours, length = _random_play("checkers")
    theirs = usable_cores() * moves / seconds / 1e6
    check = f"game length {length:.1f} and {moves / _OPEN_SPIEL_GAMES:.1f}"
    yield Row("Checkers, random play", _GAMES, "M moves/s", ours, "OpenSpiel on every core", theirs, check)


def _network(observation: Array) -> tuple[Array, Array]:
    """Fixed random weights: 7 logits and a value."""
    rng = np.random.default_rng(0)
    hidden = jax.nn.relu(observation.ravel().astype(float) @ rng.normal(0, 0.2, (84, _WIDTH)))
    outputs = hidden @ rng.normal(0, 0.2, (_WIDTH, 8))
    return outputs[:7], jnp.tanh(outputs[7])


def _our_search(simulations: int, noise: Array) -> Array:
    game = rl.games.ConnectFour()
    key = jax.random.key(0)

    def evaluated(state: Any) -> tree_search.Node:
        logits, value = _network(game.observe(state))
        legal = game.legal(state)
        return tree_search.Node(state, jnp.where(legal | ~legal.any(), logits, -jnp.inf), value)

    def expand(state: Any, action: Array) -> tuple[tree_search.Node, tree_search.Edge]:
        successor, reward, terminated = game.step(key, state, action)
        return evaluated(successor), tree_search.Edge(reward, jnp.where(terminated, 0.0, -1.0))

    def from_root(state: Any, noise: Array) -> Array:
        return tree_search.search(
            tree_search.Gumbel(noise, simulations), evaluated(state), expand, simulations
        ).root.visits

    roots = jax.vmap(lambda move: game.step(key, game.reset(key), move).state)(jnp.argmin(noise, axis=1))
    return jax.vmap(from_root)(roots, noise)


def _their_search(simulations: int, key: Array, noise: Array) -> Array:
    import mctx

    env = from_pgx.make("connect_four")

    def evaluated(states: Any) -> tuple[Array, Array]:
        logits, values = jax.vmap(_network)(states.observation)
        return jnp.where(states.legal_action_mask, logits, jnp.finfo(logits.dtype).min), values

    def expand(_: None, key: Array, actions: Array, states: Any) -> tuple[Any, Any]:
        successors = jax.vmap(env.step)(states, actions)
        rewards = jnp.take_along_axis(successors.rewards, states.current_player[:, None], axis=1)[:, 0]
        logits, values = evaluated(successors)
        discounts = jnp.where(successors.terminated, 0.0, -1.0)
        return mctx.RecurrentFnOutput(reward=rewards, discount=discounts, prior_logits=logits, value=values), successors

    states = jax.vmap(env.step)(jax.vmap(env.init)(jax.random.split(key, len(noise))), jnp.argmin(noise, axis=1))
    logits, values = evaluated(states)
    root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
    return mctx.gumbel_muzero_policy(None, key, root, expand, simulations).search_tree.summary().visit_counts


def search() -> Iterator[Row]:
    roots = 256 if ON_CPU else 1024
    key = jax.random.key(0)
    # mctx draws its noise in this way.
    noise = jax.random.gumbel(jax.random.split(key)[1], (roots, 7))
    our_search, their_search = (jax.jit(each, static_argnums=0) for each in (_our_search, _their_search))
    for simulations in 32, 128:
        theirs, their_visits = rate(lambda: their_search(simulations, key, noise), roots * simulations)  # noqa: B023
        ours, visits = rate(lambda: our_search(simulations, noise), roots * simulations)  # noqa: B023
        check = f"equal visit counts at {np.all(visits == their_visits, axis=1).sum()} roots"
        work = f"Gumbel search in Connect Four, {simulations} simulations"
        yield Row(work, roots, "M simulations/s", ours, "mctx with pgx", theirs, check)


def cfr() -> Iterator[Row]:
    """OpenSpiel's Leduc has suits by default. It is also timed with ranks alone, as ours is."""
    import pyspiel

    ours, _ = sweep_rate("cfr", "leduc", 1, 20_000)
    short = rl.sweep("cfr", "leduc", seeds=1, steps=100, progress=False).summary["exploitability"][0]
    for name, options in ("OpenSpiel", {}), ("OpenSpiel without suits", {"suit_isomorphism": True}):
        game = pyspiel.load_game("leduc_poker", options)

        def solve(game: Any = game) -> Any:
            solver = pyspiel.CFRPlusSolver(game)
            for _ in range(100):
                solver.evaluate_and_update_policy()
            return solver

        theirs, solver = rate(solve, 100)
        check = f"exploitability after 100: {short:.4f} and {pyspiel.exploitability(game, solver.average_policy()):.4f}"
        yield Row("CFR+ on Leduc poker", 1, "k iterations/s", 1000 * ours, name, 1000 * theirs, check)
