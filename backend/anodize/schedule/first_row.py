"""Runs a loop that mixes a matmul's rows in that matmul's epilogue, when there is only one row.

A causal convolution reads the rows before its own, so it is no epilogue in general. Its first row
reads a state and one row of the matmul, or of an epilogue, and a call with one token has no other.
"""

from dataclasses import dataclass

import numpy as np

from anodize.ir import index as ix
from anodize.ir.index import Index
from anodize.ir.reading import Inlined, memory_loads, reductions_in
from anodize.ir.scalar import Load, Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import Map, Store, Value
from anodize.schedule.epilogue import Section, pair_variables

RUN = "run"  # the variable that counts runs of the loop's columns


@dataclass(frozen=True)
class FirstRow:
    """One or two columns of `loop`, from as many of `source` that lie `start` further on."""

    loop: Map
    source: Value
    start: int
    loads: tuple[Load, ...]  # of `source`
    stores: tuple[Store, ...]

    def run_in(self, section: Section) -> Index | None:
        """Which run each pair of a section gives, whether or not the loop has that one."""
        columns = [column - self.start for column, _ in self.given_by(section)]
        length = len(self.loads)
        if len(columns) != length or columns[0] % length != 0:
            return None
        is_run = columns == [columns[0] + lane for lane in range(length)]
        return columns[0] // length if is_run else None

    def given_by(self, section: Section) -> list[tuple[Index, Scalar]]:
        """The elements of `source` that a pair of the first row has, each with its column."""
        if isinstance(self.source, Matmul):
            return [(x.indices[2], x) for x in section.results if x.value is self.source]
        batch, row, _ = pair_variables(section.matmuls[0], section.columns)
        first: dict[ix.Atom, Index] = dict.fromkeys(ix.variables_of(batch, row), 0)
        return [
            (ix.substitute(ix.flatten(store.indices, self.source.shape), first), store.element)
            for store in section.stores
            if store.target is self.source and store.condition == 1
        ]


def first_row(
    source: Matmul | Map, sections: list[Section], loop: Map, inlined: Inlined
) -> FirstRow | None:
    matmul = sections[0].matmuls[0]
    *rows, width = [size for size in loop.shape if size != 1] or [1]
    is_by_row = rows == [matmul.rows] and matmul.batch == 1 and loop.shape[-1] == width
    if not is_by_row or ix.low(matmul.rows) > 1 or not isinstance(width, int) or width % 2 != 0:
        return None
    if reductions_in(loop.sample(), inlined):
        return None
    ways = (_in_runs(length, source, loop, inlined) for length in (2, 1))
    return next((way for way in ways if way and _is_covered(way, sections)), None)


def _in_runs(length: int, source: Value, loop: Map, inlined: Inlined) -> FirstRow | None:
    first = length * ix.variable(RUN, loop.shape[-1] // length)
    columns = [first + lane for lane in range(length)]
    stores = tuple(loop.store((*[0] * (len(loop.shape) - 1), column)) for column in columns)
    read = [x for store in stores for x in memory_loads(store.scalars(), inlined)]
    loads = tuple(load for load in read if load.value is source)
    start = loads[0].offset - first if loads else None
    if not isinstance(start, int) or [x.offset - start for x in loads] != columns:
        return None
    return FirstRow(loop, source, start, loads, stores)


def _is_covered(found: FirstRow, sections: list[Section]) -> bool:
    runs = [s.for_each_pair(run) for s in sections if (run := found.run_in(s)) is not None]
    count = ix.high(found.loop.shape[-1]) // len(found.loads)
    return bool(runs) and bool(np.isin(range(count), np.concatenate(runs)).all())
