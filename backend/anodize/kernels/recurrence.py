"""Launches `recurrence.metal`."""

from functools import partial

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.recurrence import Recurrence
from anodize.ir.scalar import Scalar
from anodize.ir.values import Buffer, Store
from anodize.ir.views import broadcast_at, padded_at
from anodize.kernels import tile_rules
from anodize.kernels.choices import power_of_two_above
from anodize.kernels.devices import SIMD_WIDTH, Device
from anodize.kernels.emit import Method
from anodize.kernels.launch import Binding, KernelBuilder, Launch, Planning
from anodize.kernels.loops import describe
from anodize.kernels.scans import QUAD
from anodize.kernels.target import Tile


def launch_recurrence(recurrence: Recurrence, planning: Planning) -> Launch:
    tokens, rows, columns = recurrence.tokens, ix.high(recurrence.rows), ix.high(recurrence.columns)
    tile = planning.target.tile(partial(_preferred, columns), tile_rules.recurrence)
    flags = (tokens.corrects, tokens.normalizes, *(size != 1 for size in tokens.decay.shape[2:]))
    sizes = (columns, rows, recurrence.queries, recurrence.kept)
    arguments = [*map(str, sizes), *(str(flag).lower() for flag in flags), *tile]
    kernel = KernelBuilder(planning)
    _write_operands(kernel, recurrence, is_read=recurrence.outputs in planning.placement.buffers)

    def touched(buffer: Buffer, _: Binding) -> Index:
        if buffer is not planning.placement.buffer(recurrence):
            return buffer.count
        return ix.product(recurrence.domain) * (1 + ix.minimum(recurrence.length, recurrence.kept))

    rows_in_a_group = tile["THREADS"] // tile["TEAM"] * tile["ROWS"]
    return kernel.launch(
        "recurrence",
        f"Recurrence<{', '.join(arguments)}>",
        macros=tile,
        threadgroups=[ix.ceil_divide(rows, rows_in_a_group), recurrence.heads],
        threads=tile["THREADS"],
        guard=ix.less(0, recurrence.length),
        label=describe([recurrence]),
        values=[recurrence],
        touched=touched,
    )


def _preferred(columns: int, device: Device) -> Tile:
    lanes = power_of_two_above(-(-columns // device.recurrence_columns))
    team = min(lanes, SIMD_WIDTH, device.widest_team)
    tile = {"ROWS": device.recurrence_rows, "TEAM": team, "THREADS": device.recurrence_threads}
    return tile | {"AHEAD": device.recurrence_ahead}


def _write_operands(kernel: KernelBuilder, recurrence: Recurrence, is_read: bool) -> None:
    """Unless its outputs are read, only the state is stored."""
    tokens = recurrence.tokens
    head, token = ix.variable("head", recurrence.heads), ix.variable("token", recurrence.length)
    query, row = ix.variable("query", recurrence.queries), ix.variable("row", recurrence.rows)
    quad = ix.variable("quad", ix.ceil_divide(recurrence.columns, QUAD))
    columns = [quad * QUAD + lane for lane in range(QUAD)]

    def returns(signature: str, element: Scalar) -> None:
        method = Method(kernel)
        method.line(f"return {method.scalar(element)};")
        method.finish(signature)

    def fills(name: str, places: str, elements: list[Scalar]) -> None:
        method = Method(kernel)
        method.fill({"x": elements})
        method.finish(f"void {name}(int head, {places}, int quad, thread float* x)")

    def stores(signature: str, each: list[Store]) -> None:
        method = Method(kernel)
        method.stores(each)
        method.finish(signature)

    def first(column: Index) -> Scalar:
        return recurrence.start(padded_at(recurrence, recurrence.place(0, head, row, column)))

    def decay(column: Index) -> Scalar:
        last = ix.at_most_last(column, recurrence.columns)
        return broadcast_at(tokens.decay, (token, head, row, last))

    returns("int tokens()", sc.Position(recurrence.length))
    for name, operand in {"value": tokens.value, "strength": tokens.strength}.items():
        element = broadcast_at(operand, (token, head, row))
        returns(f"float {name}(int head, int token, int row)", element)
    fills("key", "int token", [padded_at(tokens.key, (token, head, c)) for c in columns])
    queries = [padded_at(tokens.query, (token, head, query, c)) for c in columns]
    fills("query", "int token, int query", queries)
    fills("decay", "int token, int row", list(map(decay, columns)))
    fills("load_state", "int row", list(map(first, columns)))
    stores(
        "void store_state(int head, int token, int row, int quad, thread const float* x)",
        [
            Store(
                recurrence,
                recurrence.place(token + 1, head, row, column),
                sc.Named(f"x[{lane}]", DType.float32),
                ix.less(column, recurrence.columns),
            )
            for lane, column in enumerate(columns)
        ],
    )
    output = Store(recurrence.outputs, (token, head, query, row), sc.Named("x", DType.float32))
    signature = "void store_output(int head, int token, int query, int row, float x)"
    stores(signature, [output] * is_read)
