"""Per-thread operations that Pallas lacks: loads, stores, warp shuffles and some arithmetic.

Every array here has one element for each of a block's 128 threads, so an operation on it is one scalar instruction in
each thread. Inside `plgpu.inline_mgpu` such an array is a `FragmentedArray`, and a scalar is an MLIR `ir.Value`.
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

from jaxrl.kernels.warp_perceptron import WARP_SIZE

# A Pallas reference to memory. Pallas has several classes for these, with no common type.
Ref = Any

BLOCK_THREADS = 128
ONE_PER_THREAD = plgpu.Layout.WG_STRIDED((BLOCK_THREADS,), vec_size=1)

# Giles (2010), "Approximating the erfinv function": the single-precision polynomials that XLA also uses.
_ERF_INV_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503, -0.00417768164,
    0.246640727, 1.50140941,
)  # fmt: skip
_ERF_INV_TAIL = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
    1.00167406, 2.83297682,
)  # fmt: skip


def _thread_scalar(array: mgpu.FragmentedArray) -> ir.Value:
    """This thread's element."""
    return vector.extract(array.registers.flat[0], dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([0]))


def _from_thread_scalar(scalar: ir.Value, like: mgpu.FragmentedArray, dtype: Any) -> mgpu.FragmentedArray:
    """The array, in the layout of `like`, in which this thread's element is `scalar`."""
    registers = np.array([vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)], object)
    is_signed = None if dtype == jnp.float32 else dtype == jnp.int32
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=is_signed)


def _array_type(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((BLOCK_THREADS,), dtype, layout=ONE_PER_THREAD)


def _hide_from_alias_analysis(table: Any) -> Any:
    """The same table, at an address whose origin LLVM cannot see.

    Shared memory is declared to LLVM as an array of no bytes. It concludes that no two accesses there overlap, and
    moves loads past stores or drops the stores.
    """
    if not mgpu.utils.is_smem_ref(table):
        return table
    int32 = ir.IntegerType.get_signless(32)
    pointer = mgpu.utils.memref_ptr(table)
    address: Any = llvm.inline_asm(int32, [llvm.ptrtoint(int32, pointer)], "mov.b32 $0, $1;", "=r,r")
    return mgpu.utils.ptr_as_memref(llvm.inttoptr(pointer.type, address), table.type)


def _memref_indices(table: ir.Value, index: mgpu.FragmentedArray) -> list[ir.Value]:
    """Where this thread's entry is: [entry] in a table that all runs share, or else [entry, the run's column]."""
    entry = arith.index_cast(ir.IndexType.get(), _thread_scalar(index))
    shape = ir.MemRefType(table.type).shape
    thread = gpu.thread_id(gpu.Dimension.x)
    if len(shape) == 1:
        return [entry]
    _, columns = shape
    threads_per_column = BLOCK_THREADS // columns
    return [entry, arith.divui(thread, mgpu.c(threads_per_column, thread.type))]


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ONE_PER_THREAD), return_type=_array_type(jnp.int32))
def load(_: mgpu.LaunchContext, table: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    """`load(table, index)` gives each thread the int32 word at its own index."""
    word = memref.load(_hide_from_alias_analysis(table), _memref_indices(table, index))
    return _from_thread_scalar(word, index, jnp.int32)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ONE_PER_THREAD, ONE_PER_THREAD))
def store(_: mgpu.LaunchContext, table: ir.Value, index: mgpu.FragmentedArray, word: mgpu.FragmentedArray) -> None:
    """`store(table, index, word)` writes each thread's int32 word at its own index."""
    memref.store(_thread_scalar(word), _hide_from_alias_analysis(table), _memref_indices(table, index))


def _elementwise(emit: Callable[..., Any], *args: Array) -> Array:
    """Applies `emit`, which builds MLIR on scalars, in each thread. The result has the first argument's type."""
    dtype = args[0].dtype

    @plgpu.inline_mgpu(arg_types=(ONE_PER_THREAD,) * len(args), return_type=_array_type(dtype))
    def per_thread(_: mgpu.LaunchContext, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _from_thread_scalar(emit(*map(_thread_scalar, arrays)), arrays[0], dtype)

    return per_thread(*args)


def thread_in_warp(like: Array) -> Array:
    """This thread's number in its warp (CUDA's lane ID), with the type of `like`."""

    def emit(scalar: ir.Value) -> ir.Value:
        thread = arith.index_cast(scalar.type, gpu.thread_id(gpu.Dimension.x))
        return arith.andi(thread, mgpu.c(WARP_SIZE - 1, scalar.type))

    return _elementwise(emit, like)


def _shuffle(mode: str, value: ir.Value, source: int) -> Any:
    """`value` as another thread of the warp has it: thread `source` for "idx", this thread XOR `source` for "bfly".

    It is written as assembly with no side effects, so that the compiler merges equal shuffles.
    """
    return llvm.inline_asm(value.type, [value], f"shfl.sync.{mode}.b32 $0, $1, {source}, 31, -1;", "=f,f")


def _warp_sum(value: ir.Value) -> ir.Value:
    """The sum over the warp, in every thread, by a butterfly reduction."""
    for bit in range(WARP_SIZE.bit_length() - 1):
        value = arith.addf(value, _shuffle("bfly", value, 1 << bit))
    return value


def warp_dot(table: Ref, stride: int, start: Array, *inputs: Array) -> Array:
    """Σᵢ xᵢ · table[start + i · stride], where the `inputs` of the warp's thread t are xₜ, xₜ₊₃₂, and so on."""
    arg_types = (plgpu.RefType(), ONE_PER_THREAD, *[ONE_PER_THREAD] * len(inputs))

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=_array_type(jnp.float32))
    def per_thread(
        _: mgpu.LaunchContext, table: ir.Value, start: mgpu.FragmentedArray, *inputs: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        (first_entry,) = _memref_indices(table, start)
        total = mgpu.c(0.0, ir.F32Type.get())
        for row in range(WARP_SIZE * len(inputs)):
            weight_word = memref.load(table, [arith.addi(first_entry, mgpu.c(row * stride, first_entry.type))])
            slot, thread = divmod(row, WARP_SIZE)
            value = _shuffle("idx", _thread_scalar(inputs[slot]), thread)
            total = math.fma(value, arith.bitcast(value.type, weight_word), total)
        return _from_thread_scalar(total, start, jnp.float32)

    return per_thread(table, start, *inputs)


def _multiply_high(first: Array, second: Array) -> Array:
    """The upper 32 bits of the 64-bit product."""
    multiply = arith.mului_extended if first.dtype == jnp.uint32 else arith.mulsi_extended

    def emit(left: ir.Value, right: ir.Value) -> ir.Value:
        _, high = multiply(left, right)
        return high

    return _elementwise(emit, first, second)


def _erf_inv(x: Array) -> Array:
    """x · p(w), where w = −log(1 − x²), with one polynomial p for the centre and another for the tails."""
    w = -_elementwise(math.log1p, -x * x)
    is_central = w < 5.0
    w = lax.select(is_central, w - 2.5, lax.sqrt(w) - 3.0)
    polynomial = jnp.zeros_like(x)
    for centre, tail in zip(_ERF_INV_CENTRE, _ERF_INV_TAIL, strict=True):
        polynomial = polynomial * w + lax.select(is_central, jnp.full_like(x, centre), jnp.full_like(x, tail))
    return lax.select(lax.abs(x) == 1.0, jnp.full_like(x, np.inf), polynomial) * x


def _divide_exactly(dividend: ir.Value, divisor: ir.Value) -> Any:
    """Correctly rounded division. Mosaic's own can be out by two units in the last place."""
    return llvm.inline_asm(dividend.type, [dividend, divisor], "div.rn.f32 $0, $1, $2;", "=f,f,f")


def _remainder(dividend: Array, divisor: Array) -> Array:
    """As `lax.rem`. For floats that is C's fmod, which Mosaic lacks. It is exact while the quotient is below 2⁴⁶."""
    if dividend.dtype != jnp.float32:
        return lax.rem(dividend, divisor)
    remainder = lax.abs(dividend)
    modulus = lax.abs(divisor)
    # A large quotient is rounded, which can leave many multiples of the modulus. A second round removes those.
    for _ in range(2):
        quotient = _elementwise(math.floor, _elementwise(_divide_exactly, remainder, modulus))
        remainder = _elementwise(math.fma, -quotient, modulus, remainder)
    remainder = lax.select(remainder < 0, remainder + modulus, remainder)
    return lax.select(lax.abs(dividend) < modulus, dividend, _elementwise(math.copysign, remainder, dividend))


def to_integer(value: Array, dtype: np.dtype[Any]) -> Array:
    """From float, as XLA converts: NaN gives 0 and the ends saturate. Pallas leaves both undefined."""
    limits = np.iinfo(dtype)
    # As a float32 the largest integer rounds up, out of range.
    largest_in_range = np.nextafter(np.float32(limits.max), np.float32(0))
    in_range = lax.clamp(np.float32(limits.min), value, largest_in_range)
    is_number = value == value
    integer = lax.select(is_number, in_range, jnp.zeros_like(value)).astype(dtype)
    return lax.select(value > in_range, jnp.full_like(integer, limits.max), integer)


# The operations that are one operation of MLIR's math dialect.
_MATH_DIALECT: dict[str, Callable[..., Any]] = {
    "acos": math.acos, "asin": math.asin, "atan": math.atan, "atan2": math.atan2, "ceil": math.ceil,
    "cosh": math.cosh, "erf": math.erf, "expm1": math.expm1, "floor": math.floor, "log1p": math.log1p,
    "round": math.round, "sinh": math.sinh, "tan": math.tan, "pow": math.powf, "round_to_even": math.roundeven,
}  # fmt: skip
# What a kernel calls in place of `jax.lax`, by the name of the operation.
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "mulhi": _multiply_high,
    "erf_inv": _erf_inv,
    "warp_sum": functools.partial(_elementwise, _warp_sum),
    "rem": _remainder,
    **{name: functools.partial(_elementwise, emit) for name, emit in _MATH_DIALECT.items()},
}
