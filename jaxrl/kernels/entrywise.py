"""A function of scalars as a series of elementwise operations, which a Pallas kernel can apply to whole arrays.

The function may use small arrays, indexing and `jax.grad`, none of which Pallas takes. The lane program's interpreter
reduces all that to arithmetic on scalars.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.kernels import invariants
from jaxrl.kernels.graph import BOOL, FLOAT, INDEX, Graph, Node, Unsupported, topological_order
from jaxrl.kernels.interpreter import Interpreter
from jaxrl.kernels.values import Filled, Memory, Target

_DTYPES = {BOOL, INDEX, FLOAT}


def _divide(dividend: Array, divisor: Array) -> Array:
    """A scalar divisor is inverted once, and not for each entry."""
    return dividend * (1 / divisor) if jnp.ndim(divisor) < jnp.ndim(dividend) else dividend / divisor


def _select(condition: Array, if_false: Array, if_true: Array) -> Array:
    """Pallas does not broadcast a condition by itself."""
    condition, if_true, if_false = jnp.broadcast_arrays(condition, if_true, if_false)
    return jnp.where(condition, if_true, if_false)


# The operations of the graph that Pallas lowers.
_OPERATIONS: dict[str, Callable[..., Array]] = {
    "abs": jnp.abs, "add": jnp.add, "and": jnp.bitwise_and, "div": _divide, "eq": jnp.equal, "exp": jnp.exp,
    "ge": jnp.greater_equal, "gt": jnp.greater, "le": jnp.less_equal, "log": jnp.log, "lt": jnp.less,
    "max": jnp.maximum, "min": jnp.minimum, "mul": jnp.multiply, "ne": jnp.not_equal, "neg": jnp.negative,
    "or": jnp.bitwise_or, "sqrt": jnp.sqrt, "sub": jnp.subtract, "tanh": jnp.tanh, "xor": jnp.bitwise_xor,
    "select_n": _select,
}  # fmt: skip


def _power(graph: Graph, base: Node, exponent: Node) -> Node:
    """Pallas has no power. Adam's bias correction needs that of a constant."""
    if not (base.is_constant and base.detail > 0):
        raise Unsupported("a power whose base is not a positive constant")
    return graph.apply("exp", graph.apply("mul", exponent, math.log(base.detail)))


# Operations whose results are never read may be of any type. `_check` looks at those that are.
_TARGET = Target({np.dtype(code) for code in np.typecodes["All"]}, {"pow": _power}, most_product_terms=2**10)


@dataclasses.dataclass(frozen=True)
class Entrywise:
    """A traced function.

    Attributes:
        arguments: the node of each scalar that it reads, by its path among the arguments.
        captured: the nodes of the scalars that it closed over.
        nodes: all that its results need, each after its operands.
        results: a tree of nodes.
    """

    arguments: dict[Any, Node]
    captured: list[Node]
    nodes: list[Node]
    results: Any

    def without_unread(self, *arguments: Any) -> Any:
        """The arguments, with None for each leaf that the function does not read."""
        return jax.tree.map_with_path(lambda path, leaf: leaf if path in self.arguments else None, arguments)

    def __call__(self, captured: Sequence[Array], *arguments: Any) -> Any:
        """The results, with an array in place of any scalar. Arrays that meet in an operation have one shape."""
        given = dict(jax.tree.leaves_with_path(arguments))
        values: dict[Node, Any] = {node: given[path] for path, node in self.arguments.items()}
        values.update(zip(self.captured, captured, strict=True))
        for node in self.nodes:
            if node in values:
                # A flag comes from memory as an integer.
                values[node] = values[node] != 0 if node.dtype == BOOL else values[node]
            elif node.is_constant:
                values[node] = node.detail
            elif node.op == "convert_element_type":
                values[node] = jnp.astype(values[node.args[0]], node.dtype)
            else:
                values[node] = _OPERATIONS[node.op](*(values[arg] for arg in node.args))
        return jax.tree.map(values.get, self.results)


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Entrywise, list[Array]]:
    """The function, and the scalars that it closed over. Raises `Unsupported` if Pallas could not apply it.

    It takes and gives trees of scalars. Of each leaf of `arguments`, only the type matters.
    """
    scalars = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((), leaf.dtype), arguments)
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*scalars)
    memory = Memory(_TARGET)
    by_path = {path: memory.node("argument", (), leaf.dtype, path) for path, leaf in jax.tree.leaves_with_path(scalars)}
    values = Interpreter(memory, {}).run(jaxpr, [Filled(memory, node) for node in by_path.values()])
    results = [value.item() for value in values]
    nodes = topological_order(results, lambda node: () if node.op == "load" else node.args)
    for node in nodes:
        _check(node)

    loads = [node for node in nodes if node.op == "load"]
    arrays = invariants.evaluate({load: memory.contents[load.args[0].detail] for load in loads})
    captured = [jnp.ravel(arrays[load])[load.args[1].detail] for load in loads]
    read = {path: node for path, node in by_path.items() if node in nodes}
    return Entrywise(read, loads, nodes, jax.tree.unflatten(jax.tree.structure(result_shapes), results)), captured


def _check(node: Node) -> None:
    if node.op == "load":
        version, index = node.args
        is_supported = version.op == "table" and not version.detail.is_scratch and index.is_constant
    elif node.op == "div":
        is_supported = node.dtype == FLOAT
    else:
        is_supported = node.op in ("argument", "constant", "convert_element_type", *_OPERATIONS)
    if not is_supported or node.dtype not in _DTYPES:
        raise Unsupported(f"the operation {node.op!r} on {node.dtype}, which Pallas does not apply to arrays")
