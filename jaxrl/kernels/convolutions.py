"""A two-dimensional convolution that stays fast on a CPU when each run has its own weights."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def convolution(images: Array, weights: Array, strides: Sequence[int], padding: str, **options: Any) -> Array:
    """As `lax.conv_general_dilated` with no dilation or groups, for the layouts that Flax uses.

    `images` are [batch, height, width, channel], and `weights` are [row, column, channel, feature].
    """
    # Under `vmap` the usual one has a group for each run, and its gradient then takes a CPU five times as long.
    return lax.platform_dependent(
        cpu=lambda: _patches(images, weights.shape[:2], strides, padding) @ lax.collapse(weights, 0, 3),
        default=lambda: lax.conv_general_dilated(images, weights, strides, padding, **options),
    )


def _patches(images: Array, window: Sequence[int], strides: Sequence[int], padding: str) -> Array:
    """The pixels under each place of the window, [batch, height, width, row · column · channel]."""
    margins = lax.padtype_to_pads(images.shape[1:3], window, strides, padding)
    padded = jnp.pad(images, [(0, 0), *margins, (0, 0)])
    height = padded.shape[1] - window[0] + 1
    width = padded.shape[2] - window[1] + 1
    shifted = [
        padded[:, row : row + height : strides[0], column : column + width : strides[1]]
        for row, column in itertools.product(*map(range, window))
    ]
    return jnp.concatenate(shifted, axis=-1)
