"""PPO and DQN beside rejax, at the same settings."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxrl as rl
from bench.against_rejax import five_results
from bench.timing import ON_CPU, Row, rate, sweep_rate, timed

_EXPLORING_STEPS = 5000


def ours(name: str, width: int) -> Any:
    if name == "ppo":
        return rl.agent("ppo", learning_rate=3e-4, entropy_bonus=0.01, width=width)
    epsilon = rl.schedules.Ramp(1.0, 0.05, _EXPLORING_STEPS)
    return rl.agent(
        "dqn",
        learning_rate=3e-4,
        epsilon=epsilon,
        capacity=10_000,
        target_period=500,
        warm_up=1000,
        rescale=False,
        lookahead=1,
        width=width,
    )


def theirs(name: str, width: int, steps: int, evaluations: int = 1) -> Any:
    import rejax

    shared = {
        "env": five_results("CartPole"),
        "total_timesteps": steps,
        "eval_freq": steps // evaluations,
        "learning_rate": 3e-4,
    }
    shared["skip_initial_evaluation"] = True
    if name == "ppo":
        network = {"activation": "tanh", "hidden_layer_sizes": (width, width)}
        return rejax.PPO.create(
            **shared,
            agent_kwargs=network,
            num_envs=4,
            num_steps=128,
            num_epochs=4,
            num_minibatches=4,
        )
    algorithm = rejax.DQN.create(
        **shared,
        agent_kwargs={"activation": "relu"},
        num_envs=10,
        buffer_size=10_000,
        batch_size=128,
        fill_buffer=1000,
        target_update_freq=500,
        polyak=0.0,
        exploration_fraction=_EXPLORING_STEPS / steps,
        max_grad_norm=10.0,
    )
    return algorithm.replace(agent=algorithm.agent.clone(hidden_layer_sizes=(width, width)))


def _their_returns(algorithm: Any, episodes: int) -> Any:
    """A jitted function from keys to evaluation returns, [run, evaluation], on as many episodes as ours are."""
    from rejax.evaluate import evaluate

    def callback(algorithm: Any, state: Any, key: Any) -> Any:
        return evaluate(algorithm.make_act(state), key, algorithm.env, algorithm.env_params, episodes, 500)[1].mean()

    return jax.jit(jax.vmap(lambda key: algorithm.replace(eval_callback=callback).train(key)[1]))


def _keys(runs: int) -> Any:
    return jax.random.split(jax.random.key(0), runs)


def _usual_runs(name: str) -> int:
    return 16 if ON_CPU else {"ppo": 2048, "dqn": 1024}[name]


def _compared(name: str, runs: int, width: int, steps: int) -> Row:
    train = _their_returns(theirs(name, width, steps), 16)
    their_speed, returns = rate(lambda: train(_keys(runs)), runs * steps)
    speed, study = sweep_rate(ours(name, width), "cartpole", runs, steps)
    work = f"{name.upper()}, cart-pole, width {width} ({study.backends[0][0]})"
    check = f"return {study.summary['return'][0]:.0f} and {returns.mean():.0f}"
    return Row(work, runs, "M steps/s", speed, "rejax", their_speed, check)


def speed(name: str) -> Iterator[Row]:
    usual = _usual_runs(name)
    for runs, width in (usual, 64), (1, 64), (256, 64), (usual, 128):
        steps = 51_200 if not ON_CPU or runs * width <= 1024 else 10_240 if runs > 16 else 25_600
        yield _compared(
            name,
            runs,
            width,
            steps * (4 if (runs == 1 if ON_CPU else (name, runs, width) == ("ppo", usual, 64)) else 1),
        )


def compilation() -> Iterator[Row]:
    """At a run count that no other suite has, so that nothing is compiled already."""
    for name in "ppo", "dqn":
        runs = _usual_runs(name) // 2
        train = _their_returns(theirs(name, 64, 51_200), 16)
        their_seconds = timed(lambda: train.lower(_keys(runs)).compile())[0]  # noqa: B023
        sweep = functools.partial(rl.sweep, ours(name, 64), "cartpole", seeds=runs, steps=512, progress=False)
        yield Row(f"Compiling {name.upper()}", runs, "s", timed(sweep)[0] - timed(sweep)[0], "rejax", their_seconds)


def curves() -> Iterator[Row]:
    """The mean return of the policy after each budget, over 32 seeds."""
    runs = 32
    marks = (25_600, 51_200, 102_400)
    for name in "ppo", "dqn":
        train = _their_returns(theirs(name, 64, marks[-1], marks[-1] // marks[0]), 16)
        returns = np.asarray(train(_keys(runs)))
        for steps in marks:
            own = rl.sweep(ours(name, 64), "cartpole", seeds=runs, steps=steps, progress=False).finals["return"][0]
            other = returns[:, steps // marks[0] - 1]
            errors = " and ".join(f"{each.std(ddof=1) / math.sqrt(runs):.0f}" for each in (own, other))
            yield Row(
                f"{name.upper()} after {steps:,} steps",
                runs,
                "return",
                own.mean(),
                "rejax",
                other.mean(),
                f"standard errors {errors}",
            )
