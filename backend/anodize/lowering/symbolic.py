"""Arithmetic on sizes, and assertions. The runtime does both on the host."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.positions import as_index
from anodize.ir.scalar import Scalar
from anodize.ir.values import Value
from anodize.lowering.elementwise import element_of
from anodize.lowering.registry import Op, lowers
from anodize.lowering.sizes import positive
from anodize.lowering.tensors import Unsupported

_ARITHMETIC: dict[Any, Callable[..., Index]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.neg: operator.neg,
    operator.floordiv: lambda a, b: a // positive(b),
    operator.mod: lambda a, b: a % positive(b),
    operator.lt: ix.less,
    operator.le: ix.at_most,
    operator.gt: lambda a, b: ix.less(b, a),
    operator.ge: lambda a, b: ix.at_most(b, a),
    operator.eq: ix.equal,
    operator.ne: lambda a, b: ix.negated(ix.equal(a, b)),
    torch.sym_min: ix.minimum,
    torch.sym_max: ix.maximum,
    torch.sym_not: ix.negated,
    torch.sym_ite: ix.select,
}
_LOGIC = {operator.and_: ix.minimum, operator.or_: ix.maximum}


@lowers(*_ARITHMETIC, *_LOGIC)
def arithmetic(op: Op, *operands: Any) -> Index | Scalar:
    if not all(isinstance(operand, Index) for operand in operands):
        return real_arithmetic(op, *operands)
    if op.node.target in _LOGIC and not isinstance(op.example, (bool, torch.SymBool)):
        raise Unsupported("the host has no bitwise arithmetic")
    result = (_ARITHMETIC | _LOGIC)[op.node.target](*operands)
    return _as_traced(op, result)


_REAL_ARITHMETIC: dict[Any, Callable[..., Scalar]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.neg)},
    operator.truediv: operator.truediv,
    operator.pow: partial(sc.apply, "precise::pow"),
    torch.sym_float: lambda x: x,
    torch._sym_sqrt: partial(sc.apply, "precise::sqrt"),  # type: ignore[attr-defined]
    torch.sym_min: partial(sc.apply, "minimum"),
    torch.sym_max: partial(sc.apply, "maximum"),
}
_ROUNDINGS = (math.floor, math.ceil, math.trunc, torch.sym_int)


@lowers(*_REAL_ARITHMETIC.keys() - _ARITHMETIC.keys(), *_ROUNDINGS)
def real_arithmetic(op: Op, *operands: Any) -> Index | Scalar:
    """The host has only integers, so a real number is computed by the kernels that use it."""
    if isinstance(op.example, (int, torch.SymInt)):
        return op.sizes.index(op.example)
    if (
        not isinstance(op.example, (float, torch.SymFloat))
        or op.node.target not in _REAL_ARITHMETIC
    ):
        raise Unsupported("the host computes only with integers")
    return _REAL_ARITHMETIC[op.node.target](*(element_of(x, (), DType.float32) for x in operands))


def _as_traced(op: Op, result: Index) -> Index:
    """The same number in the form that traced shapes use, so that equal sizes look equal."""
    if not isinstance(op.example, torch.SymInt):
        return result
    op.sizes.bind(op.example, result, f"the result of {op.place}")
    return op.sizes.index(op.example)


@lowers(operator.getitem)
def getitem(op: Op, results: Sequence[Value | None], position: int) -> Value | None:
    return results[position]


@lowers("sym_size.int")
def size(op: Op, x: Value, axis: int) -> Index:
    return x.shape[axis]


@lowers("sym_numel")
def count(op: Op, x: Value) -> Index:
    return x.count


@lowers("_local_scalar_dense", "item")
def item(op: Op, x: Value) -> Index:
    number = as_index(x.at([0] * len(x.shape)))
    if number is None or not ix.on_host(number):
        raise Unsupported("the host needs a number that is not an integer input's element")
    return _as_traced(op, number)


@lowers("_assert_scalar")
def assertion(op: Op, condition: Index, message: str) -> None:
    op.graph.require(condition, message.replace("{}", "{ }"))


@lowers("sym_constrain_range", "sym_constrain_range_for_size")
def constrain(op: Op, number: Index, *, min: int | None, max: int | None) -> None:
    inside = ix.at_most(number if min is None else min, number)
    inside *= ix.at_most(number, number if max is None else max)
    op.graph.require(inside, f"a size is {{}}, outside {min} to {max}", number)


@lowers("_assert_tensor_metadata", folds=False)
def traced_metadata(op: Op, *_: Any) -> None:
    """Types and ranks are fixed at export."""
