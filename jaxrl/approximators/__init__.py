"""Function approximators. An update rule is written once, over any of them."""

from jaxrl.approximators.choice import approximator, build
from jaxrl.approximators.estimate import Estimate
from jaxrl.approximators.linear import Linear
from jaxrl.approximators.policies import build_policy
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.approximators.table import Table

__all__ = ["Approximator", "Estimate", "Function", "Linear", "Table", "approximator", "build", "build_policy"]
