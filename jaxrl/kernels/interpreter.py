"""Evaluates a one-run jaxpr on the values of `values`, building the scalar graph."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from jaxrl.core import keys
from jaxrl.kernels import arrays, indexing
from jaxrl.kernels.graph import BOOL, Node, Unsupported, fold
from jaxrl.kernels.values import MOST_CELLS, Indexed, Invariant, Memory, Value, is_constant, size

Rules = Mapping[Primitive, Callable[..., Value]]
_MOST_UNROLLED = 64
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
_COPIES = {"copy", "copy_p", "stop_gradient", "optimization_barrier", "device_put", "name", "random_clone"}


@functools.cache
def _key_jaxpr(name: str, shapes: tuple[tuple[int, ...], ...], params: tuple[tuple[str, Any], ...]) -> Any:
    """A primitive of `jax.random` as arithmetic on the keys' words."""
    functions: dict[str, Callable[..., Any]] = {
        "random_split": keys.split_words,
        "random_fold_in": keys.fold_in_words,
        "random_bits": keys.draw_words,
    }
    function: Callable[..., Any] = functools.partial(functions[name], **dict(params))
    batch = np.broadcast_shapes(shapes[0][:-1], *shapes[1:])
    for _ in batch:
        function = jax.vmap(function)

    def broadcasting(words: Any, *data: Any) -> Any:
        """Under several `vmap`s, keys and the data folded into them may each lack the other's axes."""
        return function(
            jnp.broadcast_to(words, (*batch, keys.WORDS)), *(jnp.broadcast_to(each, batch) for each in data)
        )

    return jax.make_jaxpr(broadcasting)(*(jax.ShapeDtypeStruct(shape, np.uint32) for shape in shapes))


def _with_word_axis(name: str, params: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a rearrangement of keys, for the array of their words."""
    if name == "slice":
        strides = params["strides"] and (*params["strides"], 1)
        start, limit = (*params["start_indices"], 0), (*params["limit_indices"], keys.WORDS)
        return {"start_indices": start, "limit_indices": limit, "strides": strides}
    if name == "broadcast_in_dim":
        return {"broadcast_dimensions": (*params["broadcast_dimensions"], len(params["shape"]))}
    if name == "transpose":
        return {"permutation": (*params["permutation"], len(params["permutation"]))}
    return params


class Interpreter:
    """`rules` evaluate further primitives. Each takes the interpreter, the operands and the parameters."""

    def __init__(self, memory: Memory, rules: Rules) -> None:
        self.memory, self.graph, self.rules = memory, memory.graph, rules

    def run(self, closed: Any, args: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known: dict[Any, Value] = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            if keys.is_key(variable.aval):
                raise Unsupported("a random key held as a constant")
            traced = isinstance(value, jax.core.Tracer)
            known[variable] = Invariant(value, False) if traced else np.asarray(value, variable.aval.dtype)

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, args: list[Value]) -> Value | list[Value]:
        name, params = equation.primitive.name, equation.params
        if equation.effects:
            raise Unsupported(f"the operation {name!r}, which has side effects")
        if equation.primitive in self.rules:
            return self.rules[equation.primitive](self, *args, **params)
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], args)
        if name in _COPIES:
            return args
        if name == "scan":
            return self._scan(equation, args)
        if name == "cond":
            return self._cond(params["branches"], args[0], args[1:])
        if name != "while" and any(keys.is_key(atom.aval) for atom in (*equation.invars, *equation.outvars)):
            return self._keys(equation, args)
        aval: Any = equation.outvars[0].aval
        if name == "iota":
            return arrays.iota(aval.shape, aval.dtype, params["dimension"])
        if all(map(is_constant, args)):
            if name in arrays.REARRANGEMENTS:
                return arrays.REARRANGEMENTS[name](aval.shape, params, *args)
            if (folded := fold(name, np.dtype(aval.dtype), *args)) is not None:
                return folded
        if all(is_constant(arg) or isinstance(arg, Invariant) for arg in args):
            return self._hoist(equation, args)
        return self._per_step(name, params, aval, args)

    def _hoist(self, equation: JaxprEqn, args: list[Any]) -> list[Value]:
        """Compute before the loop, by ordinary JAX: so any operation is allowed on parameters."""
        primitive, params = equation.primitive, equation.params

        def bind(*operands: Any) -> list[Any]:
            results = primitive.bind(*operands, **params)
            return results if primitive.multiple_results else [results]

        axes = [0 if isinstance(arg, Invariant) and arg.per_run else None for arg in args]
        operands = [arg.array if isinstance(arg, Invariant) else arg for arg in args]
        per_run = 0 in axes
        results = [Invariant(each, per_run) for each in (jax.vmap(bind, axes) if per_run else bind)(*operands)]
        if primitive.name in arrays.REARRANGEMENTS and sum(map(size, args)) <= MOST_CELLS:
            # Copies of one parameter then share one register.
            rearranged = self._rearrange(primitive.name, params, results[0].shape, args)
            for result, cells in zip(results, rearranged if primitive.multiple_results else [rearranged], strict=True):
                result.cells = cells
        return list(results)

    def _rearrange(self, name: str, params: dict[str, Any], shape: tuple[int, ...], args: Sequence[Value]) -> Any:
        return arrays.REARRANGEMENTS[name](shape, params, *map(self.memory.cells, args))

    def _per_step(self, name: str, params: dict[str, Any], aval: Any, args: list[Value]) -> Value | list[Value]:
        memory, graph, first = self.memory, self.graph, args[0]
        if name == "select_n" and len(args) == 3:
            return self._select(first, args[1:], aval.shape)
        if name in arrays.ELEMENTWISE and (name != "bitcast_convert_type" or first.shape == aval.shape):
            operation = functools.partial(arrays.scalar_operation, graph, name, params, aval.dtype)
            unchanged = name == "convert_element_type" and self._dtype(first) == aval.dtype
            return first if unchanged else arrays.elementwise(memory, operation, args, aval.shape)
        if name in arrays.REARRANGEMENTS:
            keeps_order = name in ("reshape", "squeeze", "broadcast_in_dim") and not params.get("dimensions")
            if isinstance(first, Indexed) and (keeps_order or name == "squeeze") and size(first) == aval.size:
                return dataclasses.replace(first, shape=aval.shape)
            if isinstance(first, Indexed) and name == "slice" and not params["strides"]:
                corner = [np.asarray(start, np.int32) for start in params["start_indices"]]
                return indexing.dynamic_slice(memory, first, corner, aval.shape)
            return self._rearrange(name, params, aval.shape, args)
        if name in arrays.REDUCTIONS:
            return arrays.reduce(graph, arrays.REDUCTIONS[name], memory.cells(first), params["axes"], aval.dtype)
        if name in arrays.RUNNING:
            return arrays.running(graph, arrays.RUNNING[name], memory.cells(first), params["axis"], params["reverse"])
        if name in indexing.SCATTERS:
            return indexing.scatter(memory, name, first, args[1], args[2], params)
        match name:
            case "argmax" | "argmin":
                return arrays.arg_extreme(graph, name == "argmax", memory.cells(first), params["axes"], aval.dtype)
            case "dot_general":
                left, right = map(memory.cells, args)
                return arrays.dot_general(graph, left, right, params["dimension_numbers"], aval.dtype).reshape(
                    aval.shape
                )
            case "dynamic_slice":
                return indexing.dynamic_slice(memory, first, args[1:], aval.shape)
            case "dynamic_update_slice":
                return indexing.dynamic_update_slice(memory, first, args[1], args[2:])
            case "gather":
                return indexing.gather(memory, first, args[1], aval.shape, params)
        raise Unsupported(f"the operation {name!r}")

    def _dtype(self, value: Value) -> np.dtype[Any] | None:
        return self.memory.read(value, self.graph.constant(0)).dtype if size(value) else None

    def _select(self, which: Value, cases: Sequence[Value], shape: tuple[int, ...]) -> Value:
        def select(selector: Node, *options: Node) -> Node:
            return arrays.scalar_operation(self.graph, "select_n", {}, options[0].dtype, selector, *options)

        if (condition := self.memory.uniform(which)) is not None and len(cases) == 2:
            merged = arrays.choose_version(self.memory, self.graph.convert(condition, BOOL), cases[1], cases[0])
            if merged is not None:
                return merged
        return arrays.elementwise(self.memory, select, [which, *cases], shape)

    def _cond(self, branches: Sequence[Any], which: Value, args: list[Value]) -> list[Value]:
        """Lanes cannot branch, so all branches run and each lane keeps its own."""
        outputs = zip(*(self.run(branch, args) for branch in branches), strict=True)
        return [self._select(which, cases, cases[0].shape) for cases in outputs]

    def _scan(self, equation: JaxprEqn, args: list[Value]) -> list[Value]:
        params = equation.params
        length, body = params["length"], params["jaxpr"]
        if not 0 < length <= _MOST_UNROLLED:
            raise Unsupported(f"a 'scan' of {length:,} steps (the limit is {_MOST_UNROLLED})")
        inner = getattr(body, "jaxpr", body)

        def is_stacked(outer: Any, sliced: Any) -> bool:
            return outer.aval.ndim > sliced.aval.ndim

        scanned = sum(map(is_stacked, equation.invars, inner.invars))
        carried = len(inner.outvars) - sum(map(is_stacked, equation.outvars, inner.outvars))
        fixed = len(args) - scanned - carried
        carry, rows = args[fixed : fixed + carried], {}
        inputs = [arg if is_constant(arg) else self.memory.cells(arg) for arg in args[fixed + carried :]]
        for index in reversed(range(length)) if params["reverse"] else range(length):
            results = self.run(body, [*args[:fixed], *carry, *(np.asarray(each)[index, ...] for each in inputs)])
            carry, rows[index] = results[:carried], results[carried:]
        columns = zip(*(rows[index] for index in range(length)), strict=True)
        return [*carry, *(np.stack([self.memory.cells(entry) for entry in column]) for column in columns)]

    def _keys(self, equation: JaxprEqn, args: list[Value]) -> Value | list[Value]:
        """Keys are held as their words, on a last axis."""
        name, params = equation.primitive.name, equation.params
        avals: list[Any] = [atom.aval for atom in (*equation.outvars, *equation.invars)]
        if any(keys.is_key(aval) and not keys.is_ours(aval.dtype) for aval in avals):
            raise Unsupported("a random key that does not come from the one given to the step")
        if name in ("random_wrap", "random_unwrap"):
            return args
        if name in ("random_split", "random_fold_in", "random_bits"):
            wanted = tuple(item for item in params.items() if item[0] in ("shape", "bit_width"))
            return self.run(_key_jaxpr(name, tuple(arg.shape for arg in args), wanted), args)
        if name in arrays.REARRANGEMENTS:
            return self._rearrange(name, _with_word_axis(name, params), (*avals[0].shape, keys.WORDS), args)
        if name == "dynamic_slice":
            corner = [*args[1:], np.asarray(0, np.int32)]
            return indexing.dynamic_slice(self.memory, args[0], corner, (*avals[0].shape, keys.WORDS))
        if name == "select_n":
            return self._select(self.memory.cells(args[0])[..., None], args[1:], args[1].shape)
        raise Unsupported(f"the operation {name!r} on random keys")
