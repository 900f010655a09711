"""Choosing how a batch of runs is advanced. Every way runs the same `loop.step`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.resources import cleared_with_programs, make_room_for_programs
from jaxrl.engine import loop
from jaxrl.engine.loop import Carry
from jaxrl.interface.collection import Rollouts, Scenarios
from jaxrl.kernels import xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.program import Repeat, Repetition

NAMES = ("auto", "xla", "fused")
_OLDEST_JAX = 0, 11, 2
_OLDEST_GPU = 9.0
_WHOLE_LOOP = "the whole loop is one kernel"
_PARTS = "rollouts, or networks with bfloat16 operands, run in kernels"
_ROLLOUTS = "rollouts run in a kernel"
Advance = Callable[[Batch, Carry, Any], Carry]


@dataclasses.dataclass(frozen=True)
class Backend:
    """`advance(setups, carry, count)` makes `count` updates of every run. `reason` says why this back end ran."""

    name: str
    reason: str
    advance: Advance


def check_name(name: str) -> None:
    """Refuse what can be refused before any tracing."""
    if name not in NAMES:
        raise unknown("backend", name, NAMES)
    if name == "fused" and (obstacle := _device_obstacle()):
        raise InputError(f"The fused back end cannot run here: {obstacle}. Use backend xla or auto.")


def choose(name: str, setups: Batch, carry: Any, device: Any) -> Backend:
    """The back end for runs of these shapes, compiled."""
    make_room_for_programs()
    reason = "asked for" if name == "xla" else _device_obstacle()
    if reason is None:
        from jaxrl.kernels import fused

        obstacles = []
        in_parts = (fused.repeat_in_parts, _PARTS) if _has_wgmma(device) else (fused.repeat_with_rollouts, _ROLLOUTS)
        for repeat, how in (fused.repeat_whole, _WHOLE_LOOP), in_parts:
            try:
                return Backend("fused", how, _compiled(repeat, setups, carry, device))
            except Unsupported as cause:
                obstacles.append(f"the step uses {cause}")
            except InputError:
                raise
            except Exception as cause:  # Pallas and the driver raise many types. A fault in the step recurs below.
                obstacles.append(f"the kernel did not compile ({type(cause).__name__}: {str(cause)[:300]})")
        reason = ", and ".join(obstacles)
        if name == "fused":
            raise InputError(f"The fused back end cannot run this: {reason}. Use backend xla or auto.")
    if name != "xla" and jax.default_backend() == "cpu":
        from jaxrl.kernels import cpu
        try:
            return Backend("fused", _WHOLE_LOOP, _compiled(cpu.repeat, setups, carry, device))
        except Unsupported as cause:
            reason = str(cause)
    return Backend("xla", reason, _compiled(xla.repeat, setups, carry, device))


def _device_obstacle() -> str | None:
    """Why kernels cannot run here, or None if they can."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version.lower() or float(device.compute_capability) < _OLDEST_GPU:
        return f"the device is {device.device_kind}, not an NVIDIA GPU of compute capability {_OLDEST_GPU} or more"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"jax {jax.__version__} is older than {'.'.join(map(str, _OLDEST_JAX))}"
    return None


def _has_wgmma(device: Any) -> bool:
    """The tensor cores' instruction that the network kernels use. Hopper has it, and no GPU before or since."""
    return str(getattr(device, "compute_capability", "")).startswith("9.")


def advancing(repeat: Repeat) -> Advance:
    def advance(setups: Batch, carry: Carry, count: Array) -> Carry:
        is_done = None if setups.tree.quota is None else loop.has_met_quota
        return repeat(Repetition(loop.step, setups.tree, setups.stacked, carry, count, is_done))

    return advance


def _compiled(repeat: Any, setups: Batch, carry: Any, device: Any) -> Advance:
    leaves, structure = jax.tree.flatten((setups, carry))
    # Newer JAX deprecates SingleDeviceSharding, so the sharding is read off an array.
    sharding = jax.device_put(0, device).sharding
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) for leaf in leaves)
    program_or_obstacle = _compile(repeat, structure, shapes, jax.config.read("jax_enable_x64"))
    if isinstance(program_or_obstacle, str):
        raise Unsupported(program_or_obstacle)
    return program_or_obstacle


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _compile(repeat: Repeat, structure: Any, shapes: tuple[Any, ...], x64: bool) -> Advance | str:
    """The executable, or why there is none. The reason is returned and not raised, so that the cache keeps it."""
    options = None
    try:
        lowered = jax.jit(advancing(repeat), donate_argnums=1).lower(
            *jax.tree.unflatten(structure, shapes), np.int32(0)
        )
    except Unsupported as cause:
        return str(cause)
    return lowered.compile(options)
