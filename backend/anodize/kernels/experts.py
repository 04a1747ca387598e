"""Launches a matmul whose matrices each token chooses.

For a few tokens it is a matvec that looks up each expert. For more, `experts.metal` first sorts the
pairs of a token and an expert by expert, into tiles that each have one expert and some rows. The
usual matrix kernels then take one such tile as a batch, so an expert is read once for all its rows.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.experts import ExpertMatmul, Operand
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import Buffer, Store, Value, scratch
from anodize.kernels.choices import all_of
from anodize.kernels.devices import Device
from anodize.kernels.emit import Method
from anodize.kernels.launch import Binding, KernelBuilder, Launch, Planning
from anodize.kernels.loops import RUN_SIGNATURE
from anodize.kernels.matmul import launch_matvec, launch_thin, launch_tiled
from anodize.kernels.matmul_operands import MatmulOperands
from anodize.schedule.decisions import MatmulStep

SORTING_BYTES = 8  # of threadgroup memory, for each expert
TILE_FIELDS = ("tile_expert", "tile_first", "tile_rows")


@dataclass(frozen=True)
class _Sorted:
    order: Value  # [pairs], those of each expert together
    tiles: Value  # [tiles, 3], the `TILE_FIELDS` of each. Those that are left over have no rows.
    tile_rows: int  # the most


def launch_experts(step: MatmulStep, planning: Planning) -> Iterator[Launch]:
    operands = _ChosenOperands(step, planning)
    matmul = operands.chosen

    def is_sorted(device: Device) -> Index:
        """With `few_rows` or fewer, a fused norm is not stored."""
        has_company = ix.less(device.unsorted_pairs * matmul.experts, matmul.pairs)
        fits = ix.at_most(SORTING_BYTES * matmul.experts, device.threadgroup_bytes)
        return all_of(ix.less(device.few_rows, matmul.tokens), has_company, fits)

    def is_thin(device: Device) -> Index:
        return ix.at_most(matmul.pairs, device.thin_pairs * matmul.experts)

    choose = planning.target.choose
    sorts = choose(is_sorted)
    if (guard := ix.negated(sorts)) != 0:
        yield launch_matvec(operands, "one row", guard)
    if sorts == 0:
        return
    # The layers of one mixture choose alike, and so share the sorting.
    key = (matmul.experts, _expert_of_pair(matmul))
    if key not in planning.shared:
        planning.shared[key] = _allocate(matmul, planning.target.device)
        yield _sort(matmul, planning.shared[key], planning, sorts)
    by_tile = _SortedOperands(step, planning, planning.shared[key])
    if (guard := choose(lambda d: all_of(is_sorted(d), is_thin(d)))) != 0:
        yield launch_thin(by_tile, guard)
    if (guard := choose(lambda d: all_of(is_sorted(d), ix.negated(is_thin(d))))) != 0:
        yield launch_tiled(by_tile, guard)
    if by_tile.partials is not None:
        yield operands.weighted_sum(by_tile.partials, sorts)


def _expert_of_pair(matmul: ExpertMatmul) -> Index:
    pair = ix.variable("pair", matmul.pairs)
    return matmul.choice(ix.unflatten(pair, (matmul.batch, matmul.parts)))


def _allocate(matmul: ExpertMatmul, device: Device) -> _Sorted:
    short, tall = device.expert_tile_rows
    rows = tall if ix.high(matmul.pairs) >= tall * ix.high(matmul.experts) else short
    tiles = matmul.pairs // rows + ix.minimum(matmul.experts, matmul.pairs)
    order = scratch((matmul.pairs,), DType.int32)
    return _Sorted(order, scratch((tiles, len(TILE_FIELDS)), DType.int32), rows)


def _sort(matmul: ExpertMatmul, table: _Sorted, planning: Planning, guard: Index) -> Launch:
    kernel = KernelBuilder(planning)
    facts = {
        "pairs()": matmul.pairs,
        "tiles()": table.tiles.shape[0],
        "expert(int pair)": _expert_of_pair(matmul),
    }
    for name, fact in facts.items():
        method = Method(kernel)
        method.line(f"return {method.index(fact)};")
        method.finish(f"int {name}")
    method = Method(kernel)
    place = ix.variable("place", matmul.pairs)
    method.stores([Store(table.order, (place,), sc.Named("pair", DType.int32))])
    method.finish("void store_pair(int place, int pair)")
    method = Method(kernel)
    tile = ix.variable("tile", table.tiles.shape[0])
    fields = (sc.Named(name, DType.int32) for name in TILE_FIELDS)
    method.stores([Store(table.tiles, (tile, n), field) for n, field in enumerate(fields)])
    method.finish(f"void store_tile(int tile, int {', int '.join(TILE_FIELDS)})")
    threads = planning.target.choose(lambda device: device.loop_threads)
    return kernel.launch(
        "experts",
        f"SortByExpert<{matmul.experts}, {table.tile_rows}, THREADS>",
        macros={"THREADS": threads},
        threadgroups=[1],
        threads=threads,
        guard=guard,
        label=f"sort by {matmul.experts} experts",
        values=[matmul],
    )


class _ChosenOperands(MatmulOperands):
    """Each load of weights looks up the expert of its part of the depth."""

    def __init__(self, step: MatmulStep, planning: Planning) -> None:
        super().__init__(step, planning)
        assert isinstance(self.matmul, ExpertMatmul)
        self.chosen = self.matmul
        self.kind = f"{self.kind} experts"
        self.matvec_batch = max(ix.low(self.chosen.batch), 1)  # many tokens are sorted instead

    def touched(self, buffer: Buffer, use: Binding) -> Index:
        """Only the chosen experts are read."""
        if any(buffer is getattr(part, "buffer", None) for part in self.weights.parts):
            experts = self.chosen.experts
            return buffer.count // experts * ix.minimum(self.chosen.pairs, experts)
        return super().touched(buffer, use)

    def chunk_place(self, column: Index, chunk: Index) -> tuple[Indices, Index]:
        part, chunk = ix.unflatten(chunk, (self.chosen.parts, self.chosen.part_chunks))
        return (self.chosen.choice((self.batch, part)), column), chunk

    def weighted_sum(self, partials: Value, guard: Index) -> Launch:
        """Adds up each token's `partials`, and stores the sums as the matvec would have."""
        matmul, pairs = self.chosen, partials.shape[1] // 2
        kernel = KernelBuilder(self.planning)
        self.write_store(Method(kernel))
        method = Method(kernel)
        items = matmul.batch * pairs
        batch, pair = ix.unflatten(ix.variable("item", items), (matmul.batch, pairs))

        def term(part: int, side: int) -> Scalar:
            found = partials.at((batch * matmul.parts + part, 2 * pair + side))
            return found if matmul.shares is None else found * matmul.shares.at((batch, part))

        method.line("const int item = group * THREADS + thread_index;")
        with method.block(f"if (item < {method.index(items)})"):
            parts = range(ix.high(matmul.parts))
            sums = [reduce(operator.add, [term(n, side) for n in parts]) for side in (0, 1)]
            first, second = method.scalars(sums)
            place = f"{method.index(batch)}, 0, {method.index(pair)}"
            method.line(f"store({place}, {first}, {second});")
        method.finish(RUN_SIGNATURE)
        threads = self.planning.target.choose(lambda device: device.loop_threads)
        return kernel.launch(
            "loops",
            "Loops",
            macros={"THREADS": threads},
            threadgroups=[ix.ceil_divide(items, threads)],
            threads=threads,
            guard=guard,
            label=" + ".join(filter(None, ["weighted sum of experts", self.epilogue])),
            values=self.step.values,
            touched=self.touched,
        )


class _SortedOperands(_ChosenOperands):
    """A batch is one tile of the sorted pairs, which `ByExpert` keeps in the `TILE_FIELDS`.

    Where the results are to be weighted and summed, they go to `partials` first.
    """

    def __init__(self, step: MatmulStep, planning: Planning, table: _Sorted) -> None:
        def within_tile(device: Device) -> Device:
            # Finding a tile's rows takes registers, which a larger tile's sums would need.
            fits = (t for t in device.matmul_tiles if t.rows * t.columns <= device.prefetching_tile)
            tiles = tuple(tile for tile in fits if tile.rows <= table.tile_rows)
            bits = device.expert_prefetched_words
            return replace(device, matmul_tiles=tiles or device.matmul_tiles, prefetched_words=bits)

        super().__init__(step, replace(planning, target=planning.target.changed(within_tile)))
        chosen = self.chosen
        self.table = table
        self.headers = [*self.headers, "experts.metal"]
        self.expert, self.first, self.rows = (
            ix.variable(name, ix.high(most) + 2)
            for name, most in zip(
                TILE_FIELDS, (chosen.experts, chosen.pairs, table.tile_rows), strict=True
            )
        )

        def element(at: Indices) -> Scalar:
            place = ix.unflatten(self._pair(at[1]), chosen.inputs.shape[:2])
            return chosen.inputs.at((*place, at[2]))

        shape = (table.tiles.shape[0], table.tile_rows, chosen.inputs.shape[2])
        left = Operand(shape, chosen.inputs.dtype, element)
        self.use(Matmul(left, chosen.right, None, chosen.dtype))
        self.partials: Value | None = None
        if chosen.shares is not None:
            self.partials = scratch((chosen.pairs, self.columns + self.columns % 2), DType.float32)
            self.epilogue = ""

    def template(self, plain: str) -> str:
        return f"ByExpert<{plain}, ROWS>"

    def kernel(self, normalizes: bool, kernel: KernelBuilder | None = None) -> KernelBuilder:
        kernel = super().kernel(normalizes, kernel)
        kernel.methods += [f"  int {name};\n" for name in TILE_FIELDS]
        method = Method(kernel)
        # Clamped like any lookup, since a profile may run this without the sort.
        expert, first, rows = (self.table.tiles.at((self.batch, n)) for n in range(3))
        start = sc.looked_up(first, self.chosen.pairs)
        count = ix.minimum(sc.looked_up(rows, self.table.tile_rows + 1), self.chosen.pairs - start)
        fields = (sc.looked_up(expert, self.chosen.experts), start, count)
        method.line(f"return int3({', '.join(map(method.index, fields))});")
        method.finish("int3 tile(int batch)")
        return kernel

    def chunk_place(self, column: Index, chunk: Index) -> tuple[Indices, Index]:
        return (self.expert, column), chunk

    def write_store(self, method: Method) -> None:
        method.line(f"batch = {method.index(self._pair(self.row))};")
        if self.partials is None:
            super().write_store(method)
            return
        pairs, columns = self.partials.shape
        batch, pair = ix.variable("batch", pairs), ix.variable("pair", columns // 2)
        results = enumerate(sc.Named(name, DType.float32) for name in ("first", "second"))
        method.stores([Store(self.partials, (batch, 2 * pair + n), x) for n, x in results])
        method.finish(self.STORE_SIGNATURE)

    def _pair(self, row: Index) -> Index:
        return sc.looked_up(self.table.order.at((self.first + row,)), self.chosen.pairs)
