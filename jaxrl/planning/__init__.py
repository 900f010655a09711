"""Exact planning in finite environments."""

from jaxrl.planning.solution import Solution, solve

__all__ = ["Solution", "solve"]
