"""`anodize::decode`: a packed weight of a `Coded` format, as the float matrix that it stands for.

As with `anodize::dequantize`, the delegate never builds that matrix. The kernel here serves eager
PyTorch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from anodize import bitstream
from anodize.ir.coded import E1M2_SIZES, Coded, Levels, Scales
from anodize.ir.formats import LowBit
from anodize.levels import table_of


@torch.library.custom_op("anodize::decode", mutates_args=(), device_types="cpu")
def decode(parts: Sequence[Tensor], format: str, columns: int, dtype: torch.dtype) -> Tensor:
    """`format` is a `Coded`'s text. The codes are uint8, as `bitstream.pack` writes them."""
    check_parts(Coded.parse(format), parts, columns)
    return weights_of(Coded.parse(format), parts, columns).to(dtype).contiguous()


@decode.register_fake
def _(parts: Sequence[Tensor], format: str, columns: int, dtype: torch.dtype) -> Tensor:
    check_parts(Coded.parse(format), parts, columns)
    return parts[0].new_empty(*parts[0].shape[:-1], columns, dtype=dtype)


def check_parts(format: LowBit, parts: Sequence[Tensor], columns: int) -> None:
    layout = [
        (length, dtype.name if dtype else "float")
        for length, dtype in format.parameter_parts(columns)
    ]
    layout.insert(0, (bitstream.row_bytes(columns, format.bits), "uint8"))
    if len(parts) != len(layout):
        raise ValueError(f"the format has {len(layout)} parts, not {len(parts)}")
    for name, part, (length, kind) in zip(format.part_names, parts, layout, strict=False):
        shape = [*parts[0].shape[:-1], length]
        found = "float" if part.is_floating_point() else str(part.dtype).removeprefix("torch.")
        if (found, list(part.shape)) != (kind, shape):
            raise ValueError(f"{name} must be {kind} {shape}, not {found} {list(part.shape)}")


def weights_of(format: LowBit, parts: Sequence[Tensor], columns: int) -> Tensor:
    """In float32, for a format of either class."""
    codes = torch.from_numpy(bitstream.unpack(parts[0].numpy(), format.bits, columns))
    if padding := -columns % format.group:
        codes = functional.pad(codes, (0, padding))
    if isinstance(format, Coded) and format.levels is not Levels.EVEN:
        levels = _looked_up(table_of(format.levels), codes)
    else:
        levels = (
            codes.float().sub_(2 ** (format.bits - 1)) if format.is_symmetric else codes.float()
        )
    scales, *offsets = parameters_of(format, parts, columns)
    grouped = levels.unflatten(-1, (-1, format.group)).mul_(scales[..., None])
    for offset in offsets:
        grouped.add_(offset[..., None])
    return levels[..., :columns]


def parameters_of(format: LowBit, parts: Sequence[Tensor], columns: int) -> list[Tensor]:
    """S for each group, in float32, and Z unless the codes are symmetric."""
    if not isinstance(format, Coded):
        return [part.float() for part in parts[1:]]
    stored, sides = parts[1], 1 if format.is_symmetric else 2
    match format.scales:
        case Scales.FLOAT | Scales.BYTES:
            numbers = [stored[..., side::sides].float() for side in range(sides)]
        case Scales.ZERO_POINTS:
            numbers = [stored.float(), -stored.float() * parts[2]]
        case Scales.NIBBLES:
            numbers = [(stored & 15).float(), (stored >> 4).float()]
        case Scales.E1M2:
            nibbles = torch.stack([stored & 15, stored >> 4], dim=-1).flatten(-2)
            sizes = torch.tensor(E1M2_SIZES)
            numbers = [
                _looked_up(torch.cat([sizes, -sizes]), nibbles[..., : format.groups(columns)])
            ]
        case Scales.E8M0:
            numbers = [(stored.int() << 23).view(torch.float32)]
        case Scales.E4M3:
            numbers = [_looked_up(table_of(Levels.E4M3), stored)]
    if not format.block:
        return numbers
    blocks = torch.arange(numbers[0].shape[-1]) // (format.block // format.group)
    return [each * parts[2][..., sides * blocks + side] for side, each in enumerate(numbers)]


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)
