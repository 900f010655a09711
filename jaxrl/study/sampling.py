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
from jaxrl.study.space import MAX_CONFIGURATIONS, Axis, SearchSpace, listed


@dataclasses.dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`: evenly in their logarithm if `log`, and only integers if `whole`."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        low = fields.Number().accept("low", self.low)
        high = fields.Number().accept("high", self.high)
        fields.Flag().accept("log", self.log)
        if fields.Flag().accept("whole", self.whole) and (low % 1 or high % 1):
            raise InputError(f"A range of whole numbers needs whole ends, not {low:g} and {high:g}.")
        if low > high or (self.log and low <= 0):
            raise InputError(f"A range needs low ≤ high, and a log range needs low > 0, not {low:g} to {high:g}.")

    def quantile(self, probability: float) -> float:
        """The value with this share of the range below it, for a share in [0, 1)."""
        low = self.low
        # Whole numbers are rounded down, so `high` needs an interval above it to be as likely as the others.
        high = self.high + 1 if self.whole else self.high
        value = low * (high / low) ** probability if self.log else low + probability * (high - low)
        if self.whole:
            return math.floor(value)
        rounded = float(f"{value:.6g}")  # Short enough to read in a table, and to type again.
        return min(max(rounded, self.low), self.high)


def grid(axes: Mapping[str, Any]) -> SearchSpace:
    """Every combination of the values. A plain mapping means the same.

    Args:
        axes: a list of values for each field.
    """
    return SearchSpace.of(axes)


def paired(columns: Mapping[str, Any]) -> SearchSpace:
    """The first value of each field, then the second of each, and so on.

    Args:
        columns: a list for each field, all of one length.
    """
    values = {name: listed(name, column) for name, column in columns.items()}
    lengths = {name: len(column) for name, column in values.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"Paired fields need equally many values, not {lengths}.")
    return SearchSpace((Axis("_and_".join(values), values),))


def sample(ranges: Mapping[str, Any], count: int, method: str = "sobol", seed: int = 0) -> SearchSpace:
    """Configurations that are spread over ranges.

    Args:
        ranges: for each field a `Range`, or a list of values to choose from.
        count: how many configurations.
        method: "sobol" or "random".
        seed: of the sample, and not of any run.
    """
    from scipy.stats import qmc

    count = count_of("count", count, MAX_CONFIGURATIONS)
    method = fields.OneOf(("sobol", "random")).accept("method", method)
    if not ranges:
        raise InputError("A sample needs at least one field.")
    rng = np.random.default_rng(fields.Number(0, whole=True).accept("seed", seed))
    if method == "sobol":
        # SciPy warns unless the count is a power of 2. Sobol points are best balanced then, and still good otherwise.
        with warnings.catch_warnings(action="ignore"):
            points = qmc.Sobol(len(ranges), rng=rng).random(count)
    else:
        points = rng.random((count, len(ranges)))
    columns: dict[str, list[Any]] = {}
    for (name, domain), coordinates in zip(ranges.items(), points.T.tolist(), strict=True):
        if isinstance(domain, Range):
            columns[name] = [domain.quantile(coordinate) for coordinate in coordinates]
        else:
            options = listed(name, domain)
            columns[name] = [options[int(coordinate * len(options))] for coordinate in coordinates]
    return SearchSpace((Axis("sample", columns),))
