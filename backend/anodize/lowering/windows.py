"""The sliding window that convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass

from anodize.ir import index as ix
from anodize.ir.index import Index, Indices


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    size: Indices
    stride: Indices
    padding: Indices
    dilation: Indices

    @staticmethod
    def of(rank: int, *fields: Sequence[Index]) -> "Window":
        """From ATen's arguments, where one number stands for all axes."""
        return Window(*(tuple(field) * (rank // len(field)) for field in fields))

    @property
    def taps(self) -> Index:
        return ix.product(self.size)

    def place(self, at: Sequence[Index], tap: Index) -> Indices:
        """Where in the input a tap of the window at `at` lies. It may be in the padding."""
        offsets = ix.unflatten(tap, self.size)
        return tuple(
            at[axis] * self.stride[axis] + offset * self.dilation[axis] - self.padding[axis]
            for axis, offset in enumerate(offsets)
        )
