"""Other ways to index a value. None of them costs a dispatch."""

from collections.abc import Callable, Sequence

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.values import Map, Value


def view(
    value: Value, shape: Sequence[Index], place: Callable[[Indices], Sequence[Index]]
) -> Value:
    """The tensor whose element `at` is `value[place(at)]`."""
    return Map(shape, value.dtype, lambda at: value.at(place(at)))


def reshape(value: Value, shape: Sequence[Index]) -> Value:
    if tuple(shape) == value.shape:
        return value
    return view(value, shape, lambda at: ix.unflatten(ix.flatten(at, shape), value.shape))


def with_an_axis(value: Value) -> Value:
    """PyTorch treats a 0-d tensor as having one axis where an operator needs one."""
    return reshape(value, value.shape or (1,))


def permute(value: Value, order: Sequence[int]) -> Value:
    order = [axis % len(order) for axis in order]
    if order == sorted(order):
        return value
    shape = [value.shape[axis] for axis in order]
    return view(value, shape, lambda at: [at[order.index(axis)] for axis in range(len(order))])


def transpose(value: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(len(value.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(value, order)


def broadcast_place(shape: Sequence[Index], indices: Indices) -> Indices:
    """The position in a tensor of `shape` that a position of a broadcast result comes from."""
    trailing = indices[len(indices) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, shape, strict=True))


def broadcast_at(value: Value, indices: Indices) -> Scalar:
    return value.at(broadcast_place(value.shape, indices))


def broadcast(value: Value, shape: Sequence[Index]) -> Value:
    if tuple(shape) == value.shape:
        return value
    return Map(shape, value.dtype, lambda at: broadcast_at(value, at))


def broadcast_shape(*shapes: Sequence[Index]) -> Indices:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    columns = zip(*padded, strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def cast(value: Value, dtype: DType) -> Value:
    if dtype is value.dtype:
        return value
    return Map(value.shape, dtype, lambda at: sc.convert(value.at(at), dtype))


def replaced(indices: Sequence[Index], axis: int, *new: Index) -> Indices:
    """`indices` with the entry for `axis` replaced by any number of others."""
    axis %= len(indices)
    return (*indices[:axis], *new, *indices[axis + 1 :])


def filled(shape: Sequence[Index], dtype: DType, number: sc.Number) -> Value:
    return Map(shape, dtype, lambda _: sc.literal(number, dtype))


def is_inside(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    return ix.product(ix.within(i, 0, size) for i, size in zip(indices, shape, strict=True))


def padded_at(value: Value, indices: Indices, fill: Scalar | sc.Number = 0) -> Scalar:
    """`value[indices]`, or `fill` outside the tensor."""
    inside = is_inside(indices, value.shape)
    return sc.branch(
        inside, lambda: value.at(indices), lambda: sc.convert(fill, value.dtype.computed_as)
    )
