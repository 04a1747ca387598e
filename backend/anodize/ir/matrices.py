"""A matrix of weights, or a stack of them, as a format and its parts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anodize.heap import release_array
from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.formats import Dense, Format
from anodize.ir.index import Indices
from anodize.ir.reading import Inlined
from anodize.ir.scalar import Scalar
from anodize.ir.values import Buffer, Constant, Map, Region, Source, Value


@dataclass(frozen=True)
class Matrix:
    format: Format
    shape: Indices  # [rows, columns], or [matrices, rows, columns] for a stack
    dtype: DType
    parts: tuple[Value, ...]

    @staticmethod
    def of(value: Value) -> Matrix:
        """How a kernel reads `value`: by its own chunks if it is packed, and else as dense."""
        if isinstance(value, Packed) and value.matrix.format.has_chunks:
            return value.matrix
        return Matrix(Dense(), value.shape, value.dtype, (value,))

    def element(self, at: Indices) -> Scalar:
        return self.format.element(self.parts, at[:-1], at[-1])

    @property
    def merge_key(self) -> Hashable | None:
        """Equal for matrices whose rows `take_rows` can combine. None unless they are constant."""
        if not all(isinstance(part, Constant) for part in self.parts):
            return None
        layout = tuple((part.dtype, part.shape[-1]) for part in self.parts)
        return self.format, self.shape[:-2], self.shape[-1], layout


class Packed(Map):
    """The weights that a packed matrix stands for. Whatever reads one decodes it on the spot."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        super().__init__(matrix.shape, matrix.dtype, matrix.element, keep=False)


def take_rows(matrices: Sequence[Matrix], order: np.ndarray) -> Matrix:
    """Puts matrices with one `merge_key` end to end, and takes the rows in `order`."""
    first = matrices[0]
    assert first.merge_key is not None
    assert all(matrix.merge_key == first.merge_key for matrix in matrices)
    parts = zip(*(matrix.parts for matrix in matrices), strict=True)
    taken = tuple(_TakenRows([part.buffer for part in alike], alike[0], order) for alike in parts)
    return replace(first, shape=(*first.shape[:-2], len(order), first.shape[-1]), parts=taken)


class RowsBuffer(Buffer):
    """Rows of other buffers. They are copied only when the data is wanted, after planning."""

    def __init__(self, sources: Sequence[Buffer], order: np.ndarray, count: ix.Index) -> None:
        self.region, self.dtype, self.file = Region.Weight, sources[0].dtype, sources[0].file
        self.count = count
        self.sources = sources
        self.order = order

    @cached_property
    def data(self) -> np.ndarray:  # type: ignore[override]
        arrays = [source.data for source in self.sources if source.data is not None]
        joined = np.concatenate(arrays, axis=-2) if len(arrays) > 1 else arrays[0]
        taken = joined.take(self.order, axis=-2)
        for array in arrays:
            release_array(array)
        return taken


class _TakenRows(Constant):
    def __init__(self, sources: Sequence[Buffer], like: Value, order: np.ndarray) -> None:
        shape = (*like.shape[:-2], len(order), like.shape[-1])
        Source.__init__(self, shape, RowsBuffer(sources, order, ix.product(shape)))

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        assert self.buffer.data is not None
        return self.buffer.data

    def at(self, indices: Sequence[ix.Index]) -> Scalar:
        return sc.Load(self, tuple(indices))


def expanded_by(value: Value, inlined: Inlined) -> list[Packed]:
    """The packed matrices that the kernel of a stored value decodes whole, weight by weight.

    That is a slow path. Reading by chunks, as a matmul does, is not, and nor is looking up rows.
    """
    found = []
    for load in sc.loads_in(value.sample(), inlined):
        if isinstance(load.value, Packed) and not any(sc.lookups_in(load.indices[-2:-1])):
            visited = ix.product(v.extent for v in ix.variables_of(*load.indices[-2:]))
            if ix.low(visited) >= ix.low(ix.product(load.value.shape[-2:])):
                found.append(load.value)
    return list(dict.fromkeys(found))
