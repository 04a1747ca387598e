"""`fused_quant::bmm`: dequantize, multiply and quantize in one operator.

Its signature is that of ExecuTorch's operator of the same name. The kernel here serves the CPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

STORAGE_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class _Side:
    """One tensor's arguments."""

    name: str
    shape: tuple[int, ...]
    scale: Tensor | None
    zero_point: Tensor | None

    def check(self, storage: torch.dtype) -> None:
        name, scale, zero_point = self.name, self.scale, self.zero_point
        if scale is None and zero_point is None:
            return
        if scale is None or zero_point is None or scale.shape != zero_point.shape:
            raise ValueError(f"{name}_scale and {name}_zero_point must have one shape, or be None")
        if (scale.dtype, zero_point.dtype) != (torch.float32, torch.int64):
            raise ValueError(f"{name}_scale must be float32, and {name}_zero_point int64")
        if storage not in STORAGE_TYPES:
            raise ValueError(f"{name} must be uint8, int8, int16 or int32, not {storage}")
        sizes = zip(self.shape, scale.shape, strict=False)
        if scale.numel() != 1 and (scale.dim() != 3 or any(n == 0 or m % n for m, n in sizes)):
            raise ValueError(
                f"{name}_scale is {list(scale.shape)}, which does not tile {list(self.shape)}"
            )

    def spread(self, parameter: Tensor | None) -> Tensor:
        """Broadcasts to the tensor's shape."""
        assert parameter is not None
        if parameter.numel() == 1:
            return parameter.reshape(1, 1, 1)
        for axis, size in enumerate(self.shape):
            if parameter.shape[axis] != 1:
                parameter = parameter.repeat_interleave(size // parameter.shape[axis], axis)
        return parameter

    def factored(self, x: Tensor, depth_axis: int) -> tuple[Tensor, Tensor]:
        """The operand in float64, which adds 8-bit products exactly, less a factor for later."""
        if self.scale is None:
            return x.double(), torch.ones(())
        centered = (x - self.spread(self.zero_point)).double()
        scale = self.spread(self.scale)
        return (
            (centered, scale)
            if scale.shape[depth_axis] == 1
            else (centered * scale, torch.ones(()))
        )


@torch.library.custom_op("fused_quant::bmm", mutates_args=(), device_types="cpu")
def bmm(
    inp: Tensor,
    other: Tensor,
    inp_scale: Tensor | None,
    inp_zero_point: Tensor | None,
    inp_dtype: torch.dtype,
    inp_quant_min: int,
    inp_quant_max: int,
    other_scale: Tensor | None,
    other_zero_point: Tensor | None,
    other_dtype: torch.dtype,
    other_quant_min: int,
    other_quant_max: int,
    out_scale: Tensor | None,
    out_zero_point: Tensor | None,
    out_dtype: torch.dtype,
    out_quant_min: int,
    out_quant_max: int,
) -> Tensor:
    """[B, M, K] times [B, K, N], where a batch of 1 is broadcast.

    A tensor with no scale and zero point is float. A scale has one element, or rank 3 with an
    element for each block. An operand's dtype is the one it dequantizes to, and the result's is
    its storage.
    """
    result = _empty_result(
        *(inp, other, inp_scale, inp_zero_point, inp_dtype, inp_quant_min, inp_quant_max),
        *(other_scale, other_zero_point, other_dtype, other_quant_min, other_quant_max),
        *(out_scale, out_zero_point, out_dtype, out_quant_min, out_quant_max),
    )
    left, left_scale = _Side("inp", inp.shape, inp_scale, inp_zero_point).factored(inp, 2)
    right, right_scale = _Side("other", other.shape, other_scale, other_zero_point).factored(
        other, 1
    )
    product = (left @ right).float() * (left_scale * right_scale)
    if out_scale is None:
        return result.copy_(product)
    out = _Side("out", result.shape, out_scale, out_zero_point)
    codes = (product * (1 / out.spread(out_scale))).round().double() + out.spread(out_zero_point)
    return result.copy_(codes.nan_to_num(out_quant_min).clamp(out_quant_min, out_quant_max))


@bmm.register_fake
def _empty_result(inp: Tensor, other: Tensor, *arguments: Any) -> Tensor:
    if inp.dim() != 3 or other.dim() != 3 or inp.shape[2] != other.shape[1]:
        raise ValueError(f"{list(inp.shape)} and {list(other.shape)} are not [B,M,K] and [B,K,N]")
    (batch,) = torch.broadcast_shapes(inp.shape[:1], other.shape[:1])
    shape = (batch, inp.shape[1], other.shape[2])

    floats = []
    for name, x, first in (("inp", inp, 0), ("other", other, 5)):
        scale, zero_point, dtype = arguments[first : first + 3]
        _Side(name, x.shape, scale, zero_point).check(x.dtype)
        floats.append(x.dtype if scale is None else dtype)
        if floats[-1] not in FLOAT_TYPES:
            raise ValueError(f"{name} must be float or dequantize to float, not {floats[-1]}")

    scale, zero_point, dtype, lowest, highest = arguments[10:]
    _Side("out", shape, scale, zero_point).check(dtype)
    if scale is None:
        return inp.new_empty(shape, dtype=torch.promote_types(*floats))
    if not torch.iinfo(dtype).min <= lowest <= highest <= torch.iinfo(dtype).max:
        raise ValueError(f"[{lowest}, {highest}] is not a range of {dtype}")
    return inp.new_empty(shape, dtype=dtype)
