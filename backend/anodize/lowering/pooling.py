"""Average and max pooling, with fixed windows or adaptive ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.layout import map_like
from anodize.ir.scalar import Scalar
from anodize.ir.values import Reduce, Value, identity
from anodize.lowering.extremes import position_of_extreme
from anodize.lowering.registry import Op, lowers
from anodize.lowering.windows import Window

Numbers = Sequence[Index]


@dataclass(frozen=True)
class _Pool:
    """`tap(at, step)` gives whether a tap of the result's element counts, and its place in `x`."""

    x: Value
    shape: Indices
    rank: int
    taps: Index
    tap: Callable[[Indices, Index], tuple[Index, Indices]]

    def combined(self, combine: str, dtype: DType, element: Callable[[Indices], Scalar]) -> Value:
        def term(at: Indices, step: Index) -> Scalar:
            counts, place = self.tap(at, step)
            return sc.branch(counts, lambda: element(place), lambda: identity(combine, dtype))

        reduction = Reduce(self.shape, dtype, combine, self.taps, term)
        return map_like([self.x], self.shape, dtype, reduction.at)

    def average(self, count: Callable[[Indices], Index]) -> Value:
        sums = self.combined("Sum", self.x.dtype.computed_as, self.x.at)
        divide = "/" if self.x.dtype.is_float else "truncated_divide"

        def element(at: Indices) -> Scalar:
            return sc.apply(divide, sums.at(at), sc.position(count(at[-self.rank :])))

        return map_like([self.x], self.shape, self.x.dtype, element)

    def maximum_and_position(self) -> tuple[Value, Value | None]:
        def position(place: Indices) -> Index:
            return ix.flatten(place[-self.rank :], self.x.shape[-self.rank :])

        peaks = self.combined("Maximum", self.x.dtype, self.x.at)
        if self.x.dtype is DType.int64:
            return peaks, None
        return peaks, position_of_extreme(self.x, "Maximum", self.combined, position)


def _rank(op: Op) -> int:
    return 3 if "3d" in str(op.node.target) else 2


def _sliding(op: Op, x: Value, window: Window) -> _Pool:
    rank = len(window.size)

    def tap(at: Indices, step: Index) -> tuple[Index, Indices]:
        place = (*at[:-rank], *window.place(at[-rank:], step))
        return views.is_inside(place, x.shape), place

    return _Pool(x, op.shape, rank, window.taps, tap)


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    op: Op, x: Value, size: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers, _: bool
) -> tuple[Value, Value | None]:
    window = Window.of(_rank(op), size, stride or size, padding, dilation)
    return _sliding(op, x, window).maximum_and_position()


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(
    op: Op,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    rank = _rank(op)
    window = Window.of(rank, size, stride or size, padding, [1])

    def count(at: Indices) -> Index:
        total: Index = 1
        for axis, start in enumerate(window.place(at, 0)):
            margin = window.padding[axis] if counts_padding else 0
            end = ix.minimum(start + window.size[axis], x.shape[axis - rank] + margin)
            total *= end - ix.maximum(start, -margin)
        return divisor or total

    return _sliding(op, x, window).average(count)


def _span(position: Index, size: Index, pooled: Index) -> tuple[Index, Index]:
    """The start and the length of an adaptive window along one axis."""
    start = position * size // pooled
    return start, ix.ceil_divide((position + 1) * size, pooled) - start


def _longest_span(size: Index, pooled: Index) -> Index:
    shared = math.gcd(ix.common_factor(size), ix.common_factor(pooled))
    return ix.ceil_divide(size + pooled - shared, pooled)


def _adaptive(op: Op, x: Value) -> _Pool:
    rank = _rank(op)
    sizes, pooled = x.shape[-rank:], op.shape[-rank:]
    longest = list(map(_longest_span, sizes, pooled))

    def tap(at: Indices, step: Index) -> tuple[Index, Indices]:
        starts, lengths = zip(*map(_span, at[-rank:], sizes, pooled), strict=True)
        offsets = ix.unflatten(step, longest)
        place = (start + offset for start, offset in zip(starts, offsets, strict=True))
        return views.is_inside(offsets, lengths), (*at[:-rank], *place)

    return _Pool(x, op.shape, rank, ix.product(longest), tap)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(op: Op, x: Value, _: Numbers) -> Value:
    def count(at: Indices) -> Index:
        spans = map(_span, at, x.shape[-len(at) :], op.shape[-len(at) :])
        return ix.product(length for _, length in spans)

    return _adaptive(op, x).average(count)


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d", whole=True)
def adaptive_max_pool(op: Op, x: Value, _: Numbers) -> tuple[Value, Value | None]:
    return _adaptive(op, x).maximum_and_position()
