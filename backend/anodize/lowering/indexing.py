"""Reads at positions that come from tensors. A position out of range fails the call."""

from collections.abc import Callable, Sequence
from typing import Any

from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Indices
from anodize.ir.positions import checked_positions
from anodize.ir.values import Value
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


def selection_along(
    op: Op, x: Value, axis: int, positions: Value
) -> tuple[Value, Indices, Callable[[Indices], Indices]]:
    """Like `selection`, where each element has a position of its own along one axis."""
    x, positions = views.with_an_axis(x), views.with_an_axis(positions)
    read = checked_positions(op.graph, positions, x.shape[axis], f"an index of {op.place}")
    return x, positions.shape, lambda at: views.replaced(at, axis, read(at))


def on_axis(x: Value, axis: int, positions: Value) -> tuple[Value, list[Value | None]]:
    """The operands of `selection` that index one axis."""
    x = views.with_an_axis(x)
    return x, [*[None] * (axis % len(x.shape)), views.reshape(positions, (positions.count,))]


@lowers("embedding")
def embedding(op: Op, table: Value, tokens: Value, *_: Any) -> Value:
    return views.view(table, *selection(op, table, [tokens], wraps=False))


@lowers("index.Tensor")
def index(op: Op, x: Value, positions: Sequence[Value | None]) -> Value:
    return views.view(x, *selection(op, x, positions, wraps=True))


@lowers("index_select")
def index_select(op: Op, x: Value, axis: int, positions: Value) -> Value:
    x, selected = on_axis(x, axis, positions)
    return views.reshape(views.view(x, *selection(op, x, selected, wraps=False)), op.shape)


@lowers("gather")
def gather(op: Op, x: Value, axis: int, positions: Value) -> Value:
    x, shape, place = selection_along(op, x, axis, positions)
    return views.reshape(views.view(x, shape, place), op.shape)
