"""Arithmetic on sizes, and assertions. The runtime does both on the host."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anodize.ir import index as ix
from anodize.ir.index import Index
from anodize.ir.positions import as_index
from anodize.ir.values import Value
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
def arithmetic(op: Op, *operands: Any) -> Index:
    if not all(isinstance(operand, Index) for operand in operands):
        raise Unsupported("the host computes only with integers")
    if op.node.target in _LOGIC and not isinstance(op.example, (bool, torch.SymBool)):
        raise Unsupported("the host has no bitwise arithmetic")
    result = (_ARITHMETIC | _LOGIC)[op.node.target](*operands)
    return _as_traced(op, result)


def _as_traced(op: Op, result: Index) -> Index:
    """The same number in the form that traced shapes use, so that equal sizes look equal."""
    if not isinstance(op.example, torch.SymInt):
        return result
    op.sizes.bind(op.example, result, f"the result of {op.place}")
    return op.sizes.index(op.example)


@lowers(operator.getitem)
def getitem(op: Op, results: Sequence[Value | Unsupported], position: int) -> Value:
    result = results[position]
    assert isinstance(result, Value)
    return result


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
