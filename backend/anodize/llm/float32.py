"""Runs a model in float32 while its matrices stay in the checkpoint's type.

A float32 copy would triple the memory, and 16-bit products are very slow on most processors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ELEMENTS_AT_ONCE = 1 << 20


class Float32Math(TorchFunctionMode):
    """Widens each weight a slice at a time. Subclasses watch `linear` and `embedding` go by."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self.linear(*args, **kwargs)
        if func is functional.embedding:
            return self.embedding(*args[:2])
        if func is functional.layer_norm:
            kwargs = {name: _widen(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = _WideProduct.apply(input, weight.detach())
        return output if bias is None else output + bias

    def embedding(self, indices: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(indices, weight.detach()).float()


class _WideProduct(torch.autograd.Function):
    """`input @ weight.T`. Autograd's own would keep each widened slice for the backward pass."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        output = input.new_empty(*input.shape[:-1], weight.shape[0], dtype=torch.float32)
        rows = input.flatten(0, -2).float()
        for part in _slices(weight):
            torch.mm(rows, weight[part].float().T, out=output.flatten(0, -2)[:, part])
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        weight = context.weight
        total = gradient.new_zeros(*gradient.shape[:-1], weight.shape[1])
        for part in _slices(weight):
            total += gradient[..., part] @ weight[part].float()
        return total, None


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // weight.shape[1])
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
