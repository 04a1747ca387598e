"""Tensors made from numbers. They exist only as expressions unless something needs them stored."""

from collections.abc import Sequence
from typing import Any

from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices, Polynomial
from anodize.ir.scalar import Number, Scalar
from anodize.ir.values import Map, Value, copy
from anodize.lowering.elementwise import element_of
from anodize.lowering.registry import Op, lowers


class _HostNumber(Map):
    """ExecuTorch makes a symbolic operand an int32 tensor, though it may need 64 bits."""

    def __init__(self, number: Index) -> None:
        self.number = sc.host_integer(number)
        super().__init__((), DType.int32, lambda _: self.number)

    def at(self, indices: Sequence[Index]) -> Scalar:
        return self.number


@lowers("full", "full_like", "scalar_tensor", folds=False)
def full(op: Op, *arguments: Index | Number) -> Value:
    if isinstance(arguments[0], Polynomial) and op.dtype is DType.int32:
        return _HostNumber(arguments[0])
    return Map(op.shape, op.dtype, lambda at: element_of(arguments[-1], at, op.dtype))


@lowers("empty", "empty_strided", "dim_order_ops::_empty_dim_order")
def empty(op: Op, *_: Any) -> Value:
    return views.filled(op.shape, op.dtype, 0)


@lowers("arange")
def arange(op: Op, *limits: Index | Number) -> Value:
    start, _, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    exact = DType.float32 if op.dtype.is_float else DType.int64

    def element(at: Indices) -> Scalar:
        steps = sc.convert(sc.position(at[0]), exact) * element_of(step, at, exact)
        return steps if start == 0 else steps + element_of(start, at, exact)

    return Map(op.shape, op.dtype, element)


@lowers("anodize::stored")
def stored(op: Op, x: Value) -> Value:
    return copy(x)
