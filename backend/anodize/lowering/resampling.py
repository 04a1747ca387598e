"""Resizing, and sampling at given coordinates. Each result is a weighted sum of a few elements."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.layout import map_like
from anodize.ir.scalar import Scalar, apply, looked_up
from anodize.ir.values import Value
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

Taps = list[tuple[Scalar, Scalar]]  # along one axis: whole coordinates, each with its weight
Scales = Sequence[float] | None

CUBIC_SLOPE = -0.75  # PyTorch's choice of cubic
ZEROS, BORDER, REFLECTION = range(3)


def _real(index: Index) -> Scalar:
    return sc.convert(sc.position(index), DType.float32)


def _nearest_taps(coordinate: Scalar) -> Taps:
    return [(apply("rint", coordinate), _real(1))]


def _linear_taps(coordinate: Scalar) -> Taps:
    below = apply("floor", coordinate)
    fraction = coordinate - below
    return [(below, 1 - fraction), (below + 1, fraction)]


def _cubic_taps(coordinate: Scalar) -> Taps:
    def near(d: Scalar) -> Scalar:
        return ((CUBIC_SLOPE + 2) * d - (CUBIC_SLOPE + 3)) * d * d + 1

    def far(d: Scalar) -> Scalar:
        return (((d - 5) * d + 8) * d - 4) * CUBIC_SLOPE

    below = apply("floor", coordinate)
    fraction = coordinate - below
    weights = far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)
    return [(below + (step - 1), weight) for step, weight in enumerate(weights)]


def _interpolated(x: Value, leading: Indices, taps: Sequence[Taps], zeros: bool = False) -> Scalar:
    """Outside `x` lie zeros, or copies of its border."""
    sizes = x.shape[len(leading) :]
    terms = []
    for corner in itertools.product(*taps):
        coordinates, weights = zip(*corner, strict=True)
        place = list(map(looked_up, coordinates, sizes))
        term = reduce(operator.mul, weights) * x.at((*leading, *place))
        for coordinate, clamped in zip(coordinates, place, strict=True) if zeros else ():
            term = sc.where(apply("==", coordinate, _real(clamped)), term, 0)
        terms.append(term)
    return reduce(operator.add, terms)


def _step(op: Op, x: Value, axis: int, scales: Scales) -> Scalar:
    """The distance in the input between neighbours in the result."""
    if scales and isinstance(scales[axis - 2], float):
        return sc.literal(1 / scales[axis - 2], DType.float32)
    return _real(x.shape[axis]) / _real(op.shape[axis])


@lowers("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec", whole=True)
def nearest(op: Op, x: Value, _: Sequence[Index] | None, scales: Scales) -> Value:
    def source(at: Indices, axis: int) -> Index:
        for factor in (1, 2, 4, 8):
            is_exact = factor <= 2 or not scales or scales[axis - 2] == factor
            if is_exact and op.shape[axis] == x.shape[axis] * factor:
                return at[axis] // factor
        return looked_up(_real(at[axis]) * _step(op, x, axis, scales), x.shape[axis])

    def element(at: Indices) -> Scalar:
        return x.at((*at[:2], *(source(at, axis) for axis in range(2, len(at)))))

    return map_like([x], op.shape, op.dtype, element)


def _resize(
    taps_at: Callable[[Scalar], Taps], op: Op, x: Value, _: object, corners: bool, scales: Scales
) -> Value:
    if not x.dtype.is_float:
        raise Unsupported("it interpolates integers")

    def taps(at: Indices, axis: int) -> Taps:
        size, resized = x.shape[axis], op.shape[axis]
        if corners:
            return taps_at(_real(at[axis]) * (_real(size - 1) / _real(ix.maximum(resized - 1, 1))))
        step = _step(op, x, axis, None if size == resized and taps_at is _linear_taps else scales)
        return taps_at((_real(at[axis]) + 0.5) * step - 0.5)

    def element(at: Indices) -> Scalar:
        return _interpolated(x, at[:2], [taps(at, axis) for axis in range(2, len(at))])

    return map_like([x], op.shape, op.dtype, element)


_LINEAR = ("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
lowers(*_LINEAR, whole=True)(partial(_resize, _linear_taps))
lowers("upsample_bicubic2d.vec", whole=True)(partial(_resize, _cubic_taps))


def _brought_inside(coordinate: Scalar, size: Index, padding: int, corners: bool) -> Scalar:
    if padding == REFLECTION:
        start, span = (0.0, _real(ix.maximum(size - 1, 1))) if corners else (-0.5, _real(size))
        phase = apply("precise::fmod", apply("abs", coordinate - start), 2 * span)
        coordinate = span - apply("abs", phase - span) + start
    if padding == ZEROS:
        return coordinate
    return apply("minimum", apply("maximum", coordinate, 0), _real(size - 1))


@lowers("grid_sampler_2d", "grid_sampler_3d", whole=True)
def grid_sample(op: Op, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    taps_at = (_linear_taps, _nearest_taps, _cubic_taps)[mode]

    def taps(at: Indices, axis: int) -> Taps:
        size = x.shape[axis]
        share = (grid.at((at[0], *at[2:], len(at) - 1 - axis)) + 1) * 0.5
        coordinate = share * _real(size - 1) if corners else share * _real(size) - 0.5
        if taps_at is not _cubic_taps:
            return taps_at(_brought_inside(coordinate, size, padding, corners))
        return [(_brought_inside(c, size, padding, corners), w) for c, w in taps_at(coordinate)]

    def element(at: Indices) -> Scalar:
        all_taps = [taps(at, axis) for axis in range(2, len(at))]
        return _interpolated(x, at[:2], all_taps, zeros=padding == ZEROS)

    return map_like([x], op.shape, op.dtype, element)
