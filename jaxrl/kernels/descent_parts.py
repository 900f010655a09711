"""An objective taken apart into what comes before its perceptron, the perceptron, and what comes after."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var

from jaxrl.core.structs import shapes_of, with_leaves
from jaxrl.kernels import parts
from jaxrl.kernels.descents import Objective
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.perceptrons import Layers, perceptron


class _Call(NamedTuple):
    activation: str
    layers: Layers
    inputs: Array


def _intercepted(objective: Objective, parameters: Any, minibatch: Any, outputs: Array | None) -> tuple[_Call, Any]:
    """The objective's call of a perceptron, and its own result if that call gave these `outputs`, or else zeros."""
    calls = []

    def stand_in(activation: str, layers: Layers, inputs: Array) -> Array:
        calls.append(_Call(activation, layers, inputs))
        _, last_biases = layers[-1]
        return jnp.zeros((len(inputs), len(last_biases)), last_biases.dtype) if outputs is None else outputs

    with parts.replacing({perceptron: stand_in}):
        result = objective.mean_loss(parameters, minibatch)
    if len(calls) != 1:
        raise Unsupported("a loss that does not call exactly one perceptron")
    return calls[0], result


def _dependents(jaxpr: Any, sources: list[Var]) -> set[Var]:
    """The variables that are computed from any of the sources, and the sources."""
    found = set(sources)
    for equation in jaxpr.eqns:
        if any(isinstance(atom, Var) and atom in found for atom in equation.invars):
            found.update(equation.outvars)
    return found


def entries_of(tree: Any, batch_axes: int = 0) -> Any:
    """With each leaf as a list of its entries, which keep the first `batch_axes` axes."""

    def entries(leaf: Array) -> list[Array]:
        flat = leaf.reshape(*leaf.shape[:batch_axes], -1)
        return [flat[..., index] for index in range(flat.shape[-1])]

    return [entries(leaf) for leaf in jax.tree.leaves(tree)]


@dataclasses.dataclass(frozen=True)
class SplitObjective:
    """An objective that is a function of each sample's outputs from one perceptron, and of any extra parameters.

    Attributes:
        shapes: those of the parameters.
        layer_leaves: where among the parameters' leaves each layer's weights and biases are.
        sample_shapes: those of a minibatch of one sample.
    """

    objective: Objective
    activation: str
    shapes: Any
    layer_leaves: list[tuple[int, int]]
    sample_shapes: Any

    @classmethod
    def of(cls, objective: Objective, parameters: Any, minibatches: Any) -> "SplitObjective":
        """Raises `Unsupported` if the objective has another form."""
        activations = []
        layer_leaves: list[tuple[int, int]] = []

        def inputs_and_result(parameters: Any, minibatch: Any) -> tuple[Array, Any]:
            call, result = _intercepted(objective, parameters, minibatch, None)
            places = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(parameters))}
            if len(places.keys() & map(id, jax.tree.leaves(call.layers))) < 2 * len(call.layers):
                raise Unsupported("a perceptron whose weights are not the parameters themselves")
            activations.append(call.activation)
            layer_leaves.extend((places[id(weights)], places[id(biases)]) for weights, biases in call.layers)
            return call.inputs, result

        shapes = shapes_of(parameters)
        # A loss with no perceptron, such as a recurrent network's, may fail on one sample. So it is found out first.
        whole = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), minibatches)
        jax.eval_shape(lambda tree, minibatch: _intercepted(objective, tree, minibatch, None)[1], shapes, whole)
        sample_shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape[2:]), leaf.dtype), minibatches)
        jaxpr = jax.make_jaxpr(inputs_and_result)(shapes, sample_shapes).jaxpr
        inputs, *results = jaxpr.outvars
        parameter_variables = jaxpr.invars[: len(jax.tree.leaves(shapes))]
        layer_variables = [parameter_variables[place] for layer in layer_leaves for place in layer]
        from_layers = _dependents(jaxpr, layer_variables)
        if isinstance(inputs, Var) and inputs in _dependents(jaxpr, parameter_variables):
            raise Unsupported("a perceptron whose inputs depend on the parameters")
        if any(isinstance(result, Var) and result in from_layers for result in results):
            raise Unsupported("a loss that reads a perceptron's weights")
        if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(shapes)):
            raise Unsupported("parameters that are not float32")
        return cls(objective, activations[0], shapes, layer_leaves, sample_shapes)

    @property
    def _extra_leaves(self) -> list[int]:
        return [place for place in range(len(jax.tree.leaves(self.shapes))) if place not in np.ravel(self.layer_leaves)]

    def split(self, parameters: Any) -> tuple[Layers, Array]:
        """The layers, and all other parameters as one vector."""
        leaves = jax.tree.leaves(parameters)
        layers = [(leaves[weights], leaves[biases]) for weights, biases in self.layer_leaves]
        extras = [leaves[place].ravel() for place in self._extra_leaves]
        return layers, jnp.concatenate([jnp.zeros(0, jnp.float32), *extras])

    def join(self, layers: Layers | None, extras: Array) -> Any:
        """The inverse of `split`. Layers that are not given are zeros."""
        leaves = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self.shapes)]
        for place, array in zip(np.ravel(self.layer_leaves), jax.tree.leaves(layers), strict=layers is not None):
            leaves[place] = array
        for place in self._extra_leaves:
            entries, extras = jnp.split(extras, [math.prod(leaves[place].shape)])
            leaves[place] = entries.reshape(leaves[place].shape)
        return with_leaves(self.shapes, leaves)

    def inputs(self, parameters: Any, minibatch: Any) -> Array:
        """The perceptron's, [sample, ...]."""
        call, _ = _intercepted(self.objective, parameters, minibatch, None)
        return call.inputs

    def gradients_and_metrics(
        self, outputs: list[Array], extras: list[Array], sample: list[list[Array]]
    ) -> tuple[list[Array], dict[str, Array]]:
        """Of one sample's loss, with respect to its outputs and then the extras. `entries_of` gives `sample`."""

        def as_array(entries: list[Array], like: Any) -> Array:
            return jnp.array(entries, like.dtype).reshape(like.shape)

        minibatch = with_leaves(self.sample_shapes, map(as_array, sample, jax.tree.leaves(self.sample_shapes)))

        def loss(outputs: list[Array], extras: list[Array]) -> tuple[Array, dict[str, Array]]:
            parameters = self.join(None, jnp.array(extras, jnp.float32))
            _, result = _intercepted(self.objective, parameters, minibatch, jnp.array([outputs]))
            return result

        (d_outputs, d_extras), metrics = jax.grad(loss, (0, 1), has_aux=True)(outputs, extras)
        return [*d_outputs, *d_extras], metrics
