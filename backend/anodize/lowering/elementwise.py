"""Operators that compute each element from the same position of broadcast operands."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Number, Scalar, apply
from anodize.ir.values import Map, Value
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported, dtype_of

Operand = Value | Index | Number


def element_of(operand: Operand, at: Indices, dtype: DType) -> Scalar:
    """A tensor's broadcast element, or a number, as `dtype`."""
    if isinstance(operand, Value):
        return sc.convert(views.broadcast_at(operand, at), dtype)
    if isinstance(operand, complex):
        raise Unsupported("Metal kernels have no complex numbers")
    return sc.convert(
        sc.position(operand) if isinstance(operand, ix.Polynomial) else operand, dtype
    )


def pointwise(
    op: Op, function: Callable[..., Scalar], *operands: Operand, dtype: DType | None = None
) -> Value:
    """Applies `function` to operands converted to `dtype`, by default the result's."""
    common = dtype or (DType.float32 if op.dtype.is_float else op.dtype)
    return Map(
        op.shape, op.dtype, lambda at: function(*(element_of(x, at, common) for x in operands))
    )


def _register(table: dict[str, Callable[..., Scalar]], whole: bool = False) -> None:
    for name, function in table.items():
        lowers(name, whole=whole)(lambda op, *xs, function=function: pointwise(op, function, *xs))


_LIBRARY_FUNCTIONS = ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh")
_register({name: partial(apply, f"precise::{name}") for name in _LIBRARY_FUNCTIONS})
_register(
    {
        "mul": operator.mul,
        "neg": operator.neg,
        "reciprocal": lambda x: 1 / x,
        "relu": lambda x: apply("maximum", x, 0),
        "sigmoid": partial(apply, "sigmoid"),
        "erf": partial(apply, "error_function"),
        "maximum": partial(apply, "maximum"),
        "minimum": partial(apply, "minimum"),
        "div.Tensor": operator.truediv,
        "div.Scalar": operator.truediv,
        "bitwise_and": partial(apply, "&"),
        "bitwise_or": partial(apply, "|"),
        "bitwise_xor": partial(apply, "^"),
    }
)
_register({"silu": lambda x: x * apply("sigmoid", x)}, whole=True)


@lowers("add")
def add(op: Op, x: Operand, y: Operand, alpha_position: Any = None, *, alpha: Any = 1) -> Value:
    factor = alpha if alpha_position is None else alpha_position
    return pointwise(op, lambda a, b, c: a + b * c, x, y, factor)


@lowers("sub")
def sub(op: Op, x: Operand, y: Operand, alpha_position: Any = None, *, alpha: Any = 1) -> Value:
    factor = alpha if alpha_position is None else alpha_position
    return pointwise(op, lambda a, b, c: a - b * c, x, y, factor)


@lowers("remainder")
def remainder(op: Op, x: Operand, y: Operand) -> Value:
    if op.dtype.is_float:
        raise Unsupported("there is no floating-point remainder")
    return pointwise(op, partial(apply, "floor_remainder"), x, y)


@lowers("pow.Tensor_Scalar")
def power(op: Op, x: Value, exponent: Number) -> Value:
    if exponent in (1, 2, 3, 4):
        return pointwise(op, lambda a: reduce(operator.mul, [a] * int(exponent)), x)
    if not op.dtype.is_float:
        raise Unsupported("integers have only small powers")
    return pointwise(op, partial(apply, "precise::pow"), x, exponent)


@lowers("gelu")
def gelu(op: Op, x: Value, *, approximate: str) -> Value:
    def exact(a: Scalar) -> Scalar:
        return 0.5 * a * (1 + apply("error_function", a * math.sqrt(0.5)))

    def with_tanh(a: Scalar) -> Scalar:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which cannot overflow to NaN.
        return a * apply("sigmoid", math.sqrt(8 / math.pi) * (a + 0.044715 * a * a * a))

    return pointwise(op, with_tanh if approximate == "tanh" else exact, x)


@lowers("clamp", "hardtanh")
def clamp(op: Op, x: Value, lowest: Operand | None, highest: Operand | None) -> Value:
    def clamped(a: Scalar, *bounds: Scalar) -> Scalar:
        a = a if lowest is None else apply("maximum", a, bounds[0])
        return a if highest is None else apply("minimum", a, bounds[-1])

    return pointwise(op, clamped, x, *(bound for bound in (lowest, highest) if bound is not None))


@lowers("where.self")
def where(op: Op, condition: Value, x: Value, y: Value) -> Value:
    def element(at: Indices) -> Scalar:
        choices = (element_of(choice, at, op.dtype) for choice in (x, y))
        return sc.where(views.broadcast_at(condition, at), *choices)

    return Map(op.shape, op.dtype, element)


def _comparison(symbol: str, op: Op, x: Operand, y: Operand) -> Value:
    traced: Any = torch.fx.map_arg(op.node.args, lambda node: node.meta["val"])
    numbers: Any = [0 if isinstance(operand, torch.SymInt) else operand for operand in traced]
    return pointwise(op, partial(apply, symbol), x, y, dtype=dtype_of(torch.result_type(*numbers)))


for _name, _symbol in {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}.items():
    lowers(_name)(partial(_comparison, _symbol))


def _logical(symbol: str, op: Op, *operands: Operand) -> Value:
    return pointwise(op, partial(apply, symbol), *operands, dtype=DType.boolean)


for _name, _symbol in {"not": "!", "and": "&", "or": "|", "xor": "^"}.items():
    lowers(f"logical_{_name}")(partial(_logical, _symbol))


@lowers("bitwise_not")
def bitwise_not(op: Op, x: Value) -> Value:
    return pointwise(op, partial(apply, "!" if op.dtype is DType.boolean else "~"), x)
