"""The generated half of a matmul kernel: how it loads its operands and stores its results."""

import copy
from collections.abc import Sequence
from functools import reduce

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.formats import SLICE, Dense, Field
from anodize.ir.index import Index, Indices
from anodize.ir.matrices import Matrix
from anodize.ir.reading import Inlined, memory_loads
from anodize.ir.scalar import Load, Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import Buffer, Region, axes
from anodize.ir.views import broadcast_at
from anodize.kernels.choices import typical
from anodize.kernels.emit import Method
from anodize.kernels.launch import Binding, KernelBuilder, Planning
from anodize.kernels.loops import describe
from anodize.kernels.matmul_weights import step_weights
from anodize.kernels.vectors import lanes_for
from anodize.schedule.decisions import MatmulStep
from anodize.schedule.epilogue import Section
from anodize.schedule.first_row import RUN, FirstRow
from anodize.schedule.prologue import Factored, Normalization

ZERO = sc.literal(0, DType.float32)


class MatmulOperands:
    STORE_SIGNATURE = "void store(int batch, int row, int pair, float first, float second)"

    def __init__(self, step: MatmulStep, planning: Planning) -> None:
        self.step = step
        self.first_rows: list[FirstRow] = []
        self.planning = planning
        self.weights = step_weights(step, step in planning.kept_apart)
        self.columns = self.weights.shape[-2]
        self.chunk_length = self.weights.format.chunk_length
        self.headers = [self.weights.format.source]
        self.use(step.matmuls[0])
        self.rows = self.matmul.rows
        self.matvec_batch = typical(self.matmul.batch)  # that a matvec's tile is chosen for
        is_float = self.matmul.largest_sum is None
        self.kind = self.weights.format.label(self.weights.dtype) if is_float else "integer"
        self.epilogue = describe([value for value in step.values if value not in step.matmuls])

    def for_one_row(self) -> "MatmulOperands":
        operands = copy.copy(self)
        operands.first_rows = self.step.first_rows
        loops = [row.loop for row in operands.first_rows]
        operands.epilogue = ", ".join(filter(None, [self.epilogue, describe(loops)]))
        return operands

    def use(self, matmul: Matmul) -> None:
        """Takes the left operand and the sizes from `matmul`."""
        self.matmul = matmul
        self.chunks = ix.ceil_divide(matmul.depth, self.chunk_length)
        self.batch = ix.variable("batch", matmul.batch)
        self.row = ix.variable("row", matmul.rows)

    def template(self, plain: str) -> str:
        """What the entry point runs, given a matmul kernel's template."""
        return plain

    def chunk_place(self, column: Index, chunk: Index) -> tuple[Indices, Index]:
        """The line of the weights that holds a column's chunk, and the chunk's number there."""
        return (self.batch, column)[1 - len(self.weights.shape) :], chunk

    @property
    def chunk_type(self) -> str:
        return self.weights.format.chunk_type(self.matmul.staged_type)

    @property
    def has_two_norms(self) -> bool:
        norm = self.step.normalization
        return norm is not None and len(norm.statistics(self._left_at(0))) > 1

    def kernel(self, normalizes: bool, kernel: KernelBuilder | None = None) -> KernelBuilder:
        """Writes the methods into `kernel`, or into a new one."""
        kernel = kernel or KernelBuilder(self.planning, self.headers)
        norm = self.step.normalization if normalizes else None
        statistics = [] if norm is None else norm.first_pass(self._left_at(0))
        inlined = self.planning.placement.inlined if norm is None else norm.inlined
        floats = {part.dtype for part in self.weights.parts if part.dtype.is_float}
        facts = {
            "rows": self.rows,
            "columns": self.columns,
            "chunks": self.chunks,
            "sums_squares": int(norm is not None and norm.is_factored),
            "statistics": len(statistics),
            "is_all_half": int({self.matmul.staged_type, *floats} == {DType.float16}),
            "rows_are_adjacent": int(lines_are_adjacent(Matrix.of(self.matmul.left), inlined)),
            "columns_are_adjacent": int(lines_are_adjacent(self.weights, inlined)),
        }
        for name, fact in facts.items():
            method = Method(kernel)
            method.line(f"return {method.index(fact)};")
            method.finish(f"int {name}()")
        self._write_left(Method(kernel, inlined), norm, statistics)
        self._write_statistics(Method(kernel, inlined), statistics)
        self._write_shared(Method(kernel, inlined), norm, statistics)
        self._write_row_scale(Method(kernel, inlined), norm)
        self._write_chunk(Method(kernel))
        self.write_store(Method(kernel))
        return kernel

    def touched(self, buffer: Buffer, use: Binding) -> Index:
        """Of a cache, only the new part is written."""
        results = self.matmul.batch * self.matmul.rows * self.matmul.columns
        return results if use.writes and buffer.region is Region.State else buffer.count

    def _left_at(self, depth: Index) -> Indices:
        return self.batch, self.row, depth

    def _factored(self, norm: Normalization, depth: Index) -> Factored:
        factored = norm.factored(self._left_at(depth))
        assert factored is not None
        return factored

    def _write_left(
        self, method: Method, norm: Normalization | None, statistics: Sequence[Load]
    ) -> None:
        """`statistics` has the row's own. A factored norm leaves the slice's squares there."""
        slice = ix.variable("slice", self.chunks * (self.chunk_length // SLICE))

        def padded(depth: Index, element: Scalar) -> Scalar:
            return sc.branch(ix.less(depth, self.matmul.depth), lambda: element, lambda: ZERO)

        _bind_statistics(method, statistics)
        if norm is not None and norm.is_factored:
            depths = [slice * SLICE + lane for lane in range(SLICE)]
            parts = {depth: self._factored(norm, depth) for depth in depths}
            elements = [padded(depth, part.element) for depth, part in parts.items()]
            roots = [padded(depth, part.root) for depth, part in parts.items()]
            squares = reduce(lambda total, x: sc.apply("fma", x, x, total), roots, ZERO)
            method.fill({"x": elements, "statistics": [squares]})
        else:
            _fill(method, Dense().chunk([self.matmul.left], (self.batch, self.row), slice))
        method.finish(
            "void left(int batch, int row, int slice, thread float* x, thread float* statistics)"
        )

    def _write_statistics(self, method: Method, statistics: Sequence[Load]) -> None:
        exchange = "reduce_team<{}, THREADS>({}, scratch, member)"
        for number, load in enumerate(statistics):
            method.team_reductions([load], "THREADS", exchange)
            method.bind(load.value, method.scalar(load))
            method.line(f"statistics[{number}] = {method.scalar(load)};")
        method.finish(
            "void find_statistics(int batch, int row, int member, threadgroup long* scratch, "
            "thread float* statistics)"
        )

    def _write_shared(
        self, method: Method, norm: Normalization | None, statistics: Sequence[Load]
    ) -> None:
        if norm is not None and norm.shared and norm.stores_shared:
            _bind_statistics(method, statistics)
            lanes = lanes_for(self.matmul.depth, norm.shared.dtype)
            first = lanes * ix.variable("item", self.matmul.depth // lanes)
            end = method.index(self.matmul.depth // lanes)
            with method.block(f"for (int item = member; item < {end}; item += THREADS)"):
                method.stores([norm.shared_store(self._left_at(first + n)) for n in range(lanes)])
        method.finish("void store_row(int batch, int row, int member, thread float* statistics)")

    def _write_row_scale(self, method: Method, norm: Normalization | None) -> None:
        scale = sc.literal(1, DType.float32)
        if norm is not None and norm.is_factored:
            method.bind(norm.statistics(self._left_at(0))[-1].value, "squares")
            scale = self._factored(norm, 0).scale
        method.line(f"return {method.scalar(scale)};")
        method.finish("float row_scale(int batch, int row, float squares)")

    def _write_chunk(self, method: Method) -> None:
        place = ix.variable("column", self.columns), ix.variable("chunk", self.chunks)
        fields = self.weights.format.chunk(self.weights.parts, *self.chunk_place(*place))
        _fill(method, fields)
        arrays = ", ".join(f"thread {field.dtype.msl}* {field.name}" for field in fields)
        method.finish(f"void right(int batch, int column, int chunk, {arrays})")

    def write_store(self, method: Method) -> None:
        for section in self.step.sections:
            pairs = method.index(ix.ceil_divide(section.columns, 2))
            is_last = section is self.step.sections[-1]
            with method.block("" if is_last else f"if (pair < {pairs})"):
                for result, name in zip(section.results, ("first", "second"), strict=True):
                    method.bind(result, method.scalar(_with_bias(result, name)))
                for row in self.first_rows:
                    _write_first_row(method, section, row)
                method.stores(section.stores)
                method.line("return;")
            if not is_last:
                method.line(f"pair -= {pairs};")
        method.finish(self.STORE_SIGNATURE)


def _bind_statistics(method: Method, statistics: Sequence[Load]) -> None:
    for number, load in enumerate(statistics):
        method.bind(load.value, f"statistics[{number}]")


def _write_first_row(method: Method, section: Section, row: FirstRow) -> None:
    if (run := row.run_in(section)) is None:
        return
    with method.only_if(ix.within(run, 0, row.loop.shape[-1] // len(row.loads))), method.block(""):
        method.line(f"const int {RUN} = {method.index(run)};")
        for load, (_, element) in zip(row.loads, row.given_by(section), strict=True):
            method.bind(load, method.scalar(element))
        method.stores(row.stores)


def _fill(method: Method, fields: Sequence[Field]) -> None:
    """Elements that each need a bounds check cannot be loaded together, so they share a text."""
    method.fill({f.name: list(map(f.at, range(f.length))) for f in fields if not f.is_ragged})
    for field in (field for field in fields if field.is_ragged):
        with method.block(f"UNROLL for (int lane = 0; lane < {field.length}; ++lane)"):
            element = field.at(ix.variable("lane", field.length))
            method.line(f"{field.name}[lane] = {method.scalar(element)};")


def lines_are_adjacent(operand: Matrix, inlined: Inlined) -> bool:
    """Whether an operand's neighbours in memory are in the next line, as after a transpose."""
    at = axes(operand.shape)
    loads = memory_loads([operand.element(at)], inlined)
    if operand.format.is_packed or not loads:
        return False
    offset = max(loads, key=lambda load: ix.high(load.value.count)).offset
    steps = [
        ix.from_terms([term]) for term in ix.terms_of(offset) if term[1] <= 2 and len(term[0]) == 1
    ]
    return bool(ix.variables_of(*steps) & ix.variables_of(at[-2]))


def _with_bias(result: Load, name: str) -> Scalar:
    matmul = result.value
    assert isinstance(matmul, Matmul)
    batch, _, column = result.indices
    total: Scalar = sc.Named(name, DType.float32)
    if matmul.bias is not None:
        total += broadcast_at(matmul.bias, (batch, ix.minimum(column, matmul.columns - 1)))
    return sc.convert(total, matmul.dtype)
