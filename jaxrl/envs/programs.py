"""Partial programs: behaviour written out, with choices left open for a learner.

    def cross(door):                                  # a subroutine is a function that returns statements
        return Until(at(door), Do(towards(door)))

    program = If(in_last_room, Choose("up", "down", "left", "right"), Choose(cross(north), cross(east)))

A list runs its statements in order, and a bare action stands for `Do(action)`. Conditions and computed actions are
JAX functions of the observation. The program starts again whenever it finishes.
"""

import dataclasses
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
        default_names = [option if isinstance(option, str) else str(index) for index, option in enumerate(options)]
        # This is how a frozen dataclass's own __init__ sets its fields.
        object.__setattr__(self, "options", (*options, *named.values()))
        object.__setattr__(self, "names", (*default_names, *named))


@dataclasses.dataclass(frozen=True)
class If:
    """Run `then` if the condition holds, and `otherwise` if not."""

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
    """A program as a graph. Its nodes are numbered from 0, where it begins: the choices, the actions, then the tests.

    Attributes:
        choices: the names of the options at each `Choose`.
        actions: the action of each `Do`.
        tests: the condition of each `If`, `While` and `Until`.
        following: the nodes that each leads to: one for each option, one after an action, or (if false, if true).
        depth: the most nodes that can be passed without acting.
    """

    choices: tuple[tuple[str, ...], ...] = fields.data()
    actions: tuple[Any, ...] = fields.data()
    tests: tuple[Condition, ...] = fields.data()
    following: tuple[tuple[int, ...], ...] = fields.data()
    depth: int = fields.data()


@dataclasses.dataclass(eq=False)
class _Node:
    """A statement in the graph, with the nodes that it leads to, in the order of `Flowchart.following`."""

    statement: Any
    successors: list["_Node"]


def _add_nodes(statement: Any, next_node: _Node, nodes: list[_Node]) -> _Node:
    """Add a statement's nodes to `nodes`, leading on to `next_node`, and give the one at which it begins.

    A subroutine that is used twice gets two sets of nodes, so no call stack is needed.
    """
    if isinstance(statement, list | tuple):
        for step in reversed(statement):
            next_node = _add_nodes(step, next_node, nodes)
        return next_node
    if not isinstance(statement, Do | Choose | If | While | Until):
        statement = Do(statement)
    node = _Node(statement, [next_node])
    nodes.append(node)
    if isinstance(statement, Choose):
        node.successors = [_add_nodes(option, next_node, nodes) for option in statement.options]
    elif isinstance(statement, If):
        node.successors = [_add_nodes(branch, next_node, nodes) for branch in (statement.otherwise, statement.then)]
    elif isinstance(statement, While):
        body = _add_nodes(statement.body, node, nodes)
        node.successors = [next_node, body]
    elif isinstance(statement, Until):
        body = _add_nodes(statement.body, node, nodes)
        node.successors = [body, next_node]
        return body
    return node


def flowchart(program: Any) -> Flowchart:
    """Compile a program. Raises `TypeError` if it is not one."""
    if isinstance(program, Flowchart):
        return program
    if not isinstance(program, list | tuple | Choose | If | While | Until):
        raise TypeError
    nodes: list[_Node] = []
    end = _Node(None, [])
    first = _add_nodes(program, end, nodes)
    if not any(isinstance(node.statement, Choose) for node in nodes):
        raise InputError("The program has no Choose, so there is nothing to learn.")
    # The program starts again when it finishes.
    for node in nodes:
        node.successors = [first if successor is end else successor for successor in node.successors]
    # An episode must begin at a choice, if only one with a single option.
    entry = first if isinstance(first.statement, Choose) else _Node(Choose(begin=()), [first])
    choices = [entry, *(node for node in nodes if isinstance(node.statement, Choose) and node is not entry)]
    actions = [node for node in nodes if isinstance(node.statement, Do)]
    tests = [node for node in nodes if not isinstance(node.statement, Choose | Do)]
    ordered = [*choices, *actions, *tests]
    number_of = {node: number for number, node in enumerate(ordered)}
    return Flowchart(
        choices=tuple(node.statement.names for node in choices),
        actions=tuple(node.statement.action for node in actions),
        tests=tuple(node.statement.condition for node in tests),
        following=tuple(tuple(number_of[successor] for successor in node.successors) for node in ordered),
        depth=_longest_path([*choices, *tests]),
    )


def _longest_path(instant_nodes: list[_Node]) -> int:
    """The most nodes on a path among those that take no time. Each round removes the nodes at which paths end."""
    remaining = set(instant_nodes)
    length = 0
    while remaining:
        path_ends = {node for node in remaining if remaining.isdisjoint(node.successors)}
        if not path_ends:
            raise InputError(
                "The program can go round without acting, so time could stand still. "
                "Make each loop take an action: Until runs its body at least once."
            )
        remaining -= path_ends
        length += 1
    return length
