"""A model's weight matrices: finding them, and swapping them for packed ones in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from anodize.ir.coded import Coded
from anodize.ir.formats import LowBit
from anodize.llm.experts import stacks
from anodize.ops.decode import decode
from anodize.ops.dequantize import dequantize


class PackedWeight(nn.Module):
    """The parts of a packed matrix or stack, which an exported graph keeps as they are.

    By default a row is as many columns as its codes can hold in whole groups, and the weights have
    the type of the first float part.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor

    def __init__(
        self,
        format: LowBit,
        *parts: Tensor,
        columns: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.format = format
        held = 8 * parts[0].shape[-1] // format.bits
        self.columns = columns or min(held - held % format.group, parts[1].shape[-1] * format.group)
        self._dtype = dtype
        self.names = format.part_names[: len(parts)]
        for name, part in zip(self.names, parts, strict=True):
            self.register_buffer(name, part)

    @property
    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or next(part.dtype for part in self.parts if part.is_floating_point())

    def with_parts(self, parts: Iterable[Tensor]) -> "PackedWeight":
        return PackedWeight(self.format, *parts, columns=self.columns, dtype=self._dtype)

    def forward(self) -> Tensor:
        if isinstance(self.format, Coded):
            return decode(self.parts, self.format.text, self.columns, self.dtype)
        sizes = (self.format.bits, self.format.group, self.columns)
        offsets = None if self.format.is_symmetric else self.offsets
        return dequantize(self.codes, *sizes, self.scales, offsets, self._dtype)


@dataclass(eq=False)
class Matrix:
    """One [rows, columns] weight, and the linear and embedding layers that share it."""

    name: str
    layers: list[nn.Module]
    rows: int
    columns: int

    @property
    def weight(self) -> Tensor:
        return self.layers[0].weight  # type: ignore[return-value]

    @property
    def is_packed(self) -> bool:
        return isinstance(self.layers[0], _ReadsPackedWeight)

    def size(self, format: LowBit, dtype: torch.dtype) -> int:
        return self.rows * format.row_bytes(self.columns, dtype.itemsize)

    def replace(self, packed: PackedWeight) -> None:
        """Frees the float weight. Each layer keeps its own `forward`, which may scale or shift."""
        for layer in self.layers:
            if not isinstance(layer, _ReadsPackedWeight):
                del layer.weight
                layer.__class__ = type(type(layer).__name__, (_ReadsPackedWeight, type(layer)), {})
            # Kept from nn.Module's registry, or a tied weight would be exported under two names.
            layer.__dict__["packed"] = packed
        self.layers[0].register_module("quantized", packed)


@dataclass(eq=False)
class Stack(Matrix):
    """The matrices of a mixture's experts. They have one format, and count as one tall matrix."""

    attribute: str
    experts: int

    @property
    def stack(self) -> Tensor:
        """[experts, rows of each, columns]."""
        (layer,) = self.layers
        stored: Tensor = getattr(layer, self.attribute)
        return stored.mT if layer.is_transposed else stored

    @property
    def weight(self) -> Tensor:
        return self.stack.flatten(0, 1)

    @property
    def is_packed(self) -> bool:
        return self.attribute not in self.layers[0]._parameters

    def replace(self, packed: PackedWeight) -> None:
        (layer,) = self.layers
        name = f"quantized_{self.attribute}"

        def read(module: nn.Module) -> Tensor:
            stack: Tensor = module.get_submodule(name)()
            return stack.mT if module.is_transposed else stack

        if self.attribute in layer._parameters:
            delattr(layer, self.attribute)
            members = {self.attribute: property(read)}
            layer.__class__ = type(type(layer).__name__, (type(layer),), members)
        parts = (part.unflatten(0, (self.experts, -1)) for part in packed.parts)
        layer.register_module(name, packed.with_parts(parts))


class _ReadsPackedWeight:
    packed: PackedWeight

    @property
    def weight(self) -> Tensor:
        return self.packed()


def matrices(model: nn.Module) -> list[Matrix]:
    """The float weights of the model's linear layers, embeddings and experts, each only once."""
    found: dict[int, Matrix] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and "weight" in layer._parameters:
            matrix = found.setdefault(id(layer.weight), Matrix(name, [], *layer.weight.shape))
            matrix.layers.append(layer)
    for name, layer, attribute in stacks(model):
        if (stored := layer._parameters.get(attribute)) is not None:
            experts, rows, columns = (stored.mT if layer.is_transposed else stored).shape
            sizes = (experts * rows, columns)
            found[id(stored)] = Stack(f"{name}.{attribute}", [layer], *sizes, attribute, experts)
    return list(found.values())


def use_plain_linear(model: PreTrainedModel) -> None:
    """Replaces transformers' `Conv1D`, a linear layer with a transposed weight, by `nn.Linear`."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = nn.Parameter(layer.weight.T, requires_grad=False)
            linear.bias = layer.bias
            model.set_submodule(name, linear)


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers alone: RoPE's frequencies need all of float32's digits.

    Always copies, since one parameter left in a mapped checkpoint keeps the whole file resident.
    """
    for parameter in model.parameters():
        parameter.requires_grad_(False)
        parameter.data = parameter.data.to(dtype, copy=True, memory_format=torch.contiguous_format)
