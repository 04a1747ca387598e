"""Launches `matvec.metal`, `thin_matmul.metal` or `matmul.metal`, by the number of rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from anodize.ir import index as ix
from anodize.ir.experts import ExpertMatmul
from anodize.ir.index import Index
from anodize.kernels import tensor_matmul
from anodize.kernels.choices import all_of
from anodize.kernels.devices import Device
from anodize.kernels.launch import Launch, Planning
from anodize.kernels.matmul_operands import MatmulOperands
from anodize.kernels.matmul_tiles import BLOCK, matmul_tile, matvec_tile, thin_tile
from anodize.kernels.tiling import Tiling
from anodize.schedule.decisions import MatmulStep
from anodize.schedule.prologue import is_norm


def launch_matmul(step: MatmulStep, planning: Planning) -> Iterator[Launch]:
    """One launch for each range of row counts that can occur, under a guard."""
    operands = MatmulOperands(step, planning)
    rows = operands.matmul.rows
    few_rows = partial(_few_rows, step)

    def band(limits: Callable[[Device], tuple[int, Index]]) -> Index:
        """Whether the rows are more than the first limit and at most the second."""

        def on(device: Device) -> Index:
            above, most = limits(device)
            return all_of(ix.less(above, most), ix.less(above, rows), ix.at_most(rows, most))

        return planning.target.choose(on)

    def some_rows(device: Device) -> int:
        """The thin kernel adds up only in fp32."""
        return max(few_rows(device), device.some_rows * operands.matmul.total_type.is_float)

    if (guard := ix.at_most(rows, 1)) != 0:
        yield launch_matvec(operands.for_one_row(), "one row", guard)
    if (guard := band(lambda device: (1, few_rows(device)))) != 0:
        yield launch_matvec(operands, "few rows", guard)
    if (guard := band(lambda device: (few_rows(device), some_rows(device)))) != 0:
        yield launch_thin(operands, guard)
    if (guard := band(lambda device: (some_rows(device), rows))) != 0:
        yield launch_tiled(operands, guard)


def runs_prologue(step: MatmulStep, device: Device) -> Index:
    """Only a matvec computes a fused norm."""
    return ix.at_most(step.matmuls[0].tokens, max(_few_rows(step, device), 1))


def _few_rows(step: MatmulStep, device: Device) -> int:
    """The most that a matvec takes."""
    if isinstance(step.matmuls[0], ExpertMatmul):
        return device.few_rows
    weights = ix.high(sum(m.batch * m.depth * m.columns for m in step.matmuls))
    extra = device.spare_products[step.normalization is not None] // max(weights, 1)
    return max(device.few_rows, min(device.few_rows + extra, BLOCK))


def launch_matvec(operands: MatmulOperands, variant: str, guard: Index) -> Launch:
    tiling = Tiling("matvec", (operands.chunk_length, operands.matmul.total_type))
    prefer = partial(matvec_tile, operands, variant == "one row")
    tile = operands.planning.target.tile(prefer, tiling.rules)
    normalizes = operands.step.normalization is not None
    return operands.kernel(normalizes).launch(
        "matvec",
        matvec_template(operands, tile),
        **tiling.launch_arguments(tile, _extents(operands)),
        guard=guard,
        label=_label(operands, variant, normalizes),
        values=operands.step.values,
        touched=operands.touched,
    )


def matvec_template(operands: MatmulOperands, macros: Iterable[str]) -> str:
    return f"Matvec<{operands.chunk_type}, {operands.matmul.total_type.msl}, {', '.join(macros)}>"


def launch_thin(operands: MatmulOperands, guard: Index) -> Launch:
    tiling = Tiling("thin_matmul")
    tile = operands.planning.target.tile(partial(thin_tile, operands), tiling.rules)
    types = f"{operands.chunk_type}, {operands.matmul.staged_type.msl}"
    return operands.kernel(normalizes=False).launch(
        "thin_matmul",
        operands.template(f"ThinMatmul<{types}, {', '.join(tile)}>"),
        **tiling.launch_arguments(tile, _extents(operands)),
        guard=guard,
        label=_label(operands, "some rows", normalizes=False),
        values=operands.step.values,
        touched=operands.touched,
    )


def launch_tiled(operands: MatmulOperands, guard: Index) -> Launch:
    matmul = operands.matmul
    tiling = Tiling("tiled_matmul", (matmul.staged_type, matmul.total_type))
    usual = operands.planning.target.tile(partial(matmul_tile, operands), tiling.rules)
    has_tensors = tensor_matmul.has_tensor_operations(operands)
    tile = tensor_matmul.with_tensor_tile(operands, usual, has_tensors)
    types = f"{matmul.total_type.msl}, {matmul.staged_type.msl}"
    kernel = operands.kernel(normalizes=False)
    launch = kernel.launch(
        "matmul",
        operands.template(f"Matmul<{operands.chunk_type}, {types}, {', '.join(tile)}>"),
        **tiling.launch_arguments(tile, _extents(operands)),
        guard=guard,
        label=_label(operands, "tiles", normalizes=False),
        values=operands.step.values,
        touched=operands.touched,
    )
    if has_tensors == 0:
        return launch
    return replace(launch, replacement=tensor_matmul.replacement(operands, kernel, has_tensors))


def _extents(operands: MatmulOperands) -> list[Index]:
    return [operands.columns, operands.matmul.rows, operands.matmul.batch]


def _label(operands: MatmulOperands, variant: str, normalizes: bool) -> str:
    shape = f"{ix.high(operands.matmul.depth)}x{ix.high(operands.columns)}"
    product = f"{operands.kind} matmul {shape} ({variant})"
    prologue = operands.step.normalization if normalizes else None
    names = (
        "norm" if is_norm(value, operands.planning.placement.inlined) else "gate"
        for value in (prologue.values if prologue else ())
    )
    return " + ".join(filter(None, [*names, product, operands.epilogue]))
