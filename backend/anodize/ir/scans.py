"""Values whose elements depend on an order of work, which a map cannot express."""

from collections.abc import Sequence

from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.scalar import Scalar
from anodize.ir.values import InPlace, Value, Write, axes


class Scan(Value):
    """Running totals along the middle axis of `terms`, by a struct of `reduce.metal`."""

    def __init__(self, terms: Value, combine: str, dtype: DType) -> None:
        super().__init__(terms.shape, dtype)
        self.terms = terms
        self.combine = combine

    def sample(self) -> list[Scalar]:
        return [] if 0 in self.shape else [self.terms.at(axes(self.shape))]


class Accumulation(InPlace):
    """`base` with elements combined into it. Several may go to the same place."""

    def __init__(self, base: Value, domain: Sequence[Index], write: Write, combine: str) -> None:
        super().__init__(base, domain, write)
        self.combine = combine
