"""Runs a lowered Mosaic GPU kernel on the CPU, by interpreting the MLIR that the GPU's compiler would be given.

It checks the kernel's addresses, types and arithmetic with no GPU. It says nothing of speed, nor of that compiler.
"""

import jax
import numpy as np
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from scipy import special

from jaxrl.kernels import mosaic

THREADS = 128
TYPES = {"i1": np.bool_, "i32": np.int32, "i64": np.int64, "index": np.int64, "f32": np.float32}
DYNAMIC = -(2**63)


def unsigned(x):
    return x if x.dtype == bool else x.view(f"uint{8 * x.itemsize}")


def on_unsigned(function):
    return lambda *xs: function(*map(unsigned, xs))


def extended(wide, view):
    return lambda a, b: [a * b, (view(a).astype(wide) * view(b).astype(wide)) >> wide(32)]


def is_defined(name, args):
    """A flag for each thread."""
    if name in ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"):
        return args[1] != 0
    if name in ("arith.shli", "arith.shrsi", "arith.shrui"):
        return unsigned(args[1]) < 8 * args[0].itemsize
    if name in ("arith.fptosi", "arith.fptoui"):
        limits = np.iinfo(np.int32 if name == "arith.fptosi" else np.uint32)
        return (args[0].astype(float) > limits.min - 1) & (args[0].astype(float) < limits.max + 1)
    return np.True_


SAME = [
    "builtin.unrealized_conversion_cast",
    "vector.broadcast",
    "vector.extract",
    "arith.index_cast",
    "arith.sitofp",
]
OPERATIONS = {
    **dict.fromkeys(SAME, lambda x: x),
    **{f"arith.{name[:3]}{kind}": getattr(np, name) for name in ("add", "subtract", "multiply") for kind in "if"},
    **{f"math.{name}": getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "floor")},
    **{f"math.{name}": getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "sinh", "cosh", "ceil")},
    **{f"math.{name}": getattr(np, name) for name in ("asinh", "acosh", "atanh", "cbrt", "log2")},
    "arith.andi": np.bitwise_and, "arith.ori": np.bitwise_or, "arith.xori": np.bitwise_xor, "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift, "arith.shrui": on_unsigned(np.right_shift), "arith.remui": on_unsigned(np.remainder),
    "arith.divui": on_unsigned(np.floor_divide), "arith.remsi": np.fmod,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b, "arith.minsi": np.minimum, "arith.maxsi": np.maximum,
    "arith.minui": on_unsigned(np.minimum), "arith.maxui": on_unsigned(np.maximum), "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum, "arith.divf": np.divide, "arith.negf": np.negative, "arith.select": np.where,
    "arith.extui": unsigned, "arith.uitofp": unsigned, "arith.fptosi": np.int64,
    "arith.fptoui": np.int64, "arith.mului_extended": extended(np.uint64, unsigned),
    "arith.mulsi_extended": extended(np.int64, np.asarray), "vector.insert": lambda x, _: x, "math.absf": np.abs,
    "math.absi": np.abs, "math.rsqrt": lambda x: 1 / np.sqrt(x), "math.powf": np.power, "math.erf": special.erf,
    "math.roundeven": np.round, "math.round": lambda x: np.trunc(x + np.copysign(0.5, x)), "math.atan": np.arctan,
    "math.asin": np.arcsin, "math.acos": np.arccos, "math.atan2": np.arctan2, "math.copysign": np.copysign,
    "math.fma": lambda a, b, c: a.astype(float) * b + c, "math.ctpop": on_unsigned(np.bitwise_count),
    "math.ctlz": lambda x: 32 - np.frexp(unsigned(x).astype(float))[1],
}  # fmt: skip
SIGNED = [np.less, np.less_equal, np.greater, np.greater_equal]
INTEGER_TESTS = [np.equal, np.not_equal, *SIGNED, *map(on_unsigned, SIGNED)]
ORDERED_TESTS = [np.equal, np.greater, np.greater_equal, np.less, np.less_equal, lambda a, b: (a < b) | (a > b)]
FLOAT_TESTS = {
    **dict(enumerate(ORDERED_TESTS, 1)),
    7: lambda a, b: ~np.isnan(a) & ~np.isnan(b),
    **{
        code: lambda a, b, test=test: test(a, b) | np.isnan(a) | np.isnan(b)
        for code, test in enumerate(ORDERED_TESTS, 8)
    },
    14: lambda a, b: np.isnan(a) | np.isnan(b),
}
ASSEMBLY = {"div.rn.f32": np.divide}
SHUFFLES = {"shfl.sync.bfly.b32": np.bitwise_xor, "shfl.sync.idx.b32": lambda thread, source: thread & ~31 | source}
IGNORED = {"gpu.barrier", "gpu.terminator", "scf.yield", "scf.condition", "gpu.dynamic_shared_memory"}


def dtype_of(value):
    return TYPES.get(str(getattr(value.type, "element_type", value.type)))


def checked(memory, indices, active):
    indices = tuple(np.broadcast_to(index, THREADS)[active] for index in indices)
    assert all(np.all((index >= 0) & (index < size)) for index, size in zip(indices, memory.shape, strict=True))
    return indices


def subview(op, memory, *dynamic):
    dynamic = iter(dynamic)
    offsets = [int(np.ravel(next(dynamic))[0]) if at == DYNAMIC else at for at in op.attributes["static_offsets"]]
    view = memory[tuple(slice(at, at + n) for at, n in zip(offsets, op.attributes["static_sizes"], strict=True))]
    return view.reshape(op.result.type.shape, copy=False)


def require_whole_warps(active):
    by_warp = active.reshape(-1, 32)
    assert np.array_equal(by_warp.any(axis=1), by_warp.all(axis=1)), "some threads of a warp would wait for ever"


def run_loop(op, carried, values, block):
    """Each thread leaves when its own condition fails, and keeps the values that it then had."""
    test, body = (region.blocks[0] for region in op.regions)
    outside = active = values["active"]
    results = None
    while True:
        values.update(zip(test.arguments, carried, strict=True))
        run(test, values, block)
        goes_on, *passed = (values[operand] for operand in list(test.operations)[-1].operands)
        results = [np.where(active, new, old) for new, old in zip(passed, results or passed, strict=True)]
        active = values["active"] = active & goes_on
        if not active.any():
            values["active"] = outside
            return results
        values.update(zip(body.arguments, passed, strict=True))
        run(body, values, block)
        carried = [values[operand] for operand in list(body.operations)[-1].operands]


def evaluate(op, args, values, block):
    name = op.name
    active = values["active"]
    assert np.all(is_defined(name, args) | ~active), f"undefined {name}"
    if name in OPERATIONS:
        return OPERATIONS[name](*args)
    if name in ("arith.constant", "llvm.mlir.constant"):
        constant = op.attributes["value"]
        return np.array(constant.get_splat_value().value if hasattr(constant, "is_splat") else constant.value)
    if name in ("gpu.thread_id", "gpu.block_dim", "gpu.block_id"):
        along_x, elsewhere = {"gpu.thread_id": (np.arange(THREADS), 0), "gpu.block_dim": (THREADS, 1)}.get(
            name, (block, 0)
        )
        return along_x if "x" in str(op.attributes["dimension"])[-3:] else elsewhere
    if name in ("arith.cmpi", "arith.cmpf"):
        return (INTEGER_TESTS if name == "arith.cmpi" else FLOAT_TESTS)[op.attributes["predicate"].value](*args)
    if name in ("arith.bitcast", "vector.bitcast"):
        return args[0].view(dtype_of(op.result))
    if name in ("llvm.mlir.undef", "ub.poison"):
        return 0
    if name == "llvm.inline_asm" and op.attributes["asm_string"].value.startswith("bar.warp.sync"):
        require_whole_warps(active)
        return []
    if name == "llvm.inline_asm" and args:
        instruction, *operands = op.attributes["asm_string"].value.replace(",", "").split()
        if instruction in SHUFFLES:
            require_whole_warps(active)
            return np.broadcast_to(args[0], THREADS)[SHUFFLES[instruction](np.arange(THREADS), int(operands[2]))]
        return ASSEMBLY[instruction](*args)
    if name in ("memref.load", "vector.load"):
        loaded = np.zeros(THREADS, args[0].dtype)
        loaded[active] = args[0][checked(args[0], args[1:], active)]
        return loaded
    if name in ("memref.store", "vector.store"):
        args[1][checked(args[1], args[2:], active)] = np.broadcast_to(args[0], THREADS)[active]
        return []
    if name == "memref.subview":
        return subview(op, *args)
    if name in ("memref.collapse_shape", "memref.cast"):
        return args[0].reshape(op.result.type.shape, copy=False)
    if name == "scf.while":
        return run_loop(op, args, values, block)
    assert op.results or name in IGNORED, f"the emulator lacks {name}"
    return None


def run(body, values, block):
    for op in (each.operation for each in body.operations):
        if op.name == "gpu.launch":
            for index in range(int(values[op.opview.gridSizeX])):
                values["shared"] = np.full(int(values[op.opview.dynamicSharedMemorySize]), 0xAB, np.uint8)
                run(op.regions[0].blocks[0], values, index)
        elif op.name == "memref.view":
            shape = op.result.type.shape
            start = int(values[op.operands[1]])
            values[op.result] = values["shared"][start : start + 4 * np.prod(shape)].view(np.int32).reshape(shape)
        elif "mosaic_gpu.from_kernel_arg_idx" in op.attributes:
            values[op.result] = values["buffers"][op.attributes["mosaic_gpu.from_kernel_arg_idx"].value]
        elif all(operand in values for operand in op.operands) and op.name != "func.return":
            results = evaluate(op, [values[operand] for operand in op.operands], values, block)
            if results is not None:
                for result, value in zip(op.results, results if isinstance(results, list) else [results], strict=True):
                    is_memory = isinstance(result.type, ir.MemRefType) or dtype_of(result) is None
                    values[result] = value if is_memory else np.asarray(value).astype(dtype_of(result))
        else:
            # Set-up that the kernel never reads may be skipped, but not a loop or a store.
            assert op.name != "scf.while" and (op.results or op.name == "func.return"), f"cannot run {op}"


def install(monkeypatch):
    """From now on, `plgpu.kernel` gives a function that lowers the kernel for a GPU and emulates the result."""
    real_kernel, serialise, modules = plgpu.kernel, mosaic_core._run_serde_pass, []

    def keep(module, **options):
        modules.append(ir.Module.parse(str(module), module.context))
        return serialise(module, **options)

    def kernel(body, **options):
        def launch(*args):
            closed = jax.make_jaxpr(real_kernel(body, **options))(*args)

            def pure(*arrays):
                refs = [jax.new_ref(array) for array in arrays[len(args) :]]
                return *jax.core.eval_jaxpr(closed.jaxpr, refs, *arrays[: len(args)]), *(ref[...] for ref in refs)

            inputs = [*args, *(ref[...] for ref in closed.consts)]
            traced = jax.jit(pure, keep_unused=True).trace(*inputs)
            main = traced.lower(lowering_platforms=("cuda",)).compiler_ir().body.operations[0]
            emulate = emulation(main, modules.pop())
            contents = jax.pure_callback(emulate, jax.eval_shape(pure, *inputs), *inputs)
            for ref, content in zip(closed.consts, contents, strict=True):
                ref[...] = content

        return launch

    monkeypatch.setattr(mosaic_core, "_run_serde_pass", keep)
    monkeypatch.setattr(plgpu, "kernel", kernel)
    monkeypatch.setattr(mosaic, "_hide_from_alias_analysis", lambda table: table)


def emulation(main, module):
    """`main`, which only calls the kernel, as a NumPy function."""
    arguments = list(main.body.blocks[0].arguments)
    call, returned = (each.operation for each in main.body.blocks[0].operations)
    operands, shapes = (
        [arguments.index(each) for each in call.operands],
        [each.type.shape for each in call.results],
    )
    aliases = [str(alias) for alias in call.attributes["output_operand_aliases"]]
    shares = {
        int(a.split("[")[1].split("]")[0] or 0): int(a.split("operand_index = ")[1].split(",")[0]) for a in aliases
    }
    sources = [[*arguments, *call.results].index(each) for each in returned.operands]
    function = next(op for op in module.body.operations if op.operation.name == "func.func" and not op.is_external)

    def emulate(*arrays):
        given = [np.array(arrays[position]) for position in operands]
        results = [
            given[shares[at]] if at in shares else np.full(shape, -1, np.int32) for at, shape in enumerate(shapes)
        ]
        with np.errstate(all="ignore"), module.context:
            run(function.body.blocks[0], {"buffers": given + results, "active": np.ones(THREADS, bool)}, 0)
        return tuple([*arrays, *results][position] for position in sources)

    return emulate
