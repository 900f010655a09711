"""The lane program's statements as MLIR, for one thread of an NVIDIA GPU. Each thread leaves a loop when it likes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, memref, scf

from jaxrl.kernels import mlir_arithmetic
from jaxrl.kernels.graph import BOOL, FLOAT, INDEX, Node, Table
from jaxrl.kernels.mlir_arithmetic import constant, from_word, index_constant, to_word
from jaxrl.kernels.schedule import For, Load, Statement, Store
from jaxrl.kernels.warp_perceptron import WARP_SIZE


class Place(NamedTuple):
    """Entry i of a table is the word `memory[*before, start + i, *after]`."""

    memory: Any
    start: int
    before: Sequence[ir.Value] = ()
    after: Sequence[ir.Value] = ()

    def indices(self, flat_index: ir.Value, distance: int = 0) -> list[ir.Value]:
        entry = arith.addi(arith.index_cast(ir.IndexType.get(), flat_index), index_constant(self.start + distance))
        return [*self.before, entry, *self.after]


class Writer:
    """`synchronised` are the tables that all the threads of a warp read and write together."""

    def __init__(self, places: Mapping[Table, Place], synchronised: Collection[Table]) -> None:
        self.places = places
        self.synchronised = synchronised
        self.values: dict[Node, ir.Value] = {}

    def write(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, For):
                self._loop(statement)
            elif isinstance(statement, Load):
                self.values[statement.node] = self._load(*statement)
            elif isinstance(statement, Store):
                self._store(*statement)
            else:
                args = [self.values[arg] for arg in statement.args]
                self.values[statement] = mlir_arithmetic.arithmetic(statement, args)

    def _loop(self, statement: For) -> None:
        loop, scalars, body = statement
        parameters = [loop.counter, *(each.current for each in scalars)]
        initial = [constant(0, INDEX), *(self.values[each.initial] for each in scalars)]
        types = [value.type for value in initial]
        operation = scf.WhileOp(types, initial)

        test = operation.before.blocks.append(*types)
        with ir.InsertionPoint(test):
            current = dict(zip(parameters, test.arguments, strict=True))
            goes_on = constant(True, BOOL) if loop.running is None else current[loop.running.current]
            if loop.count is not None:
                has_more = arith.cmpi(arith.CmpIPredicate.slt, current[loop.counter], self.values[loop.count])
                goes_on = arith.andi(goes_on, has_more)
            scf.condition(goes_on, list(test.arguments))

        inside = operation.after.blocks.append(*types)
        with ir.InsertionPoint(inside):
            self.values.update(zip(parameters, inside.arguments, strict=True))
            self.write(body)
            next_counter = arith.addi(self.values[loop.counter], constant(1, INDEX))
            scf.yield_([next_counter, *(self.values[each.next] for each in scalars)])
        _, *results = operation.results
        self.values.update(zip((each.final for each in scalars), results, strict=True))

    def _load(self, node: Node, table: Table) -> ir.Value:
        place = self.places[table]
        _, flat_index, *inputs = node.args

        def entry(distance: int) -> ir.Value:
            return from_word(memref.load(place.memory, place.indices(self.values[flat_index], distance)), table.dtype)

        if node.op == "load":
            return entry(0)
        # warp_dot: Σᵢ xᵢ · table[index + i · stride], where the inputs of the warp's thread t are xₜ, xₜ₊₃₂, and so on.
        stride = node.detail
        total = constant(0, FLOAT)
        for row in range(WARP_SIZE * len(inputs)):
            slot, thread = divmod(row, WARP_SIZE)
            total = math.fma(
                mlir_arithmetic.shuffle("idx", self.values[inputs[slot]], thread), entry(row * stride), total
            )
        return total

    def _store(self, table: Table, flat_index: Node, entry: Node) -> None:
        place = self.places[table]
        # Or one thread could store an entry before another had loaded it, or after another had stored it again.
        if table in self.synchronised:
            _synchronise_warp()
        memref.store(to_word(self.values[entry], table.dtype), place.memory, place.indices(self.values[flat_index]))


def _synchronise_warp() -> None:
    llvm.inline_asm(None, [], "bar.warp.sync -1;", "~{memory}", has_side_effects=True)
