"""Learning from demonstrations. Each method is an offline agent, so it sweeps and reports like any other."""

from typing import Any

from jaxrl.apprenticeship.cloning import Cloning
from jaxrl.apprenticeship.entropy import MaxEntropy
from jaxrl.apprenticeship.matching import FeatureMatching
from jaxrl.apprenticeship.rewards import Blocks, Rewarded

IRL_METHODS: dict[str, Any] = {
    "max-margin": FeatureMatching,
    "projection": lambda **fields: FeatureMatching(projection=True, **fields),
    "max-entropy": MaxEntropy,
}

__all__ = ["IRL_METHODS", "Blocks", "Cloning", "FeatureMatching", "MaxEntropy", "Rewarded"]
