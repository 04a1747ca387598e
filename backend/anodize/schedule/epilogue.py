"""Runs an elementwise operator after a matmul in that matmul's epilogue.

A matmul kernel hands its results to generated code in pairs of neighbouring columns. Weights are
constants, so their rows can be reordered until whatever a loop needs together is such a pair:

    y + residual               columns (2p, 2p+1) as they are
    silu(gate) * up            row p of each of two matrices
    y*cos + rotate(y)*sin      columns d and d + size/2 of each head

A loop may take only some of the columns, as RoPE does of a fused QKV weight. The pairing is found
from the loop's index expressions, not from the operators that made them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.folding import is_static, tabulate
from anodize.ir.index import Index, Indices
from anodize.ir.reading import Inlined, memory_loads, reductions_in
from anodize.ir.scalar import Load
from anodize.ir.templates import Matmul
from anodize.ir.values import Loop, Store, Value, axes

Place = Callable[[Index, Index, Index], Indices]  # (batch, row, column) to a loop's position


@dataclass(frozen=True)
class Section:
    """What becomes of a run of the kernel's columns, in terms of `pair_variables`."""

    columns: Index
    results: tuple[Load, Load]  # of matmuls: what the two columns of a pair are
    stores: tuple[Store, ...]

    @property
    def matmuls(self) -> list[Matmul]:
        return list(dict.fromkeys(x.value for x in self.results if isinstance(x.value, Matmul)))

    def columns_of(self, result: Load) -> np.ndarray:
        """Which column of its matmul a result is, for each pair."""
        return self.for_each_pair(result.indices[2])

    def for_each_pair(self, column: Index) -> np.ndarray:
        assert isinstance(self.columns, int)
        pairs = np.arange((self.columns + 1) // 2)
        grids: dict[ix.Atom, np.ndarray] = dict.fromkeys(ix.variables_of(column), pairs)
        return np.broadcast_to(tabulate(column, grids), pairs.shape)

    def weight_rows(self, matmuls: Sequence[Value]) -> np.ndarray:
        """For each column, its row among the weights of `matmuls`, put end to end."""
        rows = [
            self.columns_of(x) + sum(ix.high(m.shape[2]) for m in matmuls[: matmuls.index(x.value)])
            for x in self.results
        ]
        return np.stack(rows, axis=1).reshape(-1)[: ix.high(self.columns)]

    @property
    def reorders(self) -> bool:
        """Whether its columns are anything but those of one matmul, in order."""
        matmul, *others = self.matmuls
        _, _, pair = pair_variables(matmul, self.columns)
        in_order = all(
            result.indices[2] in (column, ix.at_most_last(column, self.columns))
            for result, column in zip(self.results, (2 * pair, 2 * pair + 1), strict=True)
        )
        return bool(others) or self.columns != matmul.columns or not in_order

    def also_storing(self, matmuls: Sequence[Value]) -> "Section":
        """With the results of some matmuls stored as they are, for their other readers."""
        _, _, pair = pair_variables(self.matmuls[0], self.columns)
        plain = (
            Store(result.value, result.indices, result, ix.less(2 * pair + side, self.columns))
            for side, result in enumerate(self.results)
            if result.value in matmuls
        )
        return replace(self, stores=(*self.stores, *plain))


def pair_variables(matmul: Matmul, columns: Index) -> Indices:
    pairs = ix.ceil_divide(columns, 2)
    names = {"batch": matmul.batch, "row": matmul.rows, "pair": pairs}
    return tuple(ix.variable(name, extent) for name, extent in names.items())


def remaining_section(matmul: Matmul, fused: Sequence[Section]) -> list[Section] | None:
    """Stores the columns that no fused section has. None unless they lie in even runs."""
    own = [section for section in fused if matmul in section.matmuls]
    if not own:
        return [_plain_section(matmul, matmul.columns, lambda column: column)]
    if not any(section.reorders for section in own):
        return []
    taken = [s.columns_of(x) for s in own for x in s.results if x.value is matmul]
    rest = np.setdiff1d(np.arange(ix.high(matmul.columns)), np.concatenate(taken))
    if len(rest) == 0:
        return []
    starts = np.flatnonzero(np.diff(rest) > 1) + 1
    run = int(starts[0]) if len(starts) else len(rest)
    period = int(rest[run] - rest[0]) if len(starts) else run

    def place(column: Index) -> Index:
        return int(rest[0]) + column // run * period + column % run

    if len(rest) % 2 == 1 or [place(column) for column in range(len(rest))] != rest.tolist():
        return None
    return [_plain_section(matmul, len(rest), place)]


def _plain_section(matmul: Matmul, columns: Index, place: Callable[[Index], Index]) -> Section:
    batch, row, pair = pair_variables(matmul, columns)
    first, second = (Load(matmul, (batch, row, place(2 * pair + side))) for side in (0, 1))
    return Section(columns, (first, second), ()).also_storing([matmul])


def fused_section(matmuls: Sequence[Matmul], loop: Loop, inlined: Inlined) -> Section | str:
    """Runs `loop` on the results of matmuls that share their left operand, or says why not."""
    sample = loop.sample()
    if reductions_in(sample, inlined):
        return "it has a reduction, which needs more than a pair of results"
    if len(matmuls) > 2:
        return "it combines more than two matmuls"
    loads = [load for load in memory_loads(sample, inlined) if load.value in matmuls]
    reason = "it does not read each result in one place"
    for columns, stores in _candidates(matmuls, loop, loads, _gaps(matmuls, loop, inlined)):
        used = memory_loads((scalar for store in stores for scalar in store.scalars()), inlined)
        results = [load for load in used if load.value in matmuls]
        if len(results) == 1 and columns == 1:
            results.append(Load(matmuls[0], (*results[0].indices[:2], 1)))
        if len(results) != 2:
            reason = "the results that it combines do not form pairs"
            continue
        results.sort(key=lambda load: (load.value.serial, _first_column(load)))
        section = Section(columns, (results[0], results[1]), stores)
        if (fault := _fault_of(section)) is None:
            return section
        reason = fault
    return reason


def _gaps(matmuls: Sequence[Matmul], loop: Loop, inlined: Inlined) -> set[int]:
    """How far apart the columns lie that the loop's first position reads."""
    scalars = loop.store((0,) * len(loop.domain)).scalars()
    offsets = [load.offset for load in memory_loads(scalars, inlined) if load.value in matmuls]
    return {abs(gap) for offset in offsets if isinstance(gap := offset - offsets[0], int)}


def _candidates(
    matmuls: Sequence[Matmul], loop: Loop, loads: list[Load], gaps: set[int]
) -> Iterator[tuple[Index, tuple[Store, ...]]]:
    """Ways to give each position of the loop to exactly one pair, with how many columns that is."""
    columns = sum(matmul.columns for matmul in matmuls)
    for load in loads:
        ways = [(width, _invert(load, width, loop)) for width in (columns // 2, columns)]
        for width, place in [*ways, _invert_rows(load, loop)]:
            if place is None:
                continue
            if 2 * width == columns or ix.high(2 * width) < ix.low(columns):
                yield 2 * width, (loop.store(place(*pair_variables(matmuls[0], 2 * width))),)
            batch, row, pair = pair_variables(matmuls[0], width)
            for gap in sorted({1} | {gap for gap in gaps if gap and width % (2 * gap) == 0}):
                first = pair // gap * 2 * gap + pair % gap
                # The last pair of an odd count reaches past its row, which views would carry over.
                stores = (
                    replace(
                        loop.store(place(batch, row, ix.at_most_last(column, width))),
                        condition=ix.less(column, width),
                    )
                    for column in (first, first + gap)
                )
                yield width, tuple(stores)


def _first_column(load: Load) -> int:
    """The column that a load reads for pair 0."""
    column = load.indices[2]
    return ix.high(ix.substitute(column, dict.fromkeys(ix.variables_of(column), 0)))


def _invert(load: Load, width: Index, loop: Loop) -> Place | None:
    """Which position of the loop reads a given element, if it reads `width` columns once each."""
    shape = (*load.value.shape[:2], width)
    moving = [axis for axis, size in enumerate(loop.domain) if ix.high(size) > 1]
    order = _order_of_axes(ix.flatten(load.indices, shape), ix.product(shape), moving, loop)
    return None if order is None else _placing(loop, order, shape)


def _invert_rows(load: Load, loop: Loop) -> tuple[Index, Place | None]:
    """The same for a loop that reads every row, and whose other axes choose among the columns."""
    variables = axes(loop.domain)
    row = ix.flatten(load.indices[:2], load.value.shape[:2])
    moving = [axis for axis, variable in enumerate(variables) if variable != 0]
    across = [a for a in moving if not ix.variables_of(variables[a]) & ix.variables_of(row)]
    width = ix.product(loop.domain[axis] for axis in across)
    down = [axis for axis in moving if axis not in across]
    order = _order_of_axes(row, ix.product(load.value.shape[:2]), down, loop)
    if order is None or not isinstance(width, int):
        return width, None
    return width, _placing(loop, order + across, (*load.value.shape[:2], width))


def _order_of_axes(offset: Index, count: Index, moving: list[int], loop: Loop) -> list[int] | None:
    """The order, outermost first, in which those axes flatten to `offset` and cover `count`."""
    variables = axes(loop.domain)
    inner_first: list[int] = []
    stride: Index = 1
    while remaining := [axis for axis in moving if axis not in inner_first]:
        terms = set(ix.terms_of(offset))
        found = [a for a in remaining if set(ix.terms_of(variables[a] * stride)) <= terms]
        if not found:
            return None
        offset -= variables[found[0]] * stride
        stride *= loop.domain[found[0]]
        inner_first.append(found[0])
    return inner_first[::-1] if offset == 0 and stride == count else None


def _placing(loop: Loop, order: list[int], shape: Indices) -> Place:
    def place(*element: Index) -> Indices:
        sizes = [loop.domain[axis] for axis in order]
        found = dict(zip(order, ix.unflatten(ix.flatten(element, shape), sizes), strict=True))
        return tuple(found.get(axis, 0) for axis in range(len(loop.domain)))

    return place


def _fault_of(section: Section) -> str | None:
    first = section.matmuls[0]
    batch, row, pair = pair_variables(first, section.columns)
    for result in section.results:
        place = ix.flatten(result.indices[:2], first.shape[:2])
        if place != ix.flatten((batch, row), first.shape[:2]):
            return "it combines results of different rows"
        column = result.indices[2]
        if ix.variables_of(column) - ix.variables_of(pair) or any(sc.lookups_in([column])):
            return "the columns that it reads depend on the row or on data"
    if not section.reorders:
        return None
    if first.weight_format is None:
        return "it needs the weights reordered, and they are not constant"
    if section.columns % 2 != 0 or not all(is_static(x.indices[2]) for x in section.results):
        return "the columns that it reads do not form pairs"
    for result in section.results:
        columns = section.columns_of(result)
        if columns.min() < 0 or columns.max() >= ix.high(result.value.shape[2]):
            return "it pads the results"
    rows = section.weight_rows(section.matmuls)
    return None if len(np.unique(rows)) == len(rows) else "it reads a result in several places"
