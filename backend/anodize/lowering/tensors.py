"""PyTorch's types and tensors as the IR's, and back."""

import torch

from anodize.ir.dtypes import DType
from anodize.ir.values import Constant

_TORCH_TYPES = {
    dtype: torch.bool if dtype is DType.boolean else getattr(torch, dtype.name) for dtype in DType
}
_IR_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items() if ours is not DType.uint32}


class Unsupported(Exception):  # noqa: N818
    """Why a node has to stay outside the delegate."""


def is_supported(dtype: torch.dtype) -> bool:
    return dtype in _IR_TYPES


def dtype_of(dtype: torch.dtype) -> DType:
    if not is_supported(dtype):
        raise Unsupported(f"Metal kernels have no {str(dtype).removeprefix('torch.')}")
    return _IR_TYPES[dtype]


def torch_type(dtype: DType) -> torch.dtype:
    return _TORCH_TYPES[dtype]


def constant(tensor: torch.Tensor, file: str | None = None) -> Constant:
    """Shares the tensor's memory."""
    dtype = dtype_of(tensor.dtype)
    plain = tensor.detach().cpu()
    bits = plain.view(torch.uint16) if dtype is DType.bfloat16 else plain
    return Constant(bits.numpy(), dtype, file)


def tensor_of(value: Constant) -> torch.Tensor:
    return torch.from_numpy(value.data).view(_TORCH_TYPES[value.dtype])
