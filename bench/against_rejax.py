"""SAC and TD3 on the pendulum and PQN on the cart-pole, beside rejax at the same settings."""

import functools
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl as rl
from bench.timing import ON_CPU, Row, rate, sweep_rate

_WARM_UP = 1000
_CAPACITY = 20_000
_BATCH = 256
_RATE = 1e-3
_TARGET_RATE = 0.01
_EXPLORING_STEPS = 40_960
_EPISODES = 16
_ENVIRONMENTS = {"sac": "pendulum", "td3": "pendulum", "pqn": "cartpole"}
# Four evaluations, evenly spaced, up to these budgets.
_CURVE_STEPS = {"sac": 8000, "td3": 8000, "pqn": 204_800}
_TIMED_STEPS = {"sac": 3000, "td3": 3000, "pqn": 204_800}


@functools.cache
def five_results(name: str) -> Any:
    """gymnax's environment of this class, with the five results of `step` that rejax expects."""
    from gymnax.environments import classic_control

    class FiveResults(getattr(classic_control, name)):  # type: ignore[misc]
        def step(self, *args: Any) -> tuple[Any, ...]:
            obs, state, reward, terminated, truncated, info = super().step(*args)
            return obs, state, reward, terminated | truncated, info

    return FiveResults()


def ours(name: str) -> Any:
    if name == "pqn":
        epsilon = rl.schedules.Ramp(1.0, 0.05, _EXPLORING_STEPS)
        shapes = {"environments": 16, "rollout": 32, "epochs": 2, "minibatches": 4}
        return rl.agent("pqn", learning_rate=_RATE, epsilon=epsilon, trace_decay=0.9, rescale=False, **shapes)
    shared = {"learning_rate": _RATE, "target_rate": _TARGET_RATE, "warm_up": _WARM_UP, "rescale": False}
    # rejax measures noise in the action's own units, which are twice ours here.
    noise = {"exploration_noise": 0.15, "target_noise": 0.1, "target_noise_clip": 0.25} if name == "td3" else {}
    return rl.agent(name, capacity=_CAPACITY, batch_size=_BATCH, **shared, **noise)


def theirs(name: str, steps: int, evaluations: int) -> Any:
    import rejax

    shared = {"total_timesteps": steps, "eval_freq": steps // evaluations, "learning_rate": _RATE}
    shared["skip_initial_evaluation"] = True
    if name == "pqn":
        shapes = {"num_envs": 16, "num_steps": 32, "num_epochs": 2, "num_minibatches": 4}
        exploring = _EXPLORING_STEPS / steps
        return rejax.PQN.create(
            env=five_results("CartPole"), exploration_fraction=exploring, max_grad_norm=10.0, **shapes, **shared
        )
    shared |= {"env": five_results("Pendulum"), "buffer_size": _CAPACITY, "fill_buffer": _WARM_UP}
    shared |= {"batch_size": _BATCH, "polyak": 1 - _TARGET_RATE}
    if name == "sac":
        return rejax.SAC.create(**shared)
    return rejax.TD3.create(actor_kwargs={"activation": "relu"}, critic_kwargs={"activation": "relu"}, **shared)


def _their_returns(name: str, steps: int, evaluations: int) -> Any:
    """A jitted function from keys to evaluation returns, [run, evaluation]."""
    from rejax.evaluate import evaluate

    def callback(algorithm: Any, state: Any, key: Any) -> Any:
        def centre(obs: Any, _: Any) -> Any:
            """Their SAC samples when it is evaluated. Ours takes the centre, which scores higher."""
            gaussian = algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist")
            return algorithm.actor.action_scale * jnp.tanh(gaussian.mean()[0, 0])

        act = centre if name == "sac" else algorithm.make_act(state)
        limit = algorithm.env_params.max_steps_in_episode
        return evaluate(act, key, algorithm.env, algorithm.env_params, _EPISODES, limit)[1].mean()

    algorithm = theirs(name, steps, evaluations).replace(eval_callback=callback)
    return jax.jit(jax.vmap(lambda key: algorithm.train(key)[1]))


def speed(name: str) -> Iterator[Row]:
    runs = 8 if ON_CPU else 1024
    steps = _TIMED_STEPS[name]
    train = _their_returns(name, steps, evaluations=1)
    keys = jax.random.split(jax.random.key(0), runs)
    their_speed, returns = rate(lambda: train(keys), runs * steps)
    our_speed, study = sweep_rate(ours(name), _ENVIRONMENTS[name], runs, steps)
    work = f"{name.upper()}, {_ENVIRONMENTS[name]} ({study.backends[0][0]})"
    check = f"return {study.summary['return'][0]:.0f} and {returns.mean():.0f}"
    yield Row(work, runs, "k steps/s", 1000 * our_speed, "rejax", 1000 * their_speed, check)


def curves(name: str) -> Iterator[Row]:
    """The mean return of the policy after each budget, on as many episodes for both."""
    runs = 16
    steps = _CURVE_STEPS[name]
    returns = np.asarray(_their_returns(name, steps, evaluations=4)(jax.random.split(jax.random.key(0), runs)))
    with tempfile.TemporaryDirectory() as folder:
        for mark, other in zip(range(steps // 4, steps + 1, steps // 4), returns.T, strict=True):
            # The study grows, so each budget gets a final evaluation and no step is taken twice.
            options: dict[str, Any] = {"out": folder, "keep_buffers": True, "progress": False}
            own = rl.sweep(ours(name), _ENVIRONMENTS[name], seeds=runs, steps=mark, **options).scores[0]
            errors = " and ".join(f"{each.std(ddof=1) / math.sqrt(runs):.0f}" for each in (own, other))
            work = f"{name.upper()} after {mark:,} steps"
            yield Row(work, runs, "return", own.mean(), "rejax", other.mean(), f"standard errors {errors}")
