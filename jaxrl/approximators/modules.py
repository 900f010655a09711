"""The Linen modules of the built-in networks. They have a file of their own so that Flax is imported only for them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels.convolutions import convolution
from jaxrl.kernels.perceptrons import ACTIVATIONS

_WIDEST_KEPT_WHOLE = 16
# A gate that starts near σ(3) = 0.95 keeps a memory, and passes a gradient, for tens of steps.
_KEEP_BIAS = 3.0


def _normalised(sums: Array, layer_norm: bool) -> Array:
    return nn.LayerNorm()(sums) if layer_norm else sums


def _as_rows(observations: Any) -> Array:
    """[batch, entry]"""
    return jnp.concatenate([part.reshape(len(part), -1) for part in jax.tree.leaves(observations)], axis=1)


class NormalisedPerceptronModule(nn.Module):
    """From a batch of encoded observations to [batch, outputs], with layer normalisation before each activation."""

    width: int
    depth: int
    activation: str
    outputs: int

    @nn.compact
    def __call__(self, observations: Any) -> Array:
        hidden = _as_rows(observations)
        for _ in range(self.depth):
            hidden = ACTIVATIONS[self.activation](nn.LayerNorm()(nn.Dense(self.width)(hidden)))
        return nn.Dense(self.outputs)(hidden)


class RecurrentModule(nn.Module):
    """A dense layer, a gated recurrent unit (Cho and others, 2014) and a linear output, along a batch of sequences.

        r = σ(Wᵣ x + Uᵣ h),    z = σ(W_z x + U_z h),    h ← z h + (1 − z) tanh(W x + r U h)

    Rows are in order of time and then of sequence, [time · sequence, ...]. Gives each row's outputs and next h.
    `stored` is each row's h as it was when the agent acted. It is read at the first time, and where `is_first` marks
    an episode's first step.
    """

    width: int
    outputs: int
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Any, stored: Array, is_first: Array, times: int) -> tuple[Array, Array]:
        features = nn.relu(_normalised(nn.Dense(self.width)(_as_rows(observations)), self.layer_norm))
        # The inputs' terms need no earlier step, so they are one product for all times.
        from_inputs = nn.Dense(3 * self.width)(features)
        weights = self.param("recurrent", nn.initializers.lecun_normal(), (self.width, 3 * self.width))

        def advance(hidden: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            from_inputs, stored, is_first = step
            hidden = jnp.where(is_first[:, None], stored, hidden)
            input_reset, input_keep, input_candidate = jnp.split(from_inputs, 3, axis=1)
            hidden_reset, hidden_keep, hidden_candidate = jnp.split(hidden @ weights, 3, axis=1)
            reset = nn.sigmoid(input_reset + hidden_reset)
            keep = nn.sigmoid(input_keep + hidden_keep + _KEEP_BIAS)
            hidden = keep * hidden + (1 - keep) * jnp.tanh(input_candidate + reset * hidden_candidate)
            return hidden, hidden

        steps = jax.tree.map(lambda rows: rows.reshape(times, -1, *rows.shape[1:]), (from_inputs, stored, is_first))
        _, hidden = jax.lax.scan(advance, stored[: len(stored) // times], steps)
        hidden = hidden.reshape(stored.shape)
        # What is seen now reaches the output at once, and not only through a gate that starts nearly shut.
        return nn.Dense(self.outputs)(jnp.concatenate([hidden, features], axis=1)), hidden


class ConvolutionalModule(nn.Module):
    """From a batch of encoded observations to [batch, outputs]."""

    channels: int
    depth: int
    width: int
    outputs: int
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Any) -> Array:
        features = []
        for part in jax.tree.leaves(observations):
            is_image = part.ndim in (3, 4)
            if is_image:
                part = self._convolve(part if part.ndim == 4 else part[..., None])
            features.append(part.reshape(len(part), -1))
        hidden = nn.relu(_normalised(nn.Dense(self.width)(jnp.concatenate(features, axis=1)), self.layer_norm))
        return nn.Dense(self.outputs)(hidden)

    def _convolve(self, images: Array) -> Array:
        """[batch, height, width, channel]"""
        for _ in range(self.depth):
            stride = 2 if max(images.shape[1:3]) > _WIDEST_KEPT_WHOLE else 1
            layer = nn.Conv(self.channels, (3, 3), stride, conv_general_dilated=convolution)
            images = nn.relu(_normalised(layer(images), self.layer_norm))
        return images
