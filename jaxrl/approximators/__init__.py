"""Function approximators. An update rule is written once, over any of them."""

from jaxrl.approximators.choice import approximator, build, fitting
from jaxrl.approximators.estimate import Estimate
from jaxrl.approximators.linear import Linear
from jaxrl.approximators.networks import MLP, Network
from jaxrl.approximators.policies import build_policy
from jaxrl.approximators.protocols import Approximator, Function, on_batch
from jaxrl.approximators.tables import Boxes, Table, Tiles

__all__ = [
    "MLP", "Approximator", "Boxes", "Estimate", "Function", "Linear", "Network", "Table", "Tiles", "approximator",
    "build", "build_policy", "fitting", "on_batch",
]  # fmt: skip
