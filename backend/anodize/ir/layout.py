"""The order of a tensor's axes in memory.

A stored value is row-major in its own axes. To keep another order, such as the channels-last one
that a convolution produces, a map is built with its axes in that order and then viewed.
"""

from collections.abc import Iterable, Sequence

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.values import Element, Map, Value, axes


def stride(offset: Index, variable: Index) -> int:
    """How far `offset` moves with the variable's first step. One that uses a lookup is far."""
    if any(lookup.variables & ix.variables_of(variable) for lookup in sc.lookups_in([offset])):
        return 2**31
    origin: dict[ix.Atom, Index] = dict.fromkeys(ix.variables_of(offset), 0)
    stepped = origin | dict.fromkeys(ix.variables_of(variable), 1)
    distance = ix.substitute(offset, stepped) - ix.substitute(offset, origin)
    return max(ix.high(distance), -ix.low(distance))


def memory_order(value: Value) -> list[int]:
    """The axes, outermost first. An axis of size 1 keeps its place."""
    at = axes(value.shape)
    order = list(range(len(at)))
    moving = [axis for axis in order if at[axis] != 0]
    if len(moving) < 2 or 0 in value.shape or not (isinstance(value, Map) and value.transparent):
        return order
    for load in sc.loads_in([value.at(at)]):
        strides = {axis: stride(load.offset, at[axis]) for axis in moving}
        if all(strides.values()) and not any(sc.lookups_in(load.indices)):
            placed = dict(zip(moving, sorted(moving, key=lambda a: -strides[a]), strict=True))
            return [placed.get(axis, axis) for axis in order]
    return order


def innermost_axis(value: Value) -> int | None:
    """The axis along which elements are neighbours in memory."""
    return next((a for a in memory_order(value)[::-1] if ix.high(value.shape[a]) > 1), None)


def map_like(
    models: Iterable[Value], shape: Sequence[Index], dtype: DType, element: Element
) -> Value:
    """A map that is laid out like the first of `models` that is not row-major, if there is one."""
    orders = (memory_order(model) for model in models if len(model.shape) == len(shape))
    order = next((order for order in orders if order != sorted(order)), None)
    if order is None:
        return Map(shape, dtype, element)
    inverse = [order.index(axis) for axis in range(len(order))]

    def moved(at: Indices) -> sc.Scalar:
        return element(tuple(at[axis] for axis in inverse))

    return views.permute(Map([shape[axis] for axis in order], dtype, moved), inverse)
