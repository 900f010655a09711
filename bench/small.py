"""Agents with a small state, beside ordinary JAX and gymnax."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxrl as rl
from bench.timing import ON_CPU, Row, rate, sweep_rate
from jaxrl.core.batches import Batch
from jaxrl.engine import backends, chunks
from jaxrl.engine.experiment import Experiment
from jaxrl.kernels import xla
from jaxrl.registry.names import AgentArgument, EnvironmentArgument

_BASELINE_STEPS = 5000


def _steps(runs: int, on_cpu: int) -> int:
    """A budget that lasts a few seconds."""
    return on_cpu if ON_CPU else min(10**7, max(10**6, 3 * 10**11 // runs))


def _ordinary_q_learning(key: Array) -> Array:
    """What one would write without jaxrl: a scan that splits threefry keys. Gives the mean return of an episode."""

    def step(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        key, q, state, total, episodes = carry
        key, explore_key, action_key, slip_key = jax.random.split(key, 4)
        explores = jax.random.uniform(explore_key) < 0.2
        action = jnp.where(explores, jax.random.randint(action_key, (), 0, 4), q[state].argmax())
        slip = jax.random.uniform(slip_key)
        heading = (action + jnp.where(slip < 0.8, 0, jnp.where(slip < 0.9, 1, 3))) % 4
        column = jnp.clip(state % 4 + (heading == 1) - (heading == 3), 0, 3)
        row = jnp.clip(state // 4 + (heading == 0) - (heading == 2), 0, 2)
        successor = jnp.where(4 * row + column == 5, state, 4 * row + column)
        ended = (successor == 7) | (successor == 11)
        reward = jnp.where(ended, jnp.where(successor == 11, 1.0, -1.0), -0.04)
        target = reward + jnp.where(ended, 0, 0.99 * q[successor].max())
        q = q.at[state, action].add(0.1 * (target - q[state, action]))
        return (key, q, jnp.where(ended, 0, successor), total + reward, episodes + ended), None

    start: tuple[Array, ...] = key, jnp.zeros((12, 4)), jnp.int32(0), jnp.float32(0), jnp.int32(0)
    *_, total, episodes = lax.scan(step, start, length=_BASELINE_STEPS)[0]
    return total / episodes


def _mean_return(agent: AgentArgument, env: EnvironmentArgument, steps: int = _BASELINE_STEPS) -> float:
    """Ours, over the baseline's budget."""
    return float(rl.sweep(agent, env, seeds=1024, steps=steps, reports=1).data.online_return.mean())


def _baseline(one_run: Any, runs: int) -> tuple[float, float]:
    batched = jax.jit(jax.vmap(one_run))
    keys = jax.random.split(jax.random.key(0), runs)
    speed, returns = rate(lambda: batched(keys), runs * _BASELINE_STEPS)
    return speed, float(returns.mean())


def q_learning() -> Iterator[Row]:
    world = rl.env("4x3", discount=0.99)
    same = rl.agent("q-learning", learning_rate=0.1, epsilon=0.2)
    sizes = [4096] if ON_CPU else [4096, 65_536, 1_048_576]
    for runs in sizes:
        theirs, their_return = _baseline(_ordinary_q_learning, runs)
        check = f"return {_mean_return(same, world):.3f} and {their_return:.3f}"
        for work, agent, note in (
            ("Q-learning, 4×3", same, check),
            ("the same, default α(n)", "q-learning", ""),
        ):
            ours, study = sweep_rate(agent, world, runs, _steps(runs, 100_000))
            yield Row(f"{work} ({study.backends[0][0]})", runs, "M steps/s", ours, "ordinary JAX", theirs, note)
    if not ON_CPU:
        peak = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
        yield Row("peak device memory so far, baselines included", runs, "GB", peak / 1e9)


def cartpole() -> Iterator[Row]:
    import gymnax

    env, params = gymnax.make("CartPole-v1")

    def one_run(key: Array) -> Array:
        def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
            key, state, episodes = carry
            key, action_key, step_key = jax.random.split(key, 3)
            _, state, _, terminated, truncated, _ = env.step(
                step_key, state, env.action_space(params).sample(action_key), params
            )
            return (key, state, episodes + (terminated | truncated)), None

        return (
            _BASELINE_STEPS
            / lax.scan(step, (key, env.reset(key, params)[1], jnp.int32(0)), length=_BASELINE_STEPS)[0][2]
        )

    sizes = [4096] if ON_CPU else [4096, 65_536]
    for runs in sizes:
        theirs, their_return = _baseline(one_run, runs)
        ours, study = sweep_rate("random", "cartpole", runs, _steps(runs, 100_000))
        check = f"return {_mean_return('random', 'cartpole'):.1f} and {their_return:.1f}"
        yield Row(
            f"Cart-pole, random policy ({study.backends[0][0]})",
            runs,
            "M steps/s",
            ours,
            "gymnax",
            theirs,
            check,
        )


def _beside_vmap(work: str, agent: Any, env: Any, runs: int, steps: int, baseline_steps: int = _BASELINE_STEPS) -> Row:
    """Through `rl.sweep`, beside the bare loop over the same step under `vmap`."""
    experiments = Batch.of([Experiment(agent.prepare(env), env)]).take(np.zeros(runs, int))
    words, _ = chunks.run_words(np.arange(runs, dtype=np.uint32))
    setups = jax.device_put(chunks.training_setups(experiments, words, None))
    advance = jax.jit(backends.advancing(xla.repeat))
    start = chunks.start(setups)
    theirs, carry = rate(lambda: advance(setups, start, baseline_steps), runs * baseline_steps)
    ours, study = sweep_rate(agent, env, runs, steps)
    check = f"return {_mean_return(agent, env, baseline_steps):.2f} and {np.nanmean(carry.tally.returns.mean):.2f}"
    return Row(f"{work} ({study.backends[0][0]})", runs, "M steps/s", ours, "the same step under vmap", theirs, check)


def reinforce() -> Iterator[Row]:
    runs = 4096 if ON_CPU else 65_536
    agent = rl.agent("reinforce")
    yield _beside_vmap("Linear REINFORCE, cart-pole", agent, rl.env("cartpole"), runs, _steps(runs, 50_000))


def taxi() -> Iterator[Row]:
    runs, steps = (1024, 200_000) if ON_CPU else (16_384, 2_000_000)
    yield _beside_vmap("Q-learning, Taxi", rl.agent("q-learning"), rl.env("gymnasium:Taxi-v4"), runs, steps)


def dyna_q() -> Iterator[Row]:
    runs, steps = (1024, 20_000) if ON_CPU else (16_384, 100_000)
    agent = rl.agent("dyna-q", planning_steps=50, model="last")
    yield _beside_vmap("Dyna-Q, 50 planning steps, maze", agent, rl.env("maze"), runs, steps, baseline_steps=2000)
