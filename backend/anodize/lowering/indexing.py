"""Reads and writes at positions that come from tensors. A position out of range fails the call."""

from collections.abc import Callable, Sequence
from typing import Any

from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Indices
from anodize.ir.positions import checked_positions
from anodize.ir.scalar import Scalar
from anodize.ir.values import Update, Value
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported


def selection(
    op: Op, x: Value, positions: Sequence[Value | None], wraps: bool
) -> tuple[Indices, Callable[[Indices], Indices]]:
    """The shape of `x[positions]`, and where in `x` each of its elements lies."""
    given = {axis: tensor for axis, tensor in enumerate(positions) if tensor is not None}
    if any(tensor.dtype in (DType.boolean, DType.uint8) for tensor in given.values()):
        raise Unsupported("a mask selects a number of elements that depends on the data")
    common = views.broadcast_shape(*(tensor.shape for tensor in given.values()))
    readers = {
        axis: checked_positions(op.graph, tensor, x.shape[axis], f"an index of {op.place}", wraps)
        for axis, tensor in given.items()
    }
    others = [axis for axis in range(len(x.shape)) if axis not in given]
    # As in NumPy, the indices' axes replace the indexed ones if those are adjacent, or come first.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    sizes = [x.shape[axis] for axis in others]

    def place(at: Indices) -> Indices:
        chosen = at[first : first + len(common)]
        found = dict(zip(others, at[:first] + at[first + len(common) :], strict=True))
        for axis, read in readers.items():
            found[axis] = read(views.broadcast_place(given[axis].shape, chosen))
        return tuple(found[axis] for axis in range(len(x.shape)))

    return (*sizes[:first], *common, *sizes[first:]), place


def _along(x: Value, axis: int, positions: Value) -> tuple[Value, list[Value | None]]:
    """A 0-d tensor is indexed as if it had one element."""
    x = views.reshape(x, x.shape or (1,))
    return x, [*[None] * (axis % len(x.shape)), views.reshape(positions, (positions.count,))]


def _put(op: Op, x: Value, positions: Sequence[Value | None], new: Value, wraps: bool) -> Value:
    shape, place = selection(op, x, positions, wraps)
    new = views.cast(views.reshape(new, new.shape[max(len(new.shape) - len(shape), 0) :]), x.dtype)

    def write(at: Indices) -> tuple[Indices, Scalar]:
        return place(at), views.broadcast_at(new, at)

    return Update(x, shape, write)


@lowers("embedding")
def embedding(op: Op, table: Value, tokens: Value, *_: Any) -> Value:
    return views.view(table, *selection(op, table, [tokens], wraps=False))


@lowers("index.Tensor")
def index(op: Op, x: Value, positions: Sequence[Value | None]) -> Value:
    return views.view(x, *selection(op, x, positions, wraps=True))


@lowers("index_select")
def index_select(op: Op, x: Value, axis: int, positions: Value) -> Value:
    x, selected = _along(x, axis, positions)
    return views.reshape(views.view(x, *selection(op, x, selected, wraps=False)), op.shape)


@lowers("index_put")
def index_put(
    op: Op, x: Value, positions: Sequence[Value | None], new: Value, accumulate: bool
) -> Value:
    if accumulate:
        raise Unsupported("it accumulates")
    return _put(op, x, positions, new, wraps=True)


@lowers("index_copy", whole=True)
def index_copy(op: Op, x: Value, axis: int, positions: Value, new: Value) -> Value:
    x, selected = _along(x, axis, positions)
    return views.reshape(_put(op, x, selected, new, wraps=False), op.shape)
