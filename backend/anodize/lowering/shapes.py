"""Operators that only move elements: views, casts and concatenation."""

import itertools
from collections.abc import Sequence
from typing import Any

from executorch.exir.tensor import dim_order_from_stride

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.layout import map_like
from anodize.ir.scalar import Scalar
from anodize.ir.values import Map, Value, copy
from anodize.ir.views import replaced
from anodize.lowering.elementwise import Operand, element_of
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

MAX_CONCATENATED = 16  # tensors in one kernel, which has 31 buffer slots


@lowers("view_copy.default", "squeeze_copy", "unsqueeze_copy", "_unsafe_view")
def reshape(op: Op, x: Value, *_: Any) -> Value:
    return views.reshape(x, op.shape)


@lowers(
    "alias_copy",
    "clone",
    "detach_copy",
    "lift_fresh_copy",
    "_to_copy",
    "dim_order_ops::_clone_dim_order",
    "dim_order_ops::_to_dim_order_copy",
)
def convert(op: Op, x: Value) -> Value:
    """A memory format matters only at the delegate's boundary."""
    if op.dtype is x.dtype:
        return x
    return map_like([x], x.shape, op.dtype, lambda at: sc.convert(x.at(at), op.dtype))


@lowers("view_copy.dtype")
def reinterpret(op: Op, x: Value, _: Any) -> Value:
    if x.dtype.size != op.dtype.size or DType.boolean in (x.dtype, op.dtype):
        raise Unsupported("it reinterprets elements as booleans, or as ones of another size")

    def element(at: Indices) -> Scalar:
        return sc.Apply(f"reinterpreted<{op.dtype.msl}, {x.dtype.msl}>", (x.at(at),), op.dtype)

    return Map(op.shape, op.dtype, element)


@lowers("copy")
def overwrite(op: Op, _: Value, source: Value, non_blocking: bool) -> Value:
    return views.broadcast(views.cast(source, op.dtype), op.shape)


@lowers("expand_copy")
def expand(op: Op, x: Value, _: Sequence[Index]) -> Value:
    return views.broadcast(x, op.shape)


@lowers("permute_copy")
def permute(op: Op, x: Value, order: Sequence[int]) -> Value:
    return views.permute(x, order)


def from_start(position: Index, size: Index) -> Index:
    """A negative position counts from the end."""
    return ix.select(ix.less(position, 0), position + size, position)


def slice_bounds(size: Index, start: Index | None, end: Index | None) -> tuple[Index, Index]:
    first = 0 if start is None else ix.clamp(from_start(start, size), 0, size)
    return first, size if end is None else ix.clamp(from_start(end, size), first, size)


def narrow(x: Value, axis: int, start: Index, length: Index, step: Index = 1) -> Value:
    shape = replaced(x.shape, axis, length)
    return views.view(x, shape, lambda at: replaced(at, axis, start + at[axis] * step))


@lowers("slice_copy")
def slice_(
    op: Op, x: Value, axis: int, start: Index | None, end: Index | None, step: Index
) -> Value:
    first, last = slice_bounds(x.shape[axis], start, end)
    length = ix.ceil_divide(last - first, step)
    op.sizes.bind(op.example.shape[axis], length, f"the length of {op.place}")
    expected = op.shape[axis]
    op.graph.require(
        ix.equal(length, expected), op.place + " has {} elements, not {}", length, expected
    )
    return narrow(x, axis, first, expected, step)


def checked_position(op: Op, position: Index, size: Index) -> Index:
    inside = ix.within(position, -size, size)
    op.graph.require(inside, op.place + " takes element {} of {}", position, size)
    return from_start(position, size)


@lowers("select_copy")
def select(op: Op, x: Value, axis: int, position: Index) -> Value:
    axis %= len(x.shape)
    chosen = checked_position(op, position, x.shape[axis])
    return views.view(x, op.shape, lambda at: (*at[:axis], chosen, *at[axis:]))


@lowers("split_with_sizes_copy")
def split(op: Op, x: Value, lengths: Sequence[Index], axis: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers("flip")
def flip(op: Op, x: Value, axes: Sequence[int]) -> Value:
    flipped = {axis % max(len(x.shape), 1) for axis in axes}

    def place(at: Indices) -> Indices:
        return tuple(x.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(at))

    return views.view(x, op.shape, place)


@lowers("repeat")
def repeat(op: Op, x: Value, _: Sequence[Index]) -> Value:
    def place(at: Indices) -> Indices:
        return tuple(
            i % size for i, size in zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
        )

    return views.view(x, op.shape, place)


@lowers("diagonal_copy")
def diagonal(op: Op, x: Value, offset: int, rows: int, columns: int) -> Value:
    rank = len(x.shape)
    starts = {rows % rank: max(-offset, 0), columns % rank: max(offset, 0)}

    def place(at: Indices) -> Indices:
        others = iter(at)
        return tuple(at[-1] + starts[a] if a in starts else next(others) for a in range(rank))

    return views.view(x, op.shape, place)


@lowers("unfold_copy", whole=True)
def unfold(op: Op, x: Value, axis: int, size: int, step: int) -> Value:
    if not x.shape:
        return views.broadcast(x, op.shape)
    axis %= len(x.shape)
    return views.view(x, op.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@lowers("as_strided_copy")
def as_strided(
    op: Op, x: Value, _: Sequence[Index], strides: Sequence[Index], start: Index | None
) -> Value:
    """Strides count elements of `x` as eager laid it out."""
    traced = op.node.all_input_nodes[0].meta["val"]
    stored = views.permute(x, dim_order_from_stride(traced.stride()))

    def offset(at: Indices) -> Index:
        return (start or 0) + sum(i * stride for i, stride in zip(at, strides, strict=True))

    last = offset(tuple(size - 1 for size in op.shape))
    fits = 1 if 0 in op.shape else ix.less(last, x.count)
    if fits == 0:
        raise Unsupported("it reaches memory outside its operand")
    op.graph.require(fits, op.place + " reaches element {} of {}", last, x.count)
    return views.view(stored, op.shape, lambda at: ix.unflatten(offset(at), stored.shape))


@lowers("constant_pad_nd")
def pad(op: Op, x: Value, margins: Sequence[Index], fill: Operand) -> Value:
    """Margins come in pairs, from the last axis back. A negative one crops."""
    before = [*margins[::2], *[0] * len(x.shape)][: len(x.shape)][::-1]

    def element(at: Indices) -> Scalar:
        place = tuple(i - margin for i, margin in zip(at, before, strict=True))
        return views.padded_at(x, place, element_of(fill, at, x.dtype))

    return map_like([x], op.shape, op.dtype, element)


@lowers("cat")
def cat(op: Op, tensors: Sequence[Value], axis: int) -> Value:
    parts = [views.cast(x, op.dtype) for x in tensors if 0 not in x.shape]
    while len(parts) > MAX_CONCATENATED:
        firsts = range(0, len(parts), MAX_CONCATENATED)
        parts = [copy(concatenate(parts[i : i + MAX_CONCATENATED], axis)) for i in firsts]
    if not parts:
        return views.filled(op.shape, op.dtype, 0)
    return concatenate(parts, axis)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    def element(at: Indices, remaining: Sequence[Value] = parts) -> Scalar:
        first, *rest = remaining
        if not rest:
            return first.at(at)
        beyond = replaced(at, axis, at[axis] - first.shape[axis])
        return sc.branch(
            ix.less(beyond[axis], 0), lambda: first.at(at), lambda: element(beyond, rest)
        )

    length = sum(part.shape[axis] for part in parts)
    return map_like(parts, replaced(parts[0].shape, axis, length), parts[0].dtype, element)
