"""Launches `matvec.metal` for one row or a few, and `matmul.metal` for more."""

from collections.abc import Callable, Iterator

from anodize.ir import index as ix
from anodize.ir.index import Index
from anodize.ir.schedule import MatmulStep
from anodize.ir.templates import LowBit
from anodize.kernels.devices import Device, per_device, power_of_two_above, tile_per_device
from anodize.kernels.launch import Launch
from anodize.kernels.loops import describe, launch_loops
from anodize.kernels.matmul_operands import MatmulOperands

MAX_IDLE_SHARE = 0.3  # of a team's turns along the depth
NARROWEST_TEAM = 8  # that still reads whole cache lines


def launch_matmul(step: MatmulStep, faults: list[str]) -> Iterator[Launch]:
    """One launch for each range of row counts that can occur, under a guard."""
    operands = MatmulOperands(step, faults)
    rows = operands.matmul.rows

    def band(limits: Callable[[Device], tuple[int, Index]]) -> Index:
        """Whether the rows are more than the first limit and at most the second."""

        def on(device: Device) -> Index:
            above, most = limits(device)
            return ix.less(above, most) * ix.less(above, rows) * ix.at_most(rows, most)

        return per_device(on)

    if (guard := ix.at_most(rows, 1)) != 0:
        yield _matvec(operands, "one row", guard)
    if (guard := band(lambda device: (1, device.few_rows))) != 0:
        yield _matvec(operands, "few rows", guard)
    if step.normalization and (guard := band(lambda device: (device.few_rows, rows))) != 0:
        yield launch_loops([step.normalization], faults, guard)
    if (guard := band(lambda device: (device.few_rows, device.some_rows))) != 0:
        yield _tiled(operands, "flat tiles", guard)
    if (guard := band(lambda device: (max(device.few_rows, device.some_rows), rows))) != 0:
        yield _tiled(operands, "tiles", guard)


def _matvec(operands: MatmulOperands, variant: str, guard: Index) -> Launch:
    tile = tile_per_device(lambda device: _matvec_tile(device, operands, variant == "one row"))
    normalizes = operands.step.normalization is not None
    columns = tile["THREADS"] // tile["TEAM"] * tile["COLUMNS"]
    return operands.kernel(normalizes).launch(
        "matvec",
        f"Matvec<{operands.chunk_type}, {', '.join(tile)}>",
        macros=tile,
        threadgroups=_grid(operands, tile["ROWS"], columns),
        threads=tile["THREADS"],
        guard=guard,
        label=_label(operands, variant, normalizes),
        values=operands.step.values,
    )


def _matvec_tile(device: Device, operands: MatmulOperands, one_row: bool) -> dict[str, int]:
    """A small matrix is spread thin, so that the whole GPU shares it; a large one reuses inputs."""
    columns = ix.high(operands.columns * operands.matmul.batch)
    chunks = ix.high(operands.chunks)
    rows = (
        1 if one_row else min(device.matvec_rows, power_of_two_above(ix.high(operands.matmul.rows)))
    )
    team = min(power_of_two_above(chunks), device.widest_team, device.matvec_threads)
    while team > NARROWEST_TEAM and -chunks % team > MAX_IDLE_SHARE * chunks:
        team //= 2
    team_columns = device.matvec_columns
    while team_columns > 2 and columns // team_columns * team < device.busy_threads:
        team_columns //= 2
    while team > NARROWEST_TEAM and columns // team_columns * (team // 2) >= device.busy_threads:
        team //= 2
    return {"ROWS": rows, "COLUMNS": team_columns, "TEAM": team, "THREADS": device.matvec_threads}


def _tiled(operands: MatmulOperands, variant: str, guard: Index) -> Launch:
    tile = tile_per_device(lambda device: _matmul_tile(device, operands, variant == "flat tiles"))
    return operands.kernel(normalizes=False).launch(
        "matmul",
        f"Matmul<{operands.chunk_type}, {operands.staged_type.msl}, {', '.join(tile)}>",
        macros=tile,
        threadgroups=_grid(operands, tile["ROWS"], tile["COLUMNS"]),
        threads=32 * tile["DOWN"] * tile["ACROSS"] * tile["DEEP"],
        guard=guard,
        label=_label(operands, variant, normalizes=False),
        values=operands.step.values,
    )


def _matmul_tile(device: Device, operands: MatmulOperands, is_flat: bool) -> dict[str, int]:
    results = ix.high(operands.matmul.batch * operands.matmul.rows * operands.columns)
    for tile in [device.flat_tile] if is_flat else device.matmul_tiles:
        threads = 32 * tile.down * tile.across * tile.deep
        if 2 * results // (tile.rows * tile.columns) * threads >= device.busy_threads:
            break
    tile = tile._replace(depth=tile.depth * 2 // operands.staged_type.size)
    return {name.upper(): number for name, number in tile._asdict().items()}


def _grid(operands: MatmulOperands, rows: Index, columns: Index) -> list[Index]:
    across = ix.ceil_divide(operands.columns, columns)
    return [across, ix.ceil_divide(operands.matmul.rows, rows), operands.matmul.batch]


def _label(operands: MatmulOperands, variant: str, normalizes: bool) -> str:
    right, step = operands.right, operands.step
    kind = f"{right.bits}-bit" if isinstance(right, LowBit) else right.dtype.name
    shape = f"{ix.high(operands.matmul.depth)}x{ix.high(operands.columns)}"
    after = [s.stores[0].target for s in step.sections if s.stores[0].target not in s.matmuls]
    parts = ["norm" if normalizes else "", f"{kind} matmul {shape} ({variant})", describe(after)]
    return " + ".join(filter(None, parts))
