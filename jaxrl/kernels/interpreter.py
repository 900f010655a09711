"""Evaluates the jaxpr of one run's step symbolically, which builds the graph of scalar operations.

Each array is a `Value`: a NumPy array of constants or of graph nodes, an `Invariant` that is computed before the loop,
or a `LazyArray` whose entries are computed only when read.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxrl.core import keys
from jaxrl.kernels import arrays, indexing
from jaxrl.kernels.arrays import Params
from jaxrl.kernels.graph import BOOL, Node, Unsupported, fold
from jaxrl.kernels.values import MAX_SCALARS, Invariant, LazyArray, Memory, Shape, Value, is_constant, size

# How to evaluate further primitives. Each function takes the interpreter, the operands and the parameters.
Rules = Mapping[Primitive, Callable[..., Value]]

# A scan is unrolled, so its length is limited.
_LONGEST_SCAN = 64
# The primitives that only call an inner jaxpr.
_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
}
# The primitives that return their operands unchanged.
_IDENTITIES = {"copy", "copy_p", "stop_gradient", "optimization_barrier", "device_put", "name", "random_clone"}


@functools.cache
def _key_jaxpr(name: str, shapes: tuple[Shape, ...], params: tuple[tuple[str, Any], ...]) -> ClosedJaxpr:
    """A primitive of `jax.random` as arithmetic on the keys' uint32 words. `shapes` are those of its operands."""
    functions: dict[str, Callable[..., Any]] = {
        "random_split": keys.split_words,
        "random_fold_in": keys.fold_in_words,
        "random_bits": keys.draw_words,
    }
    function: Callable[..., Any] = functools.partial(functions[name], **dict(params))
    words_shape, *data_shapes = shapes
    batch_shape = np.broadcast_shapes(words_shape[:-1], *data_shapes)
    for _ in batch_shape:
        function = jax.vmap(function)

    def with_broadcasting(words: Array, *data: Array) -> Array:
        """Under several `vmap`s, keys and the data folded into them may each lack the other's axes."""
        words = jnp.broadcast_to(words, (*batch_shape, keys.WORDS))
        return function(words, *(jnp.broadcast_to(array, batch_shape) for array in data))

    return jax.make_jaxpr(with_broadcasting)(*(jax.ShapeDtypeStruct(shape, np.uint32) for shape in shapes))


def _with_word_axis(name: str, params: Params) -> Params:
    """The parameters of a rearrangement of keys, adapted to the array of their words, which has one more axis."""
    if name == "slice":
        return {
            "start_indices": (*params["start_indices"], 0),
            "limit_indices": (*params["limit_indices"], keys.WORDS),
            "strides": (*params["strides"], 1) if params["strides"] else None,
        }
    if name == "broadcast_in_dim":
        return {"broadcast_dimensions": (*params["broadcast_dimensions"], len(params["shape"]))}
    if name == "transpose":
        return {"permutation": (*params["permutation"], len(params["permutation"]))}
    if name == "tile":
        return {"reps": (*params["reps"], 1)}
    if name == "reshape" and params["dimensions"] is not None:
        return {**params, "dimensions": (*params["dimensions"], len(params["dimensions"]))}
    if name == "pad":
        raise Unsupported("padding of random keys")
    return params


def _jaxpr_and_constants(jaxpr: ClosedJaxpr | Jaxpr) -> tuple[Any, Sequence[Any]]:
    """An inner jaxpr is closed or not, depending on the primitive and on the version of JAX."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _count_stacked(outer_atoms: Sequence[Any], body_atoms: Sequence[Any]) -> int:
    """How many of a scan's operands or results have a leading axis that its body does not see."""
    return sum(outer.aval.ndim > inner.aval.ndim for outer, inner in zip(outer_atoms, body_atoms, strict=False))


class Interpreter:
    """Evaluates jaxprs, adding their scalar operations to `memory.graph`."""

    def __init__(self, memory: Memory, rules: Rules) -> None:
        self.memory = memory
        self.graph = memory.graph
        self.rules = rules

    def run(self, closed_jaxpr: ClosedJaxpr | Jaxpr, args: Sequence[Value]) -> list[Value]:
        jaxpr, constants = _jaxpr_and_constants(closed_jaxpr)
        values: dict[Var, Value] = dict(zip(jaxpr.invars, args, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            if keys.is_key(variable.aval):
                raise Unsupported("a random key held as a constant")
            if isinstance(constant, jax.core.Tracer):
                values[variable] = Invariant(constant, per_run=False)
            else:
                values[variable] = np.asarray(constant, variable.aval.dtype)

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._evaluate(equation, [read(atom) for atom in equation.invars])
            if not isinstance(results, list):
                results = [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _evaluate(self, equation: JaxprEqn, args: list[Value]) -> Value | list[Value]:
        """As early as the operands allow: now if they are constant, before the loop if invariant, else in each step."""
        name = equation.primitive.name
        params = equation.params
        if equation.effects:
            raise Unsupported(f"the operation {name!r}, which has side effects")
        if equation.primitive in self.rules:
            return self.rules[equation.primitive](self, *args, **params)
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], args)
        if name in _IDENTITIES:
            return args
        if name == "scan":
            return self._scan(equation, args)
        if name == "cond":
            selector, *operands = args
            return self._cond(params["branches"], selector, operands)
        if name != "while" and any(keys.is_key(atom.aval) for atom in (*equation.invars, *equation.outvars)):
            return self._key_operation(equation, args)
        output: Any = equation.outvars[0].aval
        if name == "iota":
            return arrays.iota(output.shape, output.dtype, params["dimension"])
        if all(map(is_constant, args)):
            if name in arrays.REARRANGEMENTS:
                return arrays.REARRANGEMENTS[name](output.shape, params, *args)
            if (folded := fold(name, np.dtype(output.dtype), *args)) is not None:
                return folded
        if all(is_constant(arg) or isinstance(arg, Invariant) for arg in args):
            return self._hoist(equation, args)
        return self._scalarise(name, params, output, args)

    def _hoist(self, equation: JaxprEqn, args: list[Value]) -> list[Value]:
        """Compute before the loop, by ordinary JAX: so any operation is allowed on parameters."""
        primitive = equation.primitive

        def bind(*operands: Any) -> list[Array]:
            results = primitive.bind(*operands, **equation.params)
            return results if primitive.multiple_results else [results]

        run_axes = [0 if isinstance(arg, Invariant) and arg.per_run else None for arg in args]
        operands = [arg.array if isinstance(arg, Invariant) else arg for arg in args]
        per_run = 0 in run_axes
        compute = jax.vmap(bind, run_axes) if per_run else bind
        results = [Invariant(array, per_run) for array in compute(*operands)]
        if primitive.name in arrays.REARRANGEMENTS and sum(map(size, args)) <= MAX_SCALARS:
            # With the operands' own nodes in the result, all copies of one parameter share one register.
            node_arrays = self._rearrange(primitive.name, equation.params, results[0].shape, args)
            if not primitive.multiple_results:
                node_arrays = [node_arrays]
            for result, nodes in zip(results, node_arrays, strict=True):
                result.nodes = nodes
        return list(results)

    def _rearrange(self, name: str, params: Params, shape: Shape, args: Sequence[Value]) -> Any:
        """A node array, or a list of them if the primitive has several results."""
        return arrays.REARRANGEMENTS[name](shape, params, *map(self.memory.nodes, args))

    def _scalarise(self, name: str, params: Params, output: ShapedArray, args: list[Value]) -> Value | list[Value]:
        """A primitive as scalar operations that run in every step."""
        memory = self.memory
        graph = self.graph
        operand, *others = args
        if name == "select_n" and len(others) == 2:
            return self._select(operand, others, output.shape)
        # A bitcast between types of different widths adds or removes an axis.
        changes_width = name == "bitcast_convert_type" and operand.shape != output.shape
        if name in arrays.ELEMENTWISE and not changes_width:
            if name == "convert_element_type" and self._dtype(operand) == output.dtype:
                return operand
            operation = functools.partial(arrays.scalar_operation, graph, name, params, output.dtype)
            return arrays.elementwise(memory, operation, args, output.shape)
        if name in arrays.REARRANGEMENTS:
            if isinstance(operand, LazyArray):
                # These two cases avoid loading all of the operand.
                transposes = name == "reshape" and params.get("dimensions")
                keeps_order = name in ("reshape", "squeeze", "broadcast_in_dim") and not transposes
                if keeps_order and size(operand) == output.size:
                    return dataclasses.replace(operand, shape=output.shape)
                if name == "slice" and not params["strides"]:
                    starts = [np.asarray(start, np.int32) for start in params["start_indices"]]
                    return indexing.dynamic_slice(memory, operand, starts, output.shape)
            return self._rearrange(name, params, output.shape, args)
        if name in arrays.REDUCTIONS:
            return arrays.reduce(graph, arrays.REDUCTIONS[name], memory.nodes(operand), params["axes"], output.dtype)
        if name in arrays.CUMULATIVE:
            op = arrays.CUMULATIVE[name]
            return arrays.cumulative(graph, op, memory.nodes(operand), params["axis"], params["reverse"])
        if name in indexing.SCATTERS:
            indices, updates = others
            return indexing.scatter(memory, name, operand, indices, updates, params)
        match name:
            case "argmax" | "argmin":
                return arrays.arg_extreme(graph, name == "argmax", memory.nodes(operand), params["axes"], output.dtype)
            case "dot_general":
                left, right = map(memory.nodes, args)
                product = arrays.dot_general(graph, left, right, params["dimension_numbers"], output.dtype)
                return product.reshape(output.shape)
            case "dynamic_slice":
                return indexing.dynamic_slice(memory, operand, others, output.shape)
            case "dynamic_update_slice":
                update, *start_indices = others
                return indexing.dynamic_update_slice(memory, operand, update, start_indices)
            case "gather":
                (indices,) = others
                return indexing.gather(memory, operand, indices, output.shape, params)
        raise Unsupported(f"the operation {name!r}")

    def _dtype(self, value: Value) -> np.dtype[Any] | None:
        """The type of the entries, or None if there are none."""
        return self.memory.read(value, self.graph.constant(0)).dtype if size(value) else None

    def _select(self, selector: Value, cases: Sequence[Value], shape: Shape) -> Value:
        """As `lax.select_n`."""

        def select_entry(index: Node, *options: Node) -> Node:
            return arrays.scalar_operation(self.graph, "select_n", {}, options[0].dtype, index, *options)

        condition = self.memory.broadcast_scalar(selector)
        if condition is not None and len(cases) == 2:
            if_false, if_true = cases
            result = arrays.merge_writes(self.memory, self.graph.convert(condition, BOOL), if_true, if_false)
            if result is not None:
                return result
        return arrays.elementwise(self.memory, select_entry, [selector, *cases], shape)

    def _cond(self, branches: Sequence[ClosedJaxpr], selector: Value, args: list[Value]) -> list[Value]:
        """Runs execute in lockstep and cannot branch, so every branch is computed and each run selects its results."""
        by_branch = [self.run(branch, args) for branch in branches]
        return [self._select(selector, cases, cases[0].shape) for cases in zip(*by_branch, strict=True)]

    def _scan(self, equation: JaxprEqn, args: list[Value]) -> list[Value]:
        """Unrolls the loop. The operands are constants, carry and stacked inputs; the results, carry and outputs."""
        length = equation.params["length"]
        body = equation.params["jaxpr"]
        if not 0 < length <= _LONGEST_SCAN:
            raise Unsupported(f"a 'scan' of {length:,} steps (the limit is {_LONGEST_SCAN})")
        body_jaxpr, _ = _jaxpr_and_constants(body)
        input_count = _count_stacked(equation.invars, body_jaxpr.invars)
        carry_count = len(body_jaxpr.outvars) - _count_stacked(equation.outvars, body_jaxpr.outvars)
        constant_count = len(args) - input_count - carry_count
        constants = args[:constant_count]
        carry = args[constant_count : constant_count + carry_count]
        inputs = [arg if is_constant(arg) else self.memory.nodes(arg) for arg in args[constant_count + carry_count :]]

        order = list(range(length))
        if equation.params["reverse"]:
            order.reverse()
        outputs: list[list[Value]] = [[] for _ in range(length)]
        for index in order:
            slices = [np.asarray(array)[index, ...] for array in inputs]
            results = self.run(body, [*constants, *carry, *slices])
            carry = results[:carry_count]
            outputs[index] = results[carry_count:]
        stacked = [np.stack(list(map(self.memory.nodes, over_time))) for over_time in zip(*outputs, strict=True)]
        return [*carry, *stacked]

    def _key_operation(self, equation: JaxprEqn, args: list[Value]) -> Value | list[Value]:
        """A primitive that takes or gives random keys. A key is held as its uint32 words, on a last axis."""
        name = equation.primitive.name
        params = equation.params
        avals: list[Any] = [atom.aval for atom in (*equation.outvars, *equation.invars)]
        if any(keys.is_key(aval) and not keys.is_ours(aval.dtype) for aval in avals):
            raise Unsupported("a random key that does not come from the one given to the step")
        if name in ("random_wrap", "random_unwrap"):
            return args
        if name in ("random_split", "random_fold_in", "random_bits"):
            options = tuple((option, value) for option, value in params.items() if option in ("shape", "bit_width"))
            return self.run(_key_jaxpr(name, tuple(arg.shape for arg in args), options), args)
        output = avals[0]
        if name in arrays.REARRANGEMENTS:
            return self._rearrange(name, _with_word_axis(name, params), (*output.shape, keys.WORDS), args)
        if name == "dynamic_slice":
            words, *starts = args
            starts.append(np.asarray(0, np.int32))
            return indexing.dynamic_slice(self.memory, words, starts, (*output.shape, keys.WORDS))
        if name == "select_n":
            selector, *cases = args
            return self._select(self.memory.nodes(selector)[..., None], cases, cases[0].shape)
        raise Unsupported(f"the operation {name!r} on random keys")
