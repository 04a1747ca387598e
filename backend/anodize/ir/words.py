"""A low-bit weight's bytes, as the 32-bit words that kernels load."""

from dataclasses import replace

import numpy as np

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.templates import CHUNK
from anodize.ir.values import Constant, Map, Region, Source, Value


def as_words(stream: Value, bits: int, columns: Index) -> Value:
    """Rows of a bit stream in bytes, as 32-bit words padded to whole chunks."""
    rows, length = stream.shape
    words = ix.ceil_divide(columns, CHUNK) * bits
    if isinstance(stream, Constant):
        padding = ix.high(4 * words - length)
        padded = np.pad(stream.data, ((0, 0), (0, padding))) if padding else stream.data
        return Constant(np.ascontiguousarray(padded).view("<u4"), DType.uint32, stream.buffer.file)
    # Nothing writes an input, so it is safe to bind under a second type.
    if isinstance(stream, Source) and stream.buffer.region is Region.Input and length == 4 * words:
        return Source((rows, words), replace(stream.buffer, dtype=DType.uint32, count=rows * words))

    def word(at: Indices) -> Scalar:
        result = sc.literal(0, DType.uint32)
        for byte in range(4):
            part = sc.convert(views.padded_at(stream, (at[0], 4 * at[1] + byte)), DType.uint32)
            result = sc.apply("|", result, sc.apply("<<", part, 8 * byte))
        return result

    return Map((rows, words), DType.uint32, word, keep=False)
