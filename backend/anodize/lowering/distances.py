"""Distances between rows, in any p-norm."""

import math

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar, apply, looked_up
from anodize.ir.values import Map, Value, reduce
from anodize.lowering.registry import Op, lowers
from anodize.lowering.sorting import count_leading


def _raised(x: Scalar, power: float) -> Scalar:
    if power == 0:
        return apply("!=", x, 0)
    if power in (1, 2, math.inf):
        return x * x if power == 2 else x
    return apply("precise::sqrt", x) if power == 0.5 else apply("precise::pow", x, power)


def _distances(x: Value, y: Value, power: float, shape: Indices, dtype: DType) -> Value:
    def term(at: Indices, step: Index) -> Scalar:
        *batch, row, column = at
        first = views.broadcast_at(x, (*batch, row, step))
        return _raised(apply("abs", first - views.broadcast_at(y, (*batch, column, step))), power)

    combine = "Maximum" if power == math.inf else "Sum"
    totals = reduce(shape, DType.float32, combine, x.shape[-1], term)
    root = 1 / power if 0 < power < math.inf else 1
    return Map(shape, dtype, lambda at: _raised(apply("maximum", totals.at(at), 0), root))


@lowers("_cdist_forward")
def between(op: Op, x: Value, y: Value, power: float, _: int | None) -> Value:
    return _distances(x, y, power, op.shape, op.dtype)


@lowers("_pdist_forward")
def among(op: Op, x: Value, power: float) -> Value:
    """The part of the matrix of distances that lies above its diagonal, row by row."""
    rows = x.shape[0]

    def start(row: Index) -> Index:
        return row * (2 * rows - row - 1) // 2

    def place(at: Indices) -> Indices:
        def is_passed(row: Index) -> Scalar:
            return apply("<=", sc.position(start(row + 1)), sc.position(at[0]))

        row = looked_up(count_leading(rows - 1, is_passed), rows)
        return row, ix.clamp(at[0] - start(row) + row + 1, 0, rows - 1)

    return views.view(_distances(x, x, power, (rows, rows), op.dtype), op.shape, place)
