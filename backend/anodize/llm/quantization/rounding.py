"""Plain rounding, and the parts that every kind of rounding needs.

A grid is the scale and the offset of each group, as two float32 [rows, groups]. A symmetric format
stores no offsets, but its grid has them all the same.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from anodize import bitstream
from anodize.ir.coded import E1M2_SIZES, Coded, Scales
from anodize.ir.formats import LowBit
from anodize.llm.memory import row_slices
from anodize.llm.weights import PackedWeight

_LARGEST_BYTE = 127
# A row's factors are chosen before its grid is final, so they leave it room to grow.
_HEADROOM = 1.04
_SIZES = torch.tensor(E1M2_SIZES)
_NIBBLES_TRIED = 4


def has_nibbles(format: LowBit) -> bool:
    return isinstance(format, Coded) and format.scales is Scales.E1M2


@dataclass(frozen=True)
class Storage:
    """Which scales and offsets a format can hold for some rows.

    They are floats, or else bytes or nibbles times a factor.
    """

    format: LowBit
    dtype: torch.dtype
    factors: list[Tensor]  # for the scales and for the offsets, each [rows, 1]

    @staticmethod
    def around(scales: Tensor, offsets: Tensor, format: LowBit, dtype: torch.dtype) -> "Storage":
        if not isinstance(format, Coded):
            return Storage(format, dtype, [])
        # A factor may be subnormal, where rounding it down would leave the largest byte far short.
        least = torch.finfo(dtype).smallest_normal * (
            torch.finfo(dtype).eps if dtype is torch.half else 1
        )
        # With nibbles, a row's greatest weight is exact. An outsized one often matters most.
        share = 1 / E1M2_SIZES[-1] if has_nibbles(format) else _HEADROOM / _LARGEST_BYTE
        largest = (x.abs().amax(1, keepdim=True) for x in (scales, offsets))
        return Storage(format, dtype, [(x * share + least).to(dtype).float() for x in largest])

    def nearest(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Nibbles are far apart, so of those it is the nearest that still reaches every weight."""
        if has_nibbles(self.format):
            return self._grid_of(self._places(scales), scales)
        stored = self._stored(scales, offsets)
        held = [
            x * self.factors[side] if self.factors else x.float() for side, x in enumerate(stored)
        ]
        return held[0], centred(held[0], self.format) if self.format.is_symmetric else held[1]

    def neighbours(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """For nibbles: the grids that are worth trying, along a new first axis."""
        # The fewer the levels, the more it pays to give up outliers for finer steps.
        widest = self._places(scales) + (self.format.bits > 3)
        below = torch.arange(_NIBBLES_TRIED, device=scales.device)[:, None, None]
        return self._grid_of(widest.clamp_(_NIBBLES_TRIED - 1, len(_SIZES) - 1) - below, scales)

    def parts(self, scales: Tensor, offsets: Tensor) -> list[Tensor]:
        if has_nibbles(self.format):
            nibbles = self._places(scales) + len(_SIZES) * scales.signbit()
            pairs = functional.pad(nibbles, (0, nibbles.shape[1] % 2)).unflatten(1, (-1, 2))
            return [(pairs[..., 0] + 16 * pairs[..., 1]).byte(), self.factors[0].to(self.dtype)]
        stored = self._stored(scales, offsets)
        if not self.factors:
            return stored
        factors = torch.cat(self.factors[: len(stored)], dim=1)
        return [torch.stack(stored, dim=2).flatten(1).to(torch.int8), factors.to(self.dtype)]

    def _stored(self, scales: Tensor, offsets: Tensor) -> list[Tensor]:
        grid = [scales] if self.format.is_symmetric else [scales, offsets]
        if not self.factors:
            return [x.to(self.dtype) for x in grid]
        stored = [(x / factor).round_() for x, factor in zip(grid, self.factors, strict=False)]
        # A group that is far smaller than its row's largest keeps some scale.
        stored[0] = torch.where(stored[0] == 0, scales.sign(), stored[0])
        return [x.clamp_(-_LARGEST_BYTE, _LARGEST_BYTE) for x in stored]

    def _places(self, scales: Tensor) -> Tensor:
        """In `_SIZES`. The margin keeps a scale that is already one of them in its place."""
        sizes = (scales / self.factors[0]).abs_().mul_(1 - 1e-5).contiguous()
        return torch.bucketize(sizes, _SIZES[:-1].to(sizes.device))

    def _grid_of(self, places: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        scales = _SIZES.to(places.device)[places].mul_(self.factors[0]).copysign_(signs)
        return scales, centred(scales, self.format)


def round_to_nearest(weight: Tensor, format: LowBit, dtype: torch.dtype) -> PackedWeight:
    """Plain rounding, on a grid from each group's least weight to its greatest."""

    def round_rows(rows: Tensor) -> list[Tensor]:
        groups = rows.unflatten(1, (-1, format.group))
        grid = spanning(groups.amin(-1), groups.amax(-1), format)
        storage = Storage.around(*grid, format, dtype)
        scales, offsets = storage.nearest(*grid)
        codes = nearest_codes(groups, scales[..., None], offsets[..., None], format.bits)
        return [codes.flatten(1), *storage.parts(scales, offsets)]

    return pack_rows(weight, format, round_rows)


def spanning(lowest: Tensor, highest: Tensor, format: LowBit) -> tuple[Tensor, Tensor]:
    """The finest grid that reaches both ends of each group."""
    if not format.is_symmetric:
        return (highest - lowest) / (2**format.bits - 1), lowest
    # There is one more level below zero than above. The scale's sign gives it to the longer side.
    half = 2 ** (format.bits - 1)
    longer, shorter = torch.maximum(-lowest, highest), torch.minimum(-lowest, highest)
    scales = torch.maximum(longer / half, shorter / (half - 1)).copysign(-lowest - highest)
    return scales, centred(scales, format)


def centred(scales: Tensor, format: LowBit) -> Tensor:
    """The offsets that a symmetric format implies."""
    return scales * -(2 ** (format.bits - 1))


def inverse(scales: Tensor) -> Tensor:
    """A constant group has a scale of zero, and its offset alone is exact."""
    return scales.reciprocal().nan_to_num_(0, 0, 0)


def nearest_codes(values: Tensor, scales: Tensor, offsets: Tensor, bits: int) -> Tensor:
    return (values - offsets).mul_(inverse(scales)).round_().clamp_(0, 2**bits - 1)


def pack_rows(
    weight: Tensor, format: LowBit, round_rows: Callable[[Tensor], list[Tensor]]
) -> PackedWeight:
    """`round_rows` gives the codes and the other parts of each run of float32 rows."""
    parts: list[Tensor] = []
    for part, values in row_slices(weight):
        codes, *others = round_rows(values.float())
        pieces = [
            torch.from_numpy(bitstream.pack(codes.byte().cpu().numpy(), format.bits)),
            *others,
        ]
        parts = parts or [x.new_empty(len(weight), x.shape[1], device="cpu") for x in pieces]
        for whole, piece in zip(parts, pieces, strict=True):
            whole[part] = piece
    return PackedWeight(format, *parts, columns=weight.shape[1])
