"""Dequantization. Every affine weight of up to 8 bits becomes the one packed format, `LowBit`."""

from collections.abc import Sequence

import numpy as np
import torch

from anodize import bitstream
from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.templates import CHUNK, SLICE, LowBit
from anodize.ir.values import Constant, Map, Value
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported, constant, tensor_of


def as_words(stream: Value, bits: int, columns: Index) -> Value:
    """Rows of a bit stream in bytes, as 32-bit words padded to whole chunks."""
    rows, length = stream.shape
    words = ix.ceil_divide(columns, CHUNK) * bits
    if isinstance(stream, Constant):
        padding = ix.high(4 * words - length)
        padded = np.pad(stream.data, ((0, 0), (0, padding))) if padding else stream.data
        return Constant(np.ascontiguousarray(padded).view("<u4"), DType.uint32, stream.buffer.file)

    def word(at: Indices) -> Scalar:
        result = sc.literal(0, DType.uint32)
        for byte in range(4):
            part = sc.convert(views.padded_at(stream, (at[0], 4 * at[1] + byte)), DType.uint32)
            result = sc.apply("|", result, sc.apply("<<", part, 8 * byte))
        return result

    return Map((rows, words), DType.uint32, word, keep=False)


def low_bit(
    op: Op,
    stream: Value,
    bits: int,
    group: int,
    columns: Index,
    scales: Value,
    offsets: Value | None,
) -> Value:
    for name, parameter in {"scale": scales, "offset": offsets}.items():
        if isinstance(parameter, Constant) and not tensor_of(parameter).isfinite().all():
            raise ValueError(f"{op.place} has a {name} that is not finite")
    words = as_words(stream, bits, columns)
    weight = LowBit((stream.shape[0], columns), op.dtype, bits, group, words, scales, offsets)
    if group % SLICE == 0 or scales.shape[1] == 1:
        return weight
    return Map(weight.shape, op.dtype, lambda at: weight.definition(at), keep=False)


@lowers("anodize::dequantize", folds=False)
def dequantize(
    op: Op, stream: Value, bits: int, group: int, columns: int, scales: Value, offsets: Value | None
) -> Value:
    return low_bit(op, stream, bits, group, columns, scales, offsets)


@lowers("torchao::dequantize_affine", folds=False)
def dequantize_affine(
    op: Op,
    codes: Value,
    block: Sequence[Index],
    scales: Value,
    zero_points: Value | None,
    storage: torch.dtype,
    lowest: int | None,
    highest: int | None,
    result: torch.dtype | None = None,
) -> Value:
    if any(ix.low(size) < 1 for size in block):
        raise Unsupported("a block may be empty")
    blocks = [size // length for size, length in zip(codes.shape, block, strict=True)]
    operands = (codes, scales, zero_points or scales)
    is_weight = len(block) == 2 and all(isinstance(operand, Constant) for operand in operands)
    if is_weight and block[0] == 1 and codes.dtype.size == 1 and 0 not in codes.shape:
        limits = torch.iinfo(storage)
        lowest = limits.min if lowest is None else lowest
        highest = limits.max if highest is None else highest
        return _packed(op, codes, ix.high(block[1]), scales, zero_points, lowest, highest)

    def parameter(value: Value, at: Indices) -> Scalar:
        place = [index // length for index, length in zip(at, block, strict=True)]
        return value.at(ix.unflatten(ix.flatten(place, blocks), value.shape))

    def element(at: Indices) -> Scalar:
        code = sc.convert(codes.at(at), DType.float32)
        centered = code if zero_points is None else code - parameter(zero_points, at)
        return centered * parameter(scales, at)

    return Map(op.shape, op.dtype, element, keep=False)


def _packed(
    op: Op, codes: Value, group: int, scales: Value, zeros: Value | None, lowest: int, highest: int
) -> Value:
    """`S*(code - zero)` is `S*q + Z` with `q = code - lowest` and `Z = S*(lowest - zero)`."""
    assert isinstance(codes, Constant)
    assert isinstance(scales, Constant)
    rows, columns = codes.data.shape
    file = codes.buffer.file
    # Only the declared range tells the width, but nothing makes the codes keep to it.
    lowest = min(lowest, int(codes.data.min()))
    bits = max(max(highest, int(codes.data.max())) - lowest, 1).bit_length()
    scale = tensor_of(scales).reshape(rows, -1)
    zero = (
        tensor_of(zeros).reshape(rows, -1).float()
        if isinstance(zeros, Constant)
        else torch.zeros(())
    )

    offsets = None
    middle = 2 ** (bits - 1)
    if not zero.any() and int(codes.data.min()) >= -middle and int(codes.data.max()) < middle:
        lowest = -middle
    else:
        exact = scale.float() * (lowest - zero)
        # Rounding Z to bfloat16 would shift whole groups by a good part of a step.
        narrow = exact.half() if scale.dtype is torch.float16 else exact
        offsets = constant(narrow if narrow.isfinite().all() else exact, file)
    unsigned = codes.data.view(np.uint8) - np.uint8(lowest % 256)
    stream = Constant(bitstream.pack(unsigned, bits), DType.uint8, file)
    return low_bit(op, stream, bits, group, columns, constant(scale, file), offsets)
