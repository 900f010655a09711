"""How well the deep agents learn with their defaults, and in the kernels' precision."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxrl as rl
from bench.timing import Row
from jaxrl.approximators.networks import NetworkFunction
from jaxrl.core.spaces import Space
from jaxrl.kernels.perceptrons import Layers


def _row(work: str, agent: rl.Agent[Any], seeds: int, steps: int) -> Row:
    summary = rl.sweep(agent, "cartpole", seeds=seeds, steps=steps, progress=False).summary
    interval = f"95% interval {summary['return_low'][0]:.0f} to {summary['return_high'][0]:.0f}"
    return Row(f"{work} on cart-pole, {steps:,} steps", seeds, "return", summary["return"][0], check=interval)


def defaults() -> Iterator[Row]:
    for name, fields in ("ppo", {}), ("dqn", {}), ("reinforce", {"approximator": "mlp"}):
        yield _row(f"`{name}`" + " with an MLP" * bool(fields), rl.agent(name, **fields), 32, 500_000)


def _rounded(array: Array) -> Array:
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)


def _in_bfloat16(layers: Layers, inputs: Array) -> Array:
    """Rounds what the kernels round. Differentiating a rounding rounds the gradient, as they do too."""
    rounded: Any = _rounded if len(inputs) >= 64 else jnp.asarray
    for depth, (weights, biases) in enumerate(layers):
        inputs = rounded(jnp.tanh(inputs) if depth else inputs) @ rounded(weights) + biases[None]
    return inputs


@rl.struct
class _RoundedMLP:
    def init(self, key: Array, space: Space, outputs: int) -> NetworkFunction:
        return NetworkFunction(rl.approximators.MLP().init(key, space, outputs).weights, _in_bfloat16, space)


def precision() -> Iterator[Row]:
    """Needs no GPU. The tests compare the kernels' own curves where there is one."""
    ppo = functools.partial(rl.agent, "ppo")
    for steps in 25_600, 102_400:
        yield _row("`ppo` in float32", ppo(), 64, steps)
        yield _row("`ppo` with operands rounded to bfloat16", ppo(approximator=_RoundedMLP()), 64, steps)
