"""Function approximators. An update rule is written once, over any of them."""

from jaxrl.approximators.choice import approximator, build, fitting
from jaxrl.approximators.estimate import Estimate
from jaxrl.approximators.linear import Linear
from jaxrl.approximators.policies import build_policy
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.approximators.tables import Boxes, Table, Tiles

__all__ = [
    "Approximator", "Boxes", "Estimate", "Function", "Linear", "Table", "Tiles", "approximator", "build",
    "build_policy", "fitting",
]  # fmt: skip
