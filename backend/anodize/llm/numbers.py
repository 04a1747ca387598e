"""Writes in float32 what a model computes in types that Metal lacks.

    a complex tensor, as in RoPE     ->  its real and imaginary parts
    float64, as in RoPE's angles     ->  float32
    a cast to an 8-bit float         ->  the same rounding, by arithmetic

The checks before an export compare the result with the model's own code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anodize.errors import InputError

# What a number past the largest becomes, for each type that a model may round to.
_IS_SATURATING = {torch.float8_e4m3fn: True, torch.float8_e5m2: False}


def metal_numbers(_: nn.Module) -> TorchFunctionMode:
    return _MetalNumbers()


class _MetalNumbers(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.polar:
            length, angle = args
            return _Complex(length * angle.cos(), length * angle.sin())
        if func is torch.view_as_complex:
            return _Complex(args[0][..., 0], args[0][..., 1])
        if func is Tensor.double:
            return args[0].float()
        if func is Tensor.to and isinstance(args[-1], torch.dtype) and args[-1] in _IS_SATURATING:
            return _rounded(args[0].float(), args[-1])
        keywords = {name: _narrowed(value) for name, value in (kwargs or {}).items()}
        return func(*map(_narrowed, args), **keywords)


def _narrowed(argument: Any) -> Any:
    return torch.float32 if argument is torch.float64 else argument


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Next to a power of two the logarithm may be off, but either step then gives that power."""
    limits = torch.finfo(dtype)
    step = 2.0 ** x.abs().clamp(limits.tiny, limits.max).log2().floor() * limits.eps
    rounded: Tensor = (x / step).round() * step
    if _IS_SATURATING[dtype]:
        return rounded.clamp(limits.min, limits.max)
    return torch.where(rounded.abs() > limits.max, rounded * torch.inf, rounded)


@dataclass(frozen=True)
class _Complex:
    """Stands in for a complex tensor, with the operators that a rotation needs."""

    real: Tensor
    imag: Tensor

    def __mul__(self, other: "_Complex | Tensor | float") -> "_Complex":
        if not isinstance(other, _Complex):
            return self._on_both(lambda part: part * other)
        return _Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def __getitem__(self, index: Any) -> "_Complex":
        return self._on_both(lambda part: part[index])

    def unsqueeze(self, axis: int) -> "_Complex":
        return self._on_both(lambda part: part.unsqueeze(axis))

    def to(self, device: torch.device) -> "_Complex":
        return self._on_both(lambda part: part.to(device=device))

    @property
    def device(self) -> torch.device:
        return self.real.device

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        if func is not torch.view_as_real:
            raise InputError(f"it applies {func.__name__} to complex numbers, which Metal lacks")
        return torch.stack([args[0].real, args[0].imag], -1)

    def _on_both(self, function: Callable[[Tensor], Tensor]) -> "_Complex":
        return _Complex(function(self.real), function(self.imag))
