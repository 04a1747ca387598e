"""Resizing, and sampling at given coordinates. Each result is a weighted sum of a few elements."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import values, views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.layout import map_like
from anodize.ir.scalar import Scalar, apply, looked_up
from anodize.ir.values import Map, Value
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

Taps = list[tuple[Scalar, Scalar]]  # along one axis: whole coordinates, each with its weight
Scales = Sequence[float | None] | None

CUBIC_SLOPE = -0.75  # PyTorch's choice of cubic
ANTIALIASED_SLOPE = -0.5  # and Pillow's, which PyTorch follows when it antialiases
ZEROS, BORDER, REFLECTION = range(3)


def _real(index: Index) -> Scalar:
    return sc.convert(sc.position(index), DType.float32)


def _nearest_taps(coordinate: Scalar) -> Taps:
    return [(apply("rint", coordinate), _real(1))]


def _linear_taps(coordinate: Scalar) -> Taps:
    below = apply("floor", coordinate)
    fraction = coordinate - below
    return [(below, 1 - fraction), (below + 1, fraction)]


def _near(distance: Scalar, slope: float) -> Scalar:
    """The cubic kernel up to a distance of 1."""
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _far(distance: Scalar, slope: float) -> Scalar:
    """The cubic kernel from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _cubic_taps(coordinate: Scalar) -> Taps:
    near, far = partial(_near, slope=CUBIC_SLOPE), partial(_far, slope=CUBIC_SLOPE)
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
    if scales and isinstance(scale := scales[axis - 2], float):
        return sc.literal(1 / scale, DType.float32)
    return _real(x.shape[axis]) / _real(op.shape[axis])


def _corner_step(op: Op, x: Value, axis: int) -> Scalar:
    """The same, where the first and last elements of both line up."""
    gaps = _real(op.shape[axis] - 1)
    return sc.where(gaps, _real(x.shape[axis] - 1) / gaps, 0)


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
            return taps_at(_real(at[axis]) * _corner_step(op, x, axis))
        step = _step(op, x, axis, None if size == resized and taps_at is _linear_taps else scales)
        return taps_at((_real(at[axis]) + 0.5) * step - 0.5)

    def element(at: Indices) -> Scalar:
        return _interpolated(x, at[:2], [taps(at, axis) for axis in range(2, len(at))])

    return map_like([x], op.shape, op.dtype, element)


_LINEAR = ("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
lowers(*_LINEAR, whole=True)(partial(_resize, _linear_taps))
lowers("upsample_bicubic2d.vec", whole=True)(partial(_resize, _cubic_taps))


def _antialiased_axis(x: Value, axis: int, resized: Index, step: Scalar, radius: int) -> Value:
    """The kernel is stretched to cover a step, and its weights inside `x` add up to 1."""
    size = x.shape[axis]
    stretch = apply("maximum", step, 1)
    taps = ix.minimum(2 * radius * (size // ix.maximum(resized - 1, 1) + 1) + 1, size)

    def tap(position: Index, turn: Index) -> tuple[Index, Scalar]:
        center = (_real(position) + 0.5) * step
        place = looked_up(center - stretch * radius + 0.5, size) + turn
        distance = apply("abs", (_real(place) + 0.5 - center) / stretch)
        near = 1 - distance if radius == 1 else _near(distance, ANTIALIASED_SLOPE)
        weight = sc.where(apply("<", distance, 1), near, _far(distance, ANTIALIASED_SLOPE))
        counts = apply("&", apply("<", distance, radius), apply("<", _real(place), _real(size)))
        return ix.minimum(place, size - 1), sc.where(counts, weight, 0)

    def term(at: Indices, turn: Index) -> Scalar:
        place, weight = tap(at[axis], turn)
        return weight * x.at(views.replaced(at, axis, place))

    shape = views.replaced(x.shape, axis, resized)
    sums = values.reduce(shape, DType.float32, "Sum", taps, term)
    totals = values.reduce([resized], DType.float32, "Sum", taps, lambda at, n: tap(at[0], n)[1])
    return map_like([x], shape, DType.float32, lambda at: sums.at(at) / totals.at([at[axis]]))


def _antialiased(
    radius: int, op: Op, x: Value, _: object, corners: bool, *scales: float | None
) -> Value:
    if not x.dtype.is_float:
        raise Unsupported("it interpolates integers")
    result = x
    for axis in (3, 2):
        if op.shape[axis] != x.shape[axis]:
            step = _corner_step(op, x, axis) if corners else _step(op, x, axis, scales)
            result = _antialiased_axis(result, axis, op.shape[axis], step, radius)
    return views.cast(result, op.dtype)


lowers("_upsample_bilinear2d_aa.default", whole=True)(partial(_antialiased, 1))
lowers("_upsample_bicubic2d_aa.default", whole=True)(partial(_antialiased, 2))


def _filter(distance: Scalar, radius: int) -> Scalar:
    """Bilinear, bicubic or Lanczos."""
    if radius == 1:
        weight = 1 - distance
    elif radius == 2:
        near, far = (piece(distance, ANTIALIASED_SLOPE) for piece in (_near, _far))
        weight = sc.where(apply("<", distance, 1), near, far)
    else:
        angle = apply("maximum", distance, 1e-6) * math.pi
        sines = apply("precise::sin", angle) * apply("precise::sin", angle / radius)
        weight = sines * radius / (angle * angle)
    return sc.where(apply("<", distance, radius), weight, 0)


@lowers("anodize::resample")
def resample(op: Op, x: Value, wanted: Index, radius: int) -> Value:
    """In fixed point as PyTorch is, whose largest weight just fits 15 bits."""
    length, wanted = x.shape[1], op.shape[0]
    longer = ix.maximum(length, wanted)
    taps = ix.minimum(2 * radius * longer // wanted + 1, length)

    def place(at: Index, turn: Index) -> Index:
        first = ix.maximum((2 * at + 1) * length - 2 * radius * longer + wanted, 0) // (2 * wanted)
        return first + turn

    def weight(at: Index, turn: Index) -> Scalar:
        inside = ix.minimum(place(at, turn), length - 1)
        gap = _real((2 * inside + 1) * wanted - (2 * at + 1) * length)
        found = _filter(apply("abs", gap) / _real(2 * longer), radius)
        return sc.where(sc.position(ix.less(place(at, turn), length)), found, 0)

    totals, peaks = (
        values.reduce([wanted], DType.float32, how, taps, lambda at, n: weight(at[0], n), True)
        for how in ("Sum", "Maximum")
    )
    peak = values.reduce(
        [1], DType.float32, "Maximum", wanted, lambda _, at: peaks.at([at]) / totals.at([at])
    )

    def bits(at: Indices) -> Scalar:
        return apply(
            "minimum", apply("ceil", apply("precise::log2", 32767.5 / peak.at(at))) - 1, 22
        )

    fraction = Map([1], DType.int32, bits, keep=True)

    def one() -> Scalar:
        return apply("shift_left", sc.literal(1, DType.int32), fraction.at([0]))

    def fixed(flat: Indices) -> Scalar:
        at, turn = ix.minimum(flat[0] // taps, wanted - 1), flat[0] % taps
        return apply("rint", weight(at, turn) / totals.at([at]) * one())

    # Flat, since the two sizes are never both large, and memory is planned by their bounds.
    count = ix.minimum(wanted * taps, (2 * radius + 1) * ix.high(longer))
    weights = Map([count], DType.int32, fixed, keep=True)

    def term(at: Indices, turn: Index) -> Scalar:
        pixel = x.at([at[1], ix.minimum(place(at[0], turn), length - 1), at[2]])
        return weights.at([at[0] * taps + turn]) * pixel

    sums = values.reduce(op.shape, DType.int32, "Sum", taps, term)

    def element(at: Indices) -> Scalar:
        level = apply(
            "shift_right",
            apply("maximum", sums.at(at) + apply("shift_right", one(), 1), 0),
            fraction.at([0]),
        )
        return apply("minimum", level, 255)

    return Map(op.shape, op.dtype, element)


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
