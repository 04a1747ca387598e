"""Runs a model in float32 while its matrices stay in the checkpoint's type.

A float32 copy would triple the memory, and 16-bit products are very slow on most processors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from anodize.llm.memory import release_pages, row_slices
from anodize.llm.precision import PRODUCTS
from anodize.ops.experts import EXPERT_LINEAR, by_expert

_HAS_BFLOAT16_PRODUCTS = torch.cpu.get_capabilities().get("avx512_bf16", False)


class Float32Math(TorchFunctionMode):
    """Widens each weight a slice at a time. Subclasses watch the products go by.

    With `keep_bfloat16`, a model that was made for bfloat16 has its activations in that type, which
    halves them. Its products are still widened, unless the processor has instructions for them.
    """

    def __init__(self, keep_bfloat16: bool = False) -> None:
        super().__init__()
        self.keep_bfloat16 = keep_bfloat16
        self._widener = _Widener()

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
        if func is Tensor.matmul and _is_transposed_weight(args[1]):
            return self.linear(args[0], args[1]._base)
        if func is Tensor.matmul and _is_experts_matrix(args[1]):
            return self.linear(args[0], args[1].T)
        if func is EXPERT_LINEAR:
            return self.expert_linear(*args)
        if func is functional.embedding:
            return self.embedding(*args[:2])
        if func is functional.layer_norm:
            kwargs = {name: _like(args[0], value) for name, value in kwargs.items()}
        if func in PRODUCTS:
            given = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
            if len(given) > 1:
                args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **kwargs)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = _WideProduct.apply(self._activation(input), weight.detach(), self._widener)
        return output if bias is None else output + bias

    def expert_linear(self, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
        return by_expert(partial(self.expert_product, weight), x, weight, *others)

    def expert_product(self, stack: Tensor, expert: int, rows: Tensor, tokens: Tensor) -> Tensor:
        return _WideProduct.apply(self._activation(rows), stack.detach()[expert], self._widener)

    def embedding(self, indices: Tensor, weight: Tensor) -> Tensor:
        output = functional.embedding(indices, weight.detach())
        release_pages(weight)
        return self._activation(output)

    def _activation(self, values: Tensor) -> Tensor:
        return values if self.keep_bfloat16 and values.dtype == torch.bfloat16 else values.float()


class Unrounded(TorchFunctionMode):
    """Leaves in float32 an activation that a model's code would cast to its weights' type."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.to, Tensor.type_as) and args[0].dtype is torch.float32:
            return args[0] if result.dtype in (torch.float16, torch.bfloat16) else result
        return result


class _Widener:
    """Widens slices into one buffer. Fresh ones would leave the heap in pieces, all resident."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.float32, device="cpu")

    def __call__(self, rows: Tensor, like: Tensor) -> Tensor:
        """The result lasts until the next call."""
        is_widened = like.is_cpu and like.dtype is torch.float32 and rows.dtype is not like.dtype
        if not is_widened or type(rows) is not Tensor:
            return rows.to(like)
        if len(self._buffer) < rows.numel():
            self._buffer = like.new_empty(rows.numel())
        return self._buffer[: rows.numel()].view(rows.shape).copy_(rows)


class _WideProduct(torch.autograd.Function):
    """`input @ weight.T`. Autograd's own would keep each widened slice for the backward pass."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, widen: _Widener) -> Tensor:
        context.weight, context.widen = weight, widen
        flat = _operand(input.flatten(0, -2))
        output = input.new_empty(*input.shape[:-1], len(weight))
        for part, rows in row_slices(weight):
            output.flatten(0, -2)[:, part] = flat @ widen(rows, flat).T
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = _operand(*gradients)
        total = torch.zeros(*gradient.shape[:-1], context.weight.shape[1], device=gradient.device)
        for part, rows in row_slices(context.weight):
            total += gradient[..., part] @ context.widen(rows, gradient)
        return total, None, None


def _is_transposed_weight(matrix: Tensor) -> bool:
    """Some linear layers are written as `input @ weight.T`."""
    weight = matrix._base
    return isinstance(weight, nn.Parameter) and weight.dim() == 2 and weight.T.is_set_to(matrix)


def _is_experts_matrix(matrix: Tensor) -> bool:
    """Some experts are written as `input @ stack[expert]`."""
    return matrix.dim() == 2 and matrix._base is not None and matrix._base.dim() == 3


def _operand(values: Tensor) -> Tensor:
    return values if _HAS_BFLOAT16_PRODUCTS or values.is_cuda else values.float()


def _like(input: Tensor, value: Any) -> Any:
    return value.to(input.dtype) if isinstance(value, Tensor) else value
