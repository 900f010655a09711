"""What an NVIDIA GPU offers the kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.values import Target

_OLDEST_JAX = 0, 11, 2
# Ampere.
_OLDEST_CAPABILITY = 8.0
# The driver keeps 1 KiB of shared memory for each block, and Mosaic a few bytes.
_RESERVED_BYTES = 2048
# What a block may have on any card since Ampere.
_LEAST_BYTES = 99 * 1024

# One thread takes a whole run, so all but the smallest matrix products are left to XLA.
TARGET = Target(
    dtypes={np.dtype(name) for name in ("bool", "int32", "uint32", "float32")}, expansions={}, most_product_terms=2**10
)


class Card(NamedTuple):
    """`most_shared_bytes` is the shared memory that one block may ask for, which is a multiprocessor's less 1 KiB."""

    capability: float
    most_shared_bytes: int

    @classmethod
    def of(cls, device: Any) -> "Card":
        """Raises `Unsupported`, with the reason, if kernels cannot run on this device."""
        is_nvidia = "cuda" in device.client.platform_version.lower()
        if not is_nvidia or float(device.compute_capability) < _OLDEST_CAPABILITY:
            raise Unsupported(
                f"the device is {device.device_kind}, not a CPU or an NVIDIA GPU of compute capability "
                f"{_OLDEST_CAPABILITY} or more"
            )
        if jax.__version_info__ < _OLDEST_JAX:
            raise Unsupported(f"jax {jax.__version__} is older than {'.'.join(map(str, _OLDEST_JAX))}")
        return cls(float(device.compute_capability), getattr(device, "shared_memory_per_block_optin", _LEAST_BYTES))

    @property
    def shared_bytes(self) -> int:
        """What a block takes at most, which leaves room for two on each multiprocessor."""
        return (self.most_shared_bytes + 1024) // 2 - _RESERVED_BYTES

    @property
    def has_wgmma(self) -> bool:
        """The tensor cores' instruction that the network kernels use. Hopper has it, and no GPU before or since."""
        return int(self.capability) == 9
