"""Operators that only move elements: views, casts and concatenation."""

import itertools
from collections.abc import Sequence
from typing import Any

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.values import Map, Value, copy
from anodize.ir.views import replaced
from anodize.lowering.registry import Op, lowers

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
    return views.cast(x, op.dtype)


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


@lowers("select_copy")
def select(op: Op, x: Value, axis: int, position: Index) -> Value:
    axis %= len(x.shape)
    size = x.shape[axis]
    inside = ix.within(position, -size, size)
    op.graph.require(inside, op.place + " takes element {} of {}", position, size)
    return views.view(x, op.shape, lambda at: (*at[:axis], from_start(position, size), *at[axis:]))


@lowers("split_with_sizes_copy")
def split(op: Op, x: Value, lengths: Sequence[Index], axis: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers("cat")
def cat(op: Op, tensors: Sequence[Value], axis: int) -> Value:
    parts = [views.cast(x, op.dtype) for x in tensors if 0 not in x.shape]
    while len(parts) > MAX_CONCATENATED:
        firsts = range(0, len(parts), MAX_CONCATENATED)
        parts = [copy(concatenate(parts[i : i + MAX_CONCATENATED], axis)) for i in firsts]
    if not parts:
        return Map(op.shape, op.dtype, lambda _: sc.literal(0, op.dtype))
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
    return Map(replaced(parts[0].shape, axis, length), parts[0].dtype, element)
