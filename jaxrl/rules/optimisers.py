"""Gradient descent by any Optax optimiser, with a learning rate that may be traced."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxrl.core import fields
from jaxrl.core.errors import InputError, unknown
from jaxrl.core.structs import struct, with_leaves
from jaxrl.core.training_only import TrainingOnly
from jaxrl.kernels import descents

MakeTransformation = Callable[[Any], optax.GradientTransformation]
# Makes a tree like the original from its grouped arrays.
_Ungroup = Callable[[Any], Any]

# These treat each parameter alone, so it does not matter to them how parameters are grouped into arrays. Nor do they
# keep the learning rate in their state.
_ELEMENTWISE = (
    "adam", "adamw", "adabelief", "adadelta", "adagrad", "adamax", "adan", "amsgrad", "lion", "nadam", "radam",
    "rmsprop", "sgd", "yogi",
)  # fmt: skip
NAMES = (*_ELEMENTWISE, "adafactor", "fromage", "lamb", "lars", "novograd", "rprop", "sm3")
_SMALLEST_KEPT_APART = 2048
# Under a square root, this keeps the derivative finite at 0 for those who differentiate through training.
_TINY = 1e-30


@struct
class Optimiser:
    """A function from a learning rate to an Optax transformation. `source` is that function, or its name in Optax."""

    source: str | MakeTransformation = fields.data(static=True)

    def __call__(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        if self.source == "adam":
            return optax.adam(learning_rate, eps_root=_TINY)
        make: Any = vars(optax)[self.source] if self.source in NAMES else self.source
        try:
            transformation = make(learning_rate)
        except jax.errors.ConcretizationTypeError as error:
            raise InputError(
                "optimiser gets the learning rate as a traced array, and this one needs a Python number. "
                "If that is to make a schedule, give the schedule as learning_rate instead."
            ) from error
        if not isinstance(transformation, optax.GradientTransformation | optax.MultiSteps):
            raise InputError(f"optimiser must give an Optax transformation, not {type(transformation).__name__}.")
        return transformation

    def __str__(self) -> str:
        return self.source if isinstance(self.source, str) else "given"


ADAM = Optimiser("adam")


def _as_optimiser(given: Any) -> MakeTransformation:
    if isinstance(given, optax.GradientTransformation):
        raise InputError(
            "optimiser must be a function of the learning rate, such as optax.lion or "
            "`lambda rate: optax.sgd(rate, momentum=0.9)`, and not the transformation that it gives."
        )
    if isinstance(given, str):
        if given.lower() not in NAMES:
            raise unknown("optimiser", given, NAMES)
        return Optimiser(given.lower())
    if not callable(given) or isinstance(given, type):
        raise TypeError
    # A struct stays as it is, so that its own fields can be swept.
    is_struct = dataclasses.is_dataclass(given) and not jax.tree_util.all_leaves([given])
    if is_struct:
        return given
    # A name can be saved, and a function cannot.
    return Optimiser(next((name for name in NAMES if vars(optax)[name] is given), given))


def optimiser_field() -> Any:
    """Declare an agent's optimiser."""
    domain = fields.Converted("an Optax optimiser's name, or a function of the learning rate", _as_optimiser)
    return fields.field(ADAM, "How gradients become steps.", domain)


def gradient_clip_field(default: float) -> Any:
    return fields.positive(default, "The gradient is scaled down to at most this norm.")


def norm_from_square(squared_norm: Array) -> Array:
    return jnp.sqrt(squared_norm + _TINY)


def _is_elementwise(optimiser: MakeTransformation) -> bool:
    return isinstance(optimiser, Optimiser) and optimiser.source in _ELEMENTWISE


def _grouped(optimiser: MakeTransformation, tree: Any) -> tuple[Any, _Ungroup]:
    """The arrays that the optimiser works on. Leaves are joined only where that makes no difference to the result."""
    if _is_elementwise(optimiser):
        return _with_small_leaves_joined(tree)
    return tree, lambda arrays: arrays


def _with_small_leaves_joined(tree: Any) -> tuple[list[Array], _Ungroup]:
    """One vector and then the large leaves. Each array costs a kernel or two, and joining arrays costs a copy."""
    leaves = jax.tree.leaves(tree)
    joined, split = ravel_pytree([leaf for leaf in leaves if leaf.size < _SMALLEST_KEPT_APART])
    large = [leaf for leaf in leaves if leaf.size >= _SMALLEST_KEPT_APART]

    def ungroup(arrays: list[Array]) -> Any:
        small_leaves = iter(split(arrays[0]))
        large_leaves = iter(arrays[1:])
        sources = (small_leaves if leaf.size < _SMALLEST_KEPT_APART else large_leaves for leaf in leaves)
        return with_leaves(tree, map(next, sources))

    return [joined, *large], ungroup


class LateStartingState(NamedTuple):
    """The state of an optimiser that may keep its learning rate there, which is not known until the first step."""

    state: Any
    has_started: Any = False

    def update(self, transformation: optax.GradientTransformation, gradients: Any, parameters: Any) -> tuple[Any, Self]:
        initial = transformation.init(parameters)
        state = optax.tree.where(self.has_started, self.state, initial)

        def is_injected(node: object) -> bool:
            return isinstance(node, optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState)

        def with_present_rate(node: Any, initial_node: Any) -> Any:
            return node._replace(hyperparams=initial_node.hyperparams) if is_injected(node) else node

        # `optax.inject_hyperparams` reads the rate from its state at every step, so a schedule must be written there.
        state = jax.tree.map(with_present_rate, state, initial, is_leaf=is_injected)
        changes, state = transformation.update(gradients, state, parameters)
        return changes, self._replace(state=state, has_started=True)


@dataclasses.dataclass(frozen=True)
class GradientStep:
    """The optimiser's step down a gradient that is first scaled to at most `max_norm`.

    If `only_if` is given and false, nothing changes.
    """

    learning_rate: ArrayLike
    optimiser: MakeTransformation = ADAM
    max_norm: ArrayLike | None = None
    only_if: ArrayLike | None = None

    @property
    def is_elementwise(self) -> bool:
        return _is_elementwise(self.optimiser)

    def grouped(self, tree: Any) -> tuple[Any, _Ungroup]:
        return _grouped(self.optimiser, tree)

    def changes(self, gradients: Any, squared_norm: Array, parameters: Any, moments: Any) -> tuple[Any, Any]:
        if self.max_norm is not None:
            gradients = optax.tree.scale(jnp.minimum(1, self.max_norm / norm_from_square(squared_norm)), gradients)
        transformation = self.optimiser(self.learning_rate)
        if self.is_elementwise:
            stepped = transformation.update(gradients, moments, parameters)
        else:
            stepped = moments.update(transformation, gradients, parameters)
        if self.only_if is None:
            return stepped
        return optax.tree.where(self.only_if, stepped, (optax.tree.zeros_like(gradients), moments))


def one_minibatch(samples: Any) -> Any:
    """For a single gradient step by `OptimiserState.descend`."""
    return jax.tree.map(lambda array: array[None], samples)


class Descended(NamedTuple):
    """`metrics` are means over all the samples, with `loss` among them. `squared_norms` are the gradients', [step]."""

    state: "OptimiserState"
    metrics: dict[str, Array]
    squared_norms: Array


class OptimiserState(NamedTuple):
    """Parameters, which may be any pytree, and what their optimiser remembers of past gradients."""

    parameters: Any
    moments: TrainingOnly

    @classmethod
    def start(cls, parameters: Any, optimiser: MakeTransformation = ADAM) -> "OptimiserState":
        arrays, _ = _grouped(optimiser, parameters)
        moments = optimiser(1.0).init(arrays)
        return cls(parameters, TrainingOnly(moments if _is_elementwise(optimiser) else LateStartingState(moments)))

    def step(
        self,
        gradient: Any,
        learning_rate: ArrayLike,
        optimiser: MakeTransformation = ADAM,
        max_norm: ArrayLike | None = None,
    ) -> "OptimiserState":
        """One step down `gradient`, which is first scaled down to at most `max_norm`."""
        return self.stepped(gradient, GradientStep(learning_rate, optimiser, max_norm))

    def stepped(self, gradient: Any, step: GradientStep) -> "OptimiserState":
        """As `step`, with its settings in one object."""
        parameters, moments, _ = descents.apply_gradient(step, gradient, self.parameters, self.moments.data)
        return OptimiserState(parameters, TrainingOnly(moments))

    def descend(self, objective: descents.Objective, minibatches: Any, step: GradientStep) -> Descended:
        """One step on each of `minibatches`, [minibatch, sample, ...], in turn. On a GPU they may be one kernel."""
        result = descents.descend(objective, step, self.parameters, self.moments.data, minibatches)
        state = OptimiserState(result.parameters, TrainingOnly(result.moments))
        return Descended(state, result.metrics, result.squared_norms)
