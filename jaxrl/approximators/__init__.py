"""Function approximators. An update rule is written once, over any of them."""

from jaxrl.approximators.choice import approximator_field, default_approximator, network_field, with_network_for
from jaxrl.approximators.estimate import Estimate
from jaxrl.approximators.linear import Linear
from jaxrl.approximators.networks import MLP, Conv, Network
from jaxrl.approximators.policies import StochasticPolicy, build_policy
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.approximators.recurrent import GRU
from jaxrl.approximators.tables import Boxes, Table, Tiles

__all__ = [
    "GRU", "MLP", "Approximator", "Boxes", "Conv", "Estimate", "Function", "Linear", "Network", "StochasticPolicy",
    "Table", "Tiles", "approximator_field", "build_policy", "default_approximator", "network_field", "with_network_for",
]  # fmt: skip
