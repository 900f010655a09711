"""The Linen module of `Conv`. It has a file of its own so that Flax is imported only when it is used."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

_WIDEST_KEPT_WHOLE = 16


class ConvolutionalModule(nn.Module):
    """From a batch of encoded observations to [batch, outputs]."""

    channels: int
    depth: int
    width: int
    outputs: int

    @nn.compact
    def __call__(self, observations: Any) -> Array:
        features = []
        for part in jax.tree.leaves(observations):
            is_image = part.ndim in (3, 4)
            if is_image:
                part = self._convolve(part if part.ndim == 4 else part[..., None])
            features.append(part.reshape(len(part), -1))
        hidden = nn.relu(nn.Dense(self.width)(jnp.concatenate(features, axis=1)))
        return nn.Dense(self.outputs)(hidden)

    def _convolve(self, images: Array) -> Array:
        """[batch, height, width, channel]"""
        for _ in range(self.depth):
            stride = 2 if max(images.shape[1:3]) > _WIDEST_KEPT_WHOLE else 1
            images = nn.relu(nn.Conv(self.channels, (3, 3), stride)(images))
        return images
