"""Partial programs: behaviour written out, with choices left open for a learner.

    def cross(door):                                  # a subroutine is a function that returns statements
        return Until(at(door), Do(towards(door)))

    program = If(in_last_room, Choose("up", "down", "left", "right"), Choose(cross(north), cross(east)))

A list runs its statements in order, and a bare action stands for `Do(action)`. Conditions and computed actions are
JAX functions of the observation. The program starts again whenever it finishes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxrl.core import fields
from jaxrl.core.errors import InputError

Condition = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Do:
    """Take an action: a label, a number, or a function of the observation."""

    action: Any


@dataclasses.dataclass(frozen=True, init=False)
class Choose:
    """A choice point: the learner picks one of the options. Keywords name them."""

    options: tuple[Any, ...]
    names: tuple[str, ...]

    def __init__(self, *options: Any, **named: Any) -> None:
        if not (options or named):
            raise InputError("Choose needs at least one option.")
        names = (option if isinstance(option, str) else str(place) for place, option in enumerate(options))
        vars(self).update(options=(*options, *named.values()), names=(*names, *named))


@dataclasses.dataclass(frozen=True)
class If:
    condition: Condition
    then: Any
    otherwise: Any = ()


@dataclasses.dataclass(frozen=True)
class While:
    """Run the body for as long as the condition holds, which may be never."""

    condition: Condition
    body: Any


@dataclasses.dataclass(frozen=True)
class Until:
    """Run the body, and again until the condition holds."""

    condition: Condition
    body: Any


@dataclasses.dataclass(frozen=True)
class Flowchart:
    """A program's points, numbered with the choices first, then the actions, then the tests. Point 0 comes first.

    Attributes:
        following: the points that each leads to: one for each option, one after an action, or (if false, if true).
        depth: the most points that can be passed without acting.
    """

    choices: tuple[tuple[str, ...], ...] = fields.data()
    actions: tuple[Any, ...] = fields.data()
    tests: tuple[Condition, ...] = fields.data()
    following: tuple[tuple[int, ...], ...] = fields.data()
    depth: int = fields.data()


@dataclasses.dataclass(eq=False)
class _Point:
    statement: Any
    following: list["_Point"]


def _linked(statement: Any, after: _Point, points: list[_Point]) -> _Point:
    """The point at which `statement` begins, given the one that follows it. Each call of a subroutine gets its own."""
    if isinstance(statement, list | tuple):
        return functools.reduce(lambda later, each: _linked(each, later, points), reversed(statement), after)
    point = _Point(statement if isinstance(statement, Do | Choose | If | While | Until) else Do(statement), [after])
    points.append(point)
    if isinstance(statement, Choose):
        point.following = [_linked(option, after, points) for option in statement.options]
    elif isinstance(statement, If):
        point.following = [_linked(branch, after, points) for branch in (statement.otherwise, statement.then)]
    elif isinstance(statement, While):
        point.following = [after, _linked(statement.body, point, points)]
    elif isinstance(statement, Until):
        point.following = [_linked(statement.body, point, points), after]
        return point.following[0]
    return point


def flowchart(program: Any) -> Flowchart:
    if isinstance(program, Flowchart):
        return program
    if not isinstance(program, list | tuple | Choose | If | While | Until):
        raise TypeError
    points: list[_Point] = []
    end = _Point(None, [])
    first = _linked(program, end, points)
    if not any(isinstance(point.statement, Choose) for point in points):
        raise InputError("The program has no Choose, so there is nothing to learn.")
    for point in points:
        point.following = [first if later is end else later for later in point.following]
    # An episode must begin at a choice, if only one with a single option.
    opening = first if isinstance(first.statement, Choose) else _Point(Choose(begin=()), [first])
    choices = [opening, *(point for point in points if isinstance(point.statement, Choose) and point is not opening)]
    actions = [point for point in points if isinstance(point.statement, Do)]
    tests = [point for point in points if not isinstance(point.statement, Choose | Do)]
    numbers = {point: number for number, point in enumerate([*choices, *actions, *tests])}
    return Flowchart(
        tuple(point.statement.names for point in choices),
        tuple(point.statement.action for point in actions),
        tuple(point.statement.condition for point in tests),
        tuple(tuple(numbers[later] for later in point.following) for point in numbers),
        _depth([*choices, *tests]),
    )


def _depth(idle: list[_Point]) -> int:
    """The longest path through the points that take no time."""
    remaining, depth = set(idle), 0
    while remaining:
        last = {point for point in remaining if remaining.isdisjoint(point.following)}
        if not last:
            raise InputError(
                "The program can go round without acting, so time could stand still. "
                "Make each loop take an action: Until runs its body at least once."
            )
        remaining, depth = remaining - last, depth + 1
    return depth
