"""PyTorch's arguments as a family sees them."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch

from anodize.ir.dtypes import DType
from anodize.lowering.tensors import torch_type
from anodize.ops.family import ABSENT, MAX_RANK, Family, Operand

_TYPE_NUMBERS = {torch_type(dtype): dtype.scalar_type for dtype in DType}
_OTHER_TYPE = -2
_PADDING = (1,) * MAX_RANK


def describe(value: Any) -> tuple[Any, ...]:
    """The fields of an `Operand`, in a row."""
    if isinstance(value, torch.Tensor):
        sizes = (*value.shape, *_PADDING)[:MAX_RANK]
        return (_TYPE_NUMBERS.get(value.dtype, _OTHER_TYPE), value.dim(), *sizes)
    if isinstance(value, torch.dtype):
        value = _TYPE_NUMBERS.get(value, _OTHER_TYPE)
    return (ABSENT if value is None else value, 0, *_PADDING)


def refuse(message: str, *values: Any) -> NoReturn:
    """With the class of error that PyTorch's own kernels raise."""
    raise RuntimeError(message.format(*values))


def check_devices(family: Family, arguments: Sequence[Any]) -> None:
    pairs = zip(family.parameters, arguments, strict=True)
    (first, device), *others = [(n, x.device) for n, x in pairs if isinstance(x, torch.Tensor)]
    for name, other in others:
        if other != device:
            refuse("{} must be on the device of {}, {}, not {}", name, first, device, other)


class TorchArguments:
    """Lets a family's check run on real or fake tensors."""

    def __init__(self, family: Family, arguments: Sequence[Any]) -> None:
        self._fields = dict(zip(family.parameters, map(describe, arguments), strict=True))

    def operand(self, name: str) -> Operand:
        number, rank, *shape = self._fields[name]
        return Operand(number, rank, shape)

    def require(self, actual: Any, allowed: Iterable[Any], message: str, *values: Any) -> None:
        if not any(actual == option for option in allowed):
            refuse(message, *values)
