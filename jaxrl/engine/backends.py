"""Choosing how a batch of runs is advanced. Every way runs the same `loop.step`."""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.approximators.networks import has_network
from jaxrl.core.batches import Batch
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.resources import cleared_with_programs, make_room_for_programs
from jaxrl.engine import loop, self_check
from jaxrl.engine.loop import Carry
from jaxrl.engine.self_check import Advance, Example
from jaxrl.interface.collection import Offline, SingleSteps
from jaxrl.kernels import xla
from jaxrl.kernels.cards import Card
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.program import Repeat, Repetition

NAMES = ("auto", "xla", "fused")


@dataclasses.dataclass(frozen=True)
class Backend:
    """`advance(setups, carry, count)` makes `count` updates of every run. `reason` says why this back end ran.

    If it `stops_early`, the updates after a run has met its quota cost nothing.
    """

    name: str
    reason: str
    advance: Advance
    stops_early: bool = False


@dataclasses.dataclass(frozen=True)
class Way:
    """A way to repeat a step.

    Attributes:
        options: for XLA's compiler.
        is_whole: whether the whole loop is one lane program.
        tolerance: how far it may be from plain XLA, as `self_check` measures that.
    """

    description: str
    repeat: Repeat
    options: tuple[tuple[str, Any], ...] = ()
    is_whole: bool = False
    tolerance: float = self_check.EXACT


class Failed(Exception):
    """A way that should suit the step did not work on this device. The message says how."""


PLAIN = Way("asked for", xla.repeat)
# Each loop runs on a core of its own, so XLA should not share it out. XLA hands a sum to a library only above some
# size, which would make a run's rounding depend on the size of its batch.
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_ON_ONE_CORE = Way("the step as written", xla.repeat, tuple(_CPU_OPTIONS.items()))
# What is wrong with each executable that has been checked, or None.
_faults: weakref.WeakKeyDictionary[Advance, str | None] = weakref.WeakKeyDictionary()


@functools.cache
def fused_ways(device: Any) -> list[Way]:
    """Best first. Raises `Unsupported` if the device has none."""
    if device.platform == "cpu":
        from jaxrl.kernels import cpu

        return [Way("the whole loop is one compiled function", cpu.repeat, is_whole=True)]
    return gpu_ways(Card.of(device))


def gpu_ways(card: Card) -> list[Way]:
    from jaxrl.kernels import gpu

    options = tuple(gpu.OPTIONS.items())
    whole = Way("the whole loop is one kernel", functools.partial(gpu.repeat_whole, card), options, is_whole=True)
    with_networks = Way(
        "rollouts, or networks with bfloat16 operands, run in kernels",
        functools.partial(gpu.repeat_in_parts, card),
        options,
        tolerance=self_check.WITH_BFLOAT16,
    )
    # XLA's own products on a GPU round their operands too.
    rollouts = dataclasses.replace(
        with_networks, description="rollouts run in a kernel", repeat=functools.partial(gpu.repeat_with_rollouts, card)
    )
    return [whole, with_networks, rollouts] if card.has_wgmma else [whole, rollouts]


def check_name(name: str) -> None:
    """Refuse what can be refused before any tracing."""
    if name not in NAMES:
        raise unknown("backend", name, NAMES)
    if name == "fused":
        try:
            fused_ways(jax.local_devices()[0])
        except Unsupported as cause:
            raise InputError(f"The fused back end cannot run here: {cause}. Use backend xla or auto.") from None


def ways_for(setups: Batch, carry: Carry, device: Any) -> tuple[list[Way], list[str]]:
    """The fused ways that are worth trying, and if there are none, why."""
    takes_batches = not isinstance(setups.tree.agent.collection, SingleSteps)
    if device.platform == "cpu" and takes_batches and has_network((setups.tree.agent, carry.learned)):
        return [], ["the step takes batches through a network, which XLA multiplies faster"]
    if device.platform == "cpu" and takes_batches and setups.tree.agent.sees_state:
        return [], ["the agent searches from many positions at once, which is left to XLA"]
    try:
        return fused_ways(device), []
    except Unsupported as cause:
        return [], [str(cause)]
    except ImportError as cause:  # The kernels use parts of JAX that it calls experimental.
        return [], [f"the kernels cannot be imported ({cause})"]


def choose(name: str, setups: Batch, carry: Any, device: Any, example: Example) -> Backend:
    """The back end for runs of these shapes, compiled. `example` gives such runs, on which to check a GPU's kernels."""
    make_room_for_programs()
    if name == "xla":
        return Backend("xla", PLAIN.description, compiled(PLAIN, setups, carry, device))
    if name == "auto" and isinstance(setups.tree.agent.collection, Offline):
        reason = "the agent takes a few long updates, which would not repay the time to compile them fused"
        return Backend("xla", reason, _unfused(setups, carry, device))
    ways, obstacles = ways_for(setups, carry, device)
    failures = []
    backend = None
    for way in ways:
        try:
            advance = compiled(way, setups, carry, device)
            if is_checked(device):
                require_agreement(way, advance, example, len(carry.clock.low))
        except Unsupported as cause:
            obstacles.append(f"the step uses {cause}")
        except Failed as cause:
            failures.append(str(cause))
        else:
            backend = Backend("fused", ", since ".join([way.description, *failures[:1]]), advance, way.is_whole)
            break
    reason = ", and ".join(dict.fromkeys([*failures, *obstacles]))
    if backend is None and name == "fused":
        # A fault in the step itself deserves its own message.
        jax.eval_shape(advancing(xla.repeat), setups, carry, 0)
        raise InputError(f"The fused back end cannot run this: {reason}. Use backend xla or auto.")
    backend = backend or Backend("xla", reason, _unfused(setups, carry, device))
    if failures:
        warnings.warn(f"Taking a slower way, since {failures[0]}. `jaxrl doctor` checks this device.", stacklevel=2)
    return backend


def _unfused(setups: Batch, carry: Carry, device: Any) -> Advance:
    if device.platform == "cpu":
        # A later JAX may not know the options.
        with contextlib.suppress(Failed):
            return compiled(_ON_ONE_CORE, setups, carry, device)
    return compiled(PLAIN, setups, carry, device)


def is_checked(device: Any) -> bool:
    """Few cards have been tried, and a GPU's compiler has been seen to drop writes. The CPU's is tested everywhere."""
    return bool(device.platform != "cpu")


def advancing(repeat: Repeat) -> Advance:
    def advance(setups: Batch, carry: Carry, count: Array) -> Carry:
        is_done = None if setups.tree.quota is None else loop.has_met_quota
        return repeat(Repetition(loop.step, setups.tree, setups.stacked, carry, count, is_done))

    return advance


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def compiled(way: Way, setups: Batch, carry: Any, device: Any) -> Advance:
    """Raises `Unsupported` if the step does not suit this way, and `Failed` if it should but does not compile."""
    leaves, structure = jax.tree.flatten((setups, carry))
    # Newer JAX deprecates SingleDeviceSharding, so the sharding is read off an array.
    sharding = jax.device_put(0, device).sharding
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) for leaf in leaves)
    program_or_error = _compile(way, structure, shapes, jax.config.read("jax_enable_x64"))
    if isinstance(program_or_error, Exception):
        raise type(program_or_error)(str(program_or_error))
    return program_or_error


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _compile(way: Way, structure: Any, shapes: tuple[Any, ...], x64: bool) -> Advance | Exception:
    """The executable, or why there is none. The error is returned and not raised, so that the cache keeps it."""
    arguments = *jax.tree.unflatten(structure, shapes), np.int32(0)
    try:
        return jax.jit(advancing(way.repeat), donate_argnums=1).lower(*arguments).compile(dict(way.options) or None)
    except Unsupported as cause:
        return Unsupported(str(cause))
    except Exception as cause:  # The compilers raise many types. A fault in the step recurs under plain XLA.
        if way is PLAIN or isinstance(cause, InputError):
            raise
        return Failed(f"the kernel did not compile ({_brief(cause)})")


def require_agreement(way: Way, advance: Advance, example: Example, width: int) -> None:
    """Raises `Failed` unless this executable agrees with plain XLA. Each is checked once."""
    if advance not in _faults:
        try:
            found = self_check.disagreement(advance, jax.jit(advancing(xla.repeat)), example, width, way.tolerance)
            _faults[advance] = found and f"the kernel disagreed with plain XLA ({found})"
        except jax.errors.JaxRuntimeError as error:
            _faults[advance] = f"the kernel failed to run ({_brief(error)})"
    if _faults[advance] is not None:
        raise Failed(_faults[advance])
