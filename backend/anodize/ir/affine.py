"""Quantized tensors: integer codes that stand for `scale * (code - zero point)`.

A dequantized tensor is never stored, so its readers load the codes. A quantized one is stored by
the kernel that computes it. Between kernels there are therefore only codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.matrices import Packed
from anodize.ir.scalar import Load, Scalar, apply
from anodize.ir.values import Constant, Map, Value, axes, copy

# Half holds such integers, and fp32 the sum of 256 of their products.
LARGEST_CENTERED_CODE = 255
BEYOND_INT32 = 2.0**40


class Uniform(Constant):
    """A number that kernels load. As a literal it would give every layer a kernel of its own."""

    def __init__(self, number: float, dtype: DType, record: Constant, slot: int) -> None:
        super().__init__(np.array(number, dtype.name), dtype)
        self._bits = record.at((slot,))

    def at(self, indices: Sequence[Index]) -> Scalar:
        if self.dtype.is_float:
            return sc.Apply("as_type<float>", (self._bits,), DType.float32)
        return self._bits


class UniformScale(Uniform):
    """A whole tensor's scale. Its inverse and the zero point share its buffer, to spare slots."""

    def __init__(self, scale: float, zero_point: int) -> None:
        with np.errstate(all="ignore"):
            floats = np.array([scale, 1 / np.float64(scale)], np.float32)
        record = Constant(np.append(floats.view(np.int32), np.int32(zero_point)), DType.int32)
        super().__init__(floats[0], DType.float32, record, 0)
        self.inverse = Uniform(floats[1], DType.float32, record, 1)
        self.zero_point = Uniform(zero_point, DType.int32, record, 2) if zero_point else None


class Chosen(Map):
    """Scales or zero points that are worked out from the very tensor that they quantize."""


@dataclass(frozen=True)
class Parameters:
    """A scale and a zero point for each block of a tensor, in row-major order but of any shape."""

    block: Indices  # its length along each axis
    counts: Indices  # of blocks along each axis
    scales: Value
    zero_points: Value | None
    order: tuple[int, ...] = ()  # if the tensor is reached with its axes permuted

    def place(self, parameter: Value, at: Indices) -> Indices:
        """Where `parameter` holds what applies to an element of the tensor."""
        at = tuple(at[self.order.index(axis)] for axis in range(len(at))) if self.order else at
        blocks = [
            0 if count == 1 else index // length
            for index, length, count in zip(at, self.block, self.counts, strict=True)
        ]
        if parameter.shape == self.counts:
            return tuple(blocks)
        return ix.unflatten(ix.flatten(blocks, self.counts), parameter.shape)

    def at(self, parameter: Value, at: Indices) -> Scalar:
        return parameter.at(self.place(parameter, at))


def limits(storage: DType) -> tuple[int, int]:
    bounds = np.iinfo(storage.name)
    return int(bounds.min), int(bounds.max)


class Dequantized(Map):
    def __init__(self, codes: Value, parameters: Parameters, dtype: DType) -> None:
        self.codes = codes
        self.parameters = parameters
        super().__init__(codes.shape, dtype, self._dequantized, keep=False)

    def scale(self, at: Indices) -> Scalar:
        return self.parameters.at(self.parameters.scales, at)

    def centered(self, at: Indices) -> Scalar:
        """The code less its zero point."""
        code = self.codes.at(at)
        if zero_points := self.parameters.zero_points:
            if self.codes.dtype.size > 2 and not zero_points.dtype.is_float:
                code = sc.convert(code, DType.int64)
            elif self.largest_integer is None or not self.is_bounded:
                code = sc.convert(code, DType.float32)
            code -= self.parameters.at(zero_points, at)
        return sc.convert(code, DType.float32)

    def _dequantized(self, at: Indices) -> Scalar:
        return self.centered(at) * self.scale(at)

    @property
    def largest_integer(self) -> int | None:
        """A bound on `centered`, or None unless the codes have 8 bits and whole zero points."""
        zero_points = self.parameters.zero_points
        if self.codes.dtype.size > 1 or (zero_points and zero_points.dtype.is_float):
            return None
        lowest, highest = limits(self.codes.dtype)
        if zero_points is None:
            return max(highest, -lowest)
        if not isinstance(zero_points, Constant) or zero_points.count == 0:
            return LARGEST_CENTERED_CODE
        largest = max(highest - int(zero_points.data.min()), int(zero_points.data.max()) - lowest)
        return largest if largest <= LARGEST_CENTERED_CODE else None

    @property
    def is_bounded(self) -> bool:
        """False if a zero point arrives with the call, and so may break `largest_integer`."""
        zero_points = self.parameters.zero_points
        is_known = isinstance(zero_points, Constant | Chosen | None)
        return is_known or (zero_points is not None and zero_points.dtype is self.codes.dtype)


def copy_narrow(view: Value) -> Value:
    """Like `copy`, but of a view of what was dequantized per tensor only the codes are copied."""
    source = dequantized_under(view)
    if source is None or ix.product(source.parameters.counts) != 1:
        return copy(view)
    ones = (1,) * len(view.shape)
    parameters = replace(source.parameters, block=view.shape, counts=ones, order=())
    return Dequantized(copy(codes_under(view, source)), parameters, view.dtype)


def dequantized_under(view: Value) -> Dequantized | None:
    """The dequantized tensor that `view` is a view of, if there is one."""
    match view.at(axes(view.shape)):
        case Load(value=Dequantized() as source):
            return source
    return None


def codes_under(view: Value, source: Dequantized) -> Value:
    """The same view of the codes."""
    return Map(view.shape, source.codes.dtype, lambda at: source.codes.at(view.at(at).indices))


class RowScaled(Packed):
    """A weight that is `integers`, with one scale for each row."""

    largest_integer = LARGEST_CENTERED_CODE
    is_bounded = True

    def __init__(self, weight: Packed, integers: Packed, scales: Value, largest_row: int) -> None:
        super().__init__(weight.matrix)
        self.scales = scales
        self.integers = integers
        self.largest_row = largest_row  # the sum of a row's magnitudes

    def centered(self, at: Indices) -> Scalar:
        return self.integers.at(at)

    def scale(self, at: Indices) -> Scalar:
        return self.scales.at((*at[:-1], 0))


class Quantized(Map):
    """Rounds ties to even, adds the zero point and clamps to `bounds`. NaN gives the lower bound.

    With `shifts_first` the zero point is added before rounding, as two of PyTorch's operators do.
    """

    recompute_cost = 0

    def __init__(
        self,
        x: Value,
        parameters: Parameters,
        dtype: DType,
        bounds: tuple[Scalar, Scalar],
        shifts_first: bool = False,
    ) -> None:
        scales, zero_points = parameters.scales, parameters.zero_points

        def read(parameter: Value, at: Indices) -> Scalar:
            # Choosing them again lets this share a dispatch with the loops that store them.
            element = parameter.definition if isinstance(parameter, Chosen) else parameter.at
            return element(parameters.place(parameter, at))

        def element(at: Indices) -> Scalar:
            inverse = (
                scales.inverse.at(()) if isinstance(scales, UniformScale) else 1 / read(scales, at)
            )
            steps = x.at(at) * inverse
            if zero_points and shifts_first:
                steps += read(zero_points, at)
            code = apply("rint", steps)
            if dtype.size > 2:
                code = apply("fmin", apply("fmax", code, -BEYOND_INT32), BEYOND_INT32)
                code = sc.convert(code, DType.int64)
            if zero_points and not shifts_first:
                code += read(zero_points, at)
            at_least, at_most = ("fmax", "fmin") if code.dtype.is_float else ("maximum", "minimum")
            return apply(at_most, apply(at_least, code, bounds[0]), bounds[1])

        super().__init__(x.shape, dtype, element, keep=True)
