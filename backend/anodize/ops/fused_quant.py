"""`fused_quant::bmm`: dequantize, multiply and quantize, with ExecuTorch's signature for it.

[B, M, K] times [B, K, N], where a batch of 1 is broadcast. A tensor with no scale and zero point is
float. A scale has one element, or 3 dimensions and an element for each block. An operand's dtype is
the one that it dequantizes to, and the result's is its storage.
"""

from typing import Any

import torch
from torch import Tensor

from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.lowering.tensors import torch_type
from anodize.ops import registration
from anodize.ops.arguments import TorchArguments
from anodize.ops.fused_quant_family import BMM, result_shape, result_type

_PARAMETERS = "Tensor inp, Tensor other, " + ", ".join(
    f"Tensor? {x}_scale, Tensor? {x}_zero_point, ScalarType {x}_dtype, "
    f"SymInt {x}_quant_min, SymInt {x}_quant_max"
    for x in ("inp", "other", "out")
)
_TYPES: dict[Index, torch.dtype] = {dtype.scalar_type: torch_type(dtype) for dtype in DType}


def _empty_result(*arguments: Any) -> Tensor:
    call = TorchArguments(BMM.family, arguments)
    inp: Tensor = arguments[0]
    return inp.new_empty(result_shape(call), dtype=_TYPES[result_type(call)])


def _on_cpu(inp: Tensor, other: Tensor, *arguments: Any) -> Tensor:
    result = _empty_result(inp, other, *arguments)
    left, left_scale = _factored(inp, *arguments[:2], depth_axis=2)
    right, right_scale = _factored(other, *arguments[5:7], depth_axis=1)
    product = (left @ right).float() * (left_scale * right_scale)
    scale, zero_point, _, lowest, highest = arguments[10:]
    if scale is None:
        return result.copy_(product)
    steps = (product * (1 / _spread(scale, result))).round().double()
    codes = steps + _spread(zero_point, result)
    return result.copy_(codes.nan_to_num(lowest).clamp(lowest, highest))


def _factored(x: Tensor, scale: Any, zero_point: Any, *, depth_axis: int) -> tuple[Tensor, Tensor]:
    """The operand in float64, which adds 8-bit products exactly, and a factor for afterwards."""
    if scale is None:
        return x.double(), torch.ones(())
    centered = (x - _spread(zero_point, x)).double()
    scale = _spread(scale, x)
    if scale.shape[depth_axis] == 1:
        return centered, scale
    return centered * scale, torch.ones(())


def _spread(parameter: Tensor, x: Tensor) -> Tensor:
    """In a shape that broadcasts to that of `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(1, 1, 1)
    for axis, (size, count) in enumerate(zip(x.shape, parameter.shape, strict=True)):
        if count > 1:
            parameter = parameter.repeat_interleave(size // count, axis)
    return parameter


def _autocast(dtype: torch.dtype, inp: Tensor, other: Tensor, *arguments: Any) -> Tensor:
    """As for `bmm`, both operands take the lower precision. Scales keep theirs."""
    operands = (x.to(dtype) if x.is_floating_point() else x for x in (inp, other))
    lowered = (dtype if position in (2, 7) else x for position, x in enumerate(arguments))
    return torch.ops.fused_quant.bmm(*operands, *lowered)


registration.define_operator(BMM, _PARAMETERS, _on_cpu)
registration.define_fake(BMM, _empty_result)
registration.define_autocast(BMM, _autocast)
