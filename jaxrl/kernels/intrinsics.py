"""Operations on lanes that Pallas lacks: per-lane loads and stores, and some arithmetic.

A lane vector has one element for each of a block's 128 threads, so each function here is one scalar instruction.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, memref, vector

from jaxrl.kernels.warp_perceptron import TEAM

WIDTH = 128
LANES = plgpu.Layout.WG_STRIDED((WIDTH,), vec_size=1)

# Giles (2010), "Approximating the erfinv function": the single-precision polynomials that XLA also uses.
_ERF_INV_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503, -0.00417768164,
    0.246640727, 1.50140941,
)  # fmt: skip
_ERF_INV_TAIL = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
    1.00167406, 2.83297682,
)  # fmt: skip


def _own(lanes: Any) -> Any:
    """This thread's element."""
    return vector.extract(lanes.registers.flat[0], dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([0]))


def _as_lanes(scalar: Any, like: Any, dtype: Any) -> Any:
    registers = np.array([vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)], object)
    signed = None if dtype == jnp.float32 else dtype == jnp.int32
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=signed)


def _returning(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((WIDTH,), dtype, layout=LANES)


def _unbounded(table: Any) -> Any:
    """The same table, at an address whose origin LLVM cannot see.

    Shared memory is declared to it as an array of no bytes. It concludes that no two accesses there overlap, and
    moves loads past stores or drops the stores.
    """
    if not mgpu.utils.is_smem_ref(table):
        return table
    word, pointer = ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(table)
    address: Any = llvm.inline_asm(word, [llvm.ptrtoint(word, pointer)], "mov.b32 $0, $1;", "=r,r")
    return mgpu.utils.ptr_as_memref(llvm.inttoptr(pointer.type, address), table.type)


def _address(table: Any, index: Any) -> list[Any]:
    """A run's own table is [entry, lane]. A shared one is [entry]."""
    entry = arith.index_cast(ir.IndexType.get(), _own(index))
    _, *lanes = ir.MemRefType(table.type).shape
    thread = gpu.thread_id(gpu.Dimension.x)
    return [entry, *(arith.divui(thread, mgpu.c(WIDTH // count, thread.type)) for count in lanes)]


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LANES), return_type=_returning(jnp.int32))
def load(_: Any, table: Any, index: Any) -> Any:
    return _as_lanes(memref.load(_unbounded(table), _address(table, index)), index, jnp.int32)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LANES, LANES))
def store(_: Any, table: Any, index: Any, word: Any) -> None:
    memref.store(_own(word), _unbounded(table), _address(table, index))


def _instruction(emit: Callable[..., Any], *args: Array) -> Array:
    dtype = args[0].dtype

    @plgpu.inline_mgpu(arg_types=(LANES,) * len(args), return_type=_returning(dtype))
    def per_thread(_: Any, *lanes: Any) -> Any:
        return _as_lanes(emit(*map(_own, lanes)), lanes[0], dtype)

    return per_thread(*args)


def member(like: Array) -> Array:
    """This thread's place in its team."""

    def emit(word: Any) -> Any:
        return arith.andi(arith.index_cast(word.type, gpu.thread_id(gpu.Dimension.x)), mgpu.c(TEAM - 1, word.type))

    return _instruction(emit, like)


def _shuffle(pattern: str, value: Any, number: int) -> Any:
    """Another member's value. As assembly with no side effects, equal shuffles become one."""
    return llvm.inline_asm(value.type, [value], f"shfl.sync.{pattern}.b32 $0, $1, {number}, 31, -1;", "=f,f")


def _team_sum(value: Any) -> Any:
    for bit in range(TEAM.bit_length() - 1):
        value = arith.addf(value, _shuffle("bfly", value, 1 << bit))
    return value


def team_dot(table: Any, stride: int, top: Array, *held: Array) -> Array:
    """Σᵢ xᵢ · table[top + i · stride], where member m holds xₘ, xₘ₊₃₂, and so on."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[LANES] * (1 + len(held))), return_type=_returning(jnp.float32))
    def per_thread(_: Any, table: Any, top: Any, *held: Any) -> Any:
        (first,), total = _address(table, top), mgpu.c(0.0, ir.F32Type.get())
        for row in range(TEAM * len(held)):
            word = memref.load(table, [arith.addi(first, mgpu.c(row * stride, first.type))])
            value = _shuffle("idx", _own(held[row // TEAM]), row % TEAM)
            total = math.fma(value, arith.bitcast(value.type, word), total)
        return _as_lanes(total, top, jnp.float32)

    return per_thread(table, top, *held)


def _multiply_high(first: Array, second: Array) -> Array:
    extended = arith.mului_extended if first.dtype == jnp.uint32 else arith.mulsi_extended
    return _instruction(lambda *words: extended(*words)[1], first, second)


def _erf_inv(x: Array) -> Array:
    w = -_instruction(math.log1p, -x * x)
    central = w < 5.0
    w = lax.select(central, w - 2.5, lax.sqrt(w) - 3.0)
    total = jnp.zeros_like(x)
    for centre, tail in zip(_ERF_INV_CENTRE, _ERF_INV_TAIL, strict=True):
        total = total * w + lax.select(central, jnp.full_like(x, centre), jnp.full_like(x, tail))
    return lax.select(lax.abs(x) == 1.0, jnp.full_like(x, np.inf), total) * x


def _divide_exactly(x: Any, y: Any) -> Any:
    """Mosaic's own division can be out by two units in the last place."""
    return llvm.inline_asm(x.type, [x, y], "div.rn.f32 $0, $1, $2;", "=f,f,f")


def _remainder(x: Array, y: Array) -> Array:
    """As C's fmod, which Mosaic lacks. It is exact while the quotient is below 2⁴⁶."""
    rest, size = lax.abs(x), lax.abs(y)
    for _ in range(2):
        # The first quotient can be out by as much as its own rounding, so the second has few digits.
        rest = _instruction(math.fma, -_instruction(math.floor, _instruction(_divide_exactly, rest, size)), size, rest)
    rest = lax.select(rest < 0, rest + size, rest)
    return lax.select(lax.abs(x) < size, x, _instruction(math.copysign, rest, x))


def to_integer(x: Array, dtype: Any) -> Array:
    """As XLA converts: NaN gives 0 and the ends saturate. Pallas leaves both undefined."""
    limits = np.iinfo(dtype)
    inside = lax.clamp(np.float32(limits.min), x, np.nextafter(np.float32(limits.max), np.float32(0)))
    converted = lax.select(x == x, inside, jnp.zeros_like(x)).astype(dtype)
    return lax.select(x > inside, jnp.full_like(converted, limits.max), converted)


_MATH: dict[str, Any] = {
    **{name: getattr(math, name) for name in ("acos", "asin", "atan", "atan2", "ceil", "cosh", "erf", "expm1")},
    **{name: getattr(math, name) for name in ("floor", "log1p", "round", "sinh", "tan")},
    "pow": math.powf,
    "round_to_even": math.roundeven,
}
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "mulhi": _multiply_high,
    "erf_inv": _erf_inv,
    "team_sum": functools.partial(_instruction, _team_sum),
    "rem": lambda x, y: _remainder(x, y) if x.dtype == jnp.float32 else lax.rem(x, y),
    **{name: functools.partial(_instruction, emit) for name, emit in _MATH.items()},
}
