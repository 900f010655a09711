"""Search spaces other than a plain grid. Multiply spaces to cross them."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.engine.budget import count_of
from jaxrl.study.space import MOST_CONFIGURATIONS, Axis, SearchSpace, listed


@dataclasses.dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`: evenly in their logarithm if `log`, and only integers if `whole`."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        low, high = fields.Number().accept("low", self.low), fields.Number().accept("high", self.high)
        fields.Flag().accept("log", self.log)
        if fields.Flag().accept("whole", self.whole) and (low % 1 or high % 1):
            raise InputError(f"A range of whole numbers needs whole ends, not {low:g} and {high:g}.")
        if low > high or (self.log and low <= 0):
            raise InputError(f"A range needs low ≤ high, and a log range needs low > 0, not {low:g} to {high:g}.")

    def at(self, share: float) -> float:
        high = self.high + self.whole
        value = self.low * (high / self.low) ** share if self.log else self.low + share * (high - self.low)
        return math.floor(value) if self.whole else min(max(float(f"{value:.6g}"), self.low), self.high)


def grid(axes: Mapping[str, Any]) -> SearchSpace:
    """Every combination of the values. A plain mapping means the same."""
    return SearchSpace.of(axes)


def paired(columns: Mapping[str, Any]) -> SearchSpace:
    """The first value of each field, then the second of each, and so on."""
    values = {name: listed(name, each) for name, each in columns.items()}
    if len({len(each) for each in values.values()}) != 1:
        raise InputError(
            f"Paired fields need equally many values, not { {name: len(each) for name, each in values.items()} }."
        )
    return SearchSpace((Axis("_and_".join(values), values),))


def sample(ranges: Mapping[str, Any], count: int, method: str = "sobol", seed: int = 0) -> SearchSpace:
    """`count` points, by "sobol" or "random". Each field has a `Range`, or a list of values to choose from."""
    from scipy.stats import qmc

    count, method = (
        count_of("count", count, MOST_CONFIGURATIONS),
        fields.OneOf(("sobol", "random")).accept("method", method),
    )
    if not ranges:
        raise InputError("A sample needs at least one field.")
    rng = np.random.default_rng(fields.Number(0, whole=True).accept("seed", seed))
    with warnings.catch_warnings(
        action="ignore"
    ):  # Sobol points are best balanced in powers of 2, and still good otherwise.
        points = (
            qmc.Sobol(len(ranges), rng=rng).random(count) if method == "sobol" else rng.random((count, len(ranges)))
        )
    columns = {}
    for (name, given), shares in zip(ranges.items(), points.T.tolist(), strict=True):
        options = [] if isinstance(given, Range) else listed(name, given)
        columns[name] = [options[int(share * len(options))] if options else given.at(share) for share in shares]
    return SearchSpace((Axis("sample", columns),))
