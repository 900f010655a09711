"""Finding the tables that a step goes through in full, although it changes them only where some are not 0.

In x ← x + c · z and z ← d · z, nothing happens to an entry at which z is 0, provided that c and d are finite. Such an
entry is idle, and the others are live.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxrl.kernels import indices
from jaxrl.kernels.graph import BOOL, Loop, Node, topological_order
from jaxrl.kernels.values import MAX_UNROLLED, Choice, Computed, Value, base_and_writes

# To go through a smaller table costs less than to keep track of its live entries.
MIN_ENTRIES = 1000


class Sparsity(NamedTuple):
    """How a step treats some tables of one size, which are known by their places in the carry.

    Attributes:
        sparse: those of the tables that are all 0 at an idle entry.
        written: the flat indices at which an idle entry may change after all.
        factors: the numbers that must be finite.
    """

    tables: list[int]
    sparse: list[int]
    written: list[Node]
    factors: list[Node]


def _is_rewritten(value: Value) -> bool:
    base, _ = base_and_writes(value)
    return isinstance(base, Computed) and not isinstance(base, Choice) and base.stored is None and base.work > 0


def _is_real_loop(node: Node) -> bool:
    return node.op == "loop" and not node.detail.is_branch


def find(before: Sequence[Value], after: Sequence[Value]) -> list[Sparsity]:
    """In a step from one carry to the next."""
    scalars = [node for value in after if value.size <= MAX_UNROLLED for node in value.nodes()]
    by_size = collections.defaultdict(list)
    for place, value in enumerate(after):
        if value.size >= MIN_ENTRIES and value.dtype.kind == "f" and _is_rewritten(value):
            by_size[value.size].append(place)
    # Another loop may well go through one of the tables, and would do so more slowly once they were rearranged.
    if not by_size or any(map(_is_real_loop, topological_order(scalars, lambda node: node.args))):
        return []
    found = []
    for tables in by_size.values():
        # The fewer tables that must be 0, the more entries are idle.
        best = analyse(before, after, tables, tables)
        sparse = tables
        for table in tables:
            fewer = [each for each in sparse if each != table]
            if fewer and (better := analyse(before, after, tables, fewer)):
                best = better
                sparse = fewer
        if best is not None:
            found.append(best)
    return found


def analyse(before: Sequence[Value], after: Sequence[Value], tables: list[int], sparse: list[int]) -> Sparsity | None:
    """None unless the step leaves all the tables as they are, at an entry where the `sparse` ones are 0."""
    memory = before[0].memory
    flat = Loop(memory.constant(before[tables[0]].size)).counter

    def entries(carry: Sequence[Value]) -> dict[int, Node]:
        return {table: carry[table].at(indices.unravel(memory, flat, carry[table].shape)) for table in tables}

    old = entries(before)
    new = entries(after)
    result = Sparsity(tables, sparse, [], [])
    # What each node that depends on the entry comes to, if the entry is idle.
    idle = {flat: flat} | {old[table]: memory.constant(0, old[table].dtype) for table in sparse}
    for node in topological_order(new.values(), lambda node: node.args):
        if _is_real_loop(node):
            return None
        is_from_a_branch = node.op == "final" and node.number > flat.number
        if node not in idle and (is_from_a_branch or not idle.keys().isdisjoint(node.args)):
            idle[node] = _when_idle(node, flat, idle, result, memory.constant(False, BOOL))
    is_unchanged = all(idle.get(new[table], new[table]) is idle.get(old[table]) for table in tables)
    return result if is_unchanged else None


def _when_idle(node: Node, flat: Node, idle: Mapping[Node, Node], assumed: Sparsity, false: Node) -> Node:
    """A simpler node with the same value, or else the node itself. What that takes is added to `assumed`."""
    args = [idle.get(arg, arg) for arg in node.args]
    if node.op == "select_n":
        condition, if_false, if_true = args
        return if_false if condition is false or if_false is if_true else node
    if node.op == "neg" and args[0].equals(0):
        return args[0]
    if len(args) != 2 or node.op == "load":
        return node
    for first, second in args, args[::-1]:
        is_the_same_everywhere = second not in idle and second in node.args
        if node.op == "eq" and first is flat and is_the_same_everywhere:
            assumed.written.append(second)
            return false
        if node.op == "mul" and node.dtype.kind == "f" and first.equals(0) and is_the_same_everywhere:
            assumed.factors.append(second)
            return first
        if node.op == "and" and first is false:
            return false
        if node.op == "add" and first.equals(0):
            return second
    return args[0] if node.op == "sub" and args[1].equals(0) else node
