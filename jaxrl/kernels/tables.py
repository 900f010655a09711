"""Putting whole arrays into tables, by loops over their entries."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.kernels.graph import Loop, Node
from jaxrl.kernels.indices import Index
from jaxrl.kernels.values import (
    MAX_UNROLLED,
    Choice,
    Computed,
    Stored,
    Value,
    base_and_writes,
    write_if,
)

# Inside a loop, up to this many entries are written out, unless each takes more than this work.
_MAX_UNROLLED_ENTRIES = 16
_MAX_UNROLLED_WORK = 64


class _Target(NamedTuple):
    """`value` is to replace the version `before`. `table` is the latest version, with the entries so far."""

    value: Value
    before: Node
    table: Node


def _is_unrolled(value: Value, axis: int) -> bool:
    """Whether the entries along the axes from this one are written out."""
    entries = math.prod(value.shape[axis:])
    if value.size <= MAX_UNROLLED and not isinstance(value, Computed):
        return True
    return entries == 1 or (entries <= _MAX_UNROLLED_ENTRIES and value.work <= _MAX_UNROLLED_WORK)


def _fill_block(targets: Sequence[_Target], outer: Index) -> list[Node]:
    memory = targets[0].value.memory
    blocks = [[(*outer, *inner) for inner in np.ndindex(target.value.shape[len(outer) :])] for target in targets]
    # These entries have not been replaced yet. To read them from the latest version lets the table change in place.
    for target, block in zip(targets, blocks, strict=True):
        for index in block:
            memory.unchanged_in[target.before, target.value.flat(index)] = target.table
    tables = []
    for (value, _, table), block in zip(targets, blocks, strict=True):
        for index in block:
            table = memory.store(table, value.flat(index), value.at(index))
        tables.append(table)
    return tables


def _fill_axis(targets: Sequence[_Target], outer: Index, length: int) -> list[Node]:
    if length == 1:
        return _fill(targets, (*outer, 0))
    loop = Loop(targets[0].value.memory.constant(length))
    carried = [loop.carry(target.table) for target in targets]
    inside = [target._replace(table=each.current) for target, each in zip(targets, carried, strict=True)]
    for each, table in zip(carried, _fill(inside, (*outer, loop.counter)), strict=True):
        each.next = table
    return [each.final for each in carried]


def _fill(targets: Sequence[_Target], outer: Index = ()) -> list[Node]:
    """Store the entries whose indices begin with `outer`. Arrays of one length share a loop, and so their work."""
    axis = len(outer)
    by_length: dict[int | None, list[int]] = collections.defaultdict(list)
    for number, target in enumerate(targets):
        by_length[None if _is_unrolled(target.value, axis) else target.value.shape[axis]].append(number)
    tables: dict[int, Node] = {}
    for length, numbers in by_length.items():
        group = [targets[number] for number in numbers]
        filled = _fill_block(group, outer) if length is None else _fill_axis(group, outer, length)
        tables.update(zip(numbers, filled, strict=True))
    return [tables[number] for number in range(len(targets))]


def _replace_if_chosen(choice: Choice, table: Node) -> Value:
    """If one of the two arrays is the table itself, give the table a pass only when the other is chosen."""
    memory = choice.memory
    for kept, other, replaces in (
        (choice.if_false, choice.if_true, choice.condition),
        (choice.if_true, choice.if_false, memory.logical_not(choice.condition)),
    ):
        base, writes = base_and_writes(kept)
        if isinstance(base, Stored) and base.version is table:
            loop = Loop(memory.constant(1), replaces)
            carried = loop.carry(table)
            (carried.next,) = _fill([_Target(other, table, carried.current)])
            return write_if(Stored(memory, choice.shape, carried.final), writes, memory.logical_not(replaces))
    return choice


def store(values: Sequence[Value], tables: Sequence[Node | None]) -> list[Node]:
    """A version of a table that holds each value. One that is in none yet replaces the version given, if any is."""
    bases = []
    pending = []
    for value, table in zip(values, tables, strict=True):
        base, writes = base_and_writes(value)
        if isinstance(base, Choice) and base.stored is None and table is not None:
            base, earlier_writes = base_and_writes(_replace_if_chosen(base, table))
            writes = (*earlier_writes, *writes)
        bases.append(base)
        pending.append(writes)

    versions = {number: version for number, base in enumerate(bases) if (version := base.table()) is not None}
    targets = {}
    for number, (base, table) in enumerate(zip(bases, tables, strict=True)):
        if number not in versions:
            table = table or base.memory.scratch(base.size, base.dtype)
            targets[number] = _Target(base, table, table)
    versions.update(zip(targets, _fill(list(targets.values())), strict=True))

    for number, writes in enumerate(pending):
        for write in writes:
            versions[number] = bases[number].memory.store(versions[number], *write)
    return [versions[number] for number in range(len(values))]


def compute_once(values: Sequence[Value]) -> None:
    """Keep in tables those of the arrays whose entries would otherwise be computed at every read."""
    bases = dict.fromkeys(base_and_writes(value)[0] for value in values)
    wanted = []
    for base in bases:
        if isinstance(base, Computed) and base.work > 0 and base.invariant is not None:
            base.keep_in(base.memory.read_only(base.invariant, base.size, base.dtype))
        elif isinstance(base, Computed) and base.work > 0:
            wanted.append(base)
    for base, version in zip(wanted, store(wanted, [None] * len(wanted)), strict=True):
        base.keep_in(version)


def stored(value: Value) -> Stored:
    (version,) = store([value], [None])
    return Stored(value.memory, value.shape, version)
