"""Launches `matvec.metal` for one row or a few, and `matmul.metal` for many."""

from collections.abc import Iterator

from anodize.ir import index as ix
from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.schedule import MatmulStep
from anodize.ir.templates import LowBit
from anodize.kernels.devices import Device, per_device, power_of_two_above, tile_per_device
from anodize.kernels.launch import Launch
from anodize.kernels.loops import describe, launch_loops
from anodize.kernels.matmul_operands import MatmulOperands

MAX_IDLE_SHARE = 0.3  # of a team's turns along the depth


def launch_matmul(step: MatmulStep, faults: list[str]) -> Iterator[Launch]:
    """One launch for each range of row counts that can occur, under a guard."""
    operands = MatmulOperands(step, faults)
    rows = operands.matmul.rows
    is_one = ix.at_most(rows, 1)
    is_few = ix.at_most(rows, per_device(lambda device: device.few_rows))
    if is_one != 0:
        yield _matvec(operands, one_row=True, guard=is_one)
    if (guard := is_few * ix.negated(is_one)) != 0:
        yield _matvec(operands, one_row=False, guard=guard)
    if (guard := ix.negated(is_few)) != 0:
        if step.normalization:
            yield launch_loops([step.normalization], faults, guard)
        yield _tiled(operands, guard)


def _matvec(operands: MatmulOperands, one_row: bool, guard: Index) -> Launch:
    matmul = operands.matmul
    columns = ix.high(operands.columns * matmul.batch)
    chunks = ix.high(operands.chunks)
    tile = tile_per_device(lambda device: _matvec_tile(device, one_row, columns, chunks))
    normalizes = operands.step.normalization is not None
    return operands.kernel(normalizes).launch(
        "matvec",
        f"Matvec<{operands.chunk_type}, ROWS, COLUMNS, TEAM, THREADS>",
        macros=tile,
        threadgroups=[
            ix.ceil_divide(operands.columns, tile["THREADS"] // tile["TEAM"] * tile["COLUMNS"]),
            ix.ceil_divide(matmul.rows, tile["ROWS"]),
            matmul.batch,
        ],
        threads=tile["THREADS"],
        guard=guard,
        label=_label(operands, "one row" if one_row else "few rows", normalizes),
        values=operands.step.values,
    )


def _matvec_tile(device: Device, one_row: bool, columns: int, chunks: int) -> dict[str, int]:
    """A small matrix is spread thin, so that the whole GPU shares it; a large one reuses inputs."""
    widest = min(power_of_two_above(chunks), device.widest_team, device.matvec_threads)
    fills_gpu = columns // device.matvec_columns * widest >= device.busy_threads
    team_columns = device.matvec_columns if fills_gpu else 2
    team = widest
    while team > 8:
        is_crowded = columns // team_columns * (team // 2) >= device.busy_threads
        is_idle = -chunks % team > MAX_IDLE_SHARE * chunks
        if not (is_crowded or is_idle):
            break
        team //= 2
    rows = 1 if one_row else device.matvec_rows
    return {"ROWS": rows, "COLUMNS": team_columns, "TEAM": team, "THREADS": device.matvec_threads}


def _tiled(operands: MatmulOperands, guard: Index) -> Launch:
    matmul = operands.matmul
    staged = matmul.dtype if matmul.left.dtype is matmul.dtype else DType.float32
    depth = 128 // staged.size
    names = ("ROWS", "COLUMNS", "DOWN", "ACROSS")
    tile = tile_per_device(
        lambda device: dict(zip(names, device.matmul_tile + device.matmul_simd_groups, strict=True))
    )
    return operands.kernel(normalizes=False).launch(
        "matmul",
        f"Matmul<{operands.chunk_type}, {staged.msl}, ROWS, COLUMNS, {depth}, DOWN, ACROSS>",
        macros=tile,
        threadgroups=[
            ix.ceil_divide(operands.columns, tile["COLUMNS"]),
            ix.ceil_divide(matmul.rows, tile["ROWS"]),
            matmul.batch,
        ],
        threads=32 * tile["DOWN"] * tile["ACROSS"],
        guard=guard,
        label=_label(operands, "tiled", normalizes=False),
        values=operands.step.values,
    )


def _label(operands: MatmulOperands, variant: str, normalizes: bool) -> str:
    right, step = operands.right, operands.step
    kind = f"{right.bits}-bit" if isinstance(right, LowBit) else right.dtype.name
    shape = f"{ix.high(operands.matmul.depth)}x{ix.high(operands.columns)}"
    after = [s.stores[0].target for s in step.sections if s.stores[0].target not in s.matmuls]
    parts = ["norm" if normalizes else "", f"{kind} matmul {shape} ({variant})", describe(after)]
    return " + ".join(filter(None, parts))
