"""Quantizes a model during one forward pass, each matrix at the moment that its input is known.

So every layer is fitted to what the quantized layers before it really produce, only one layer's
Hessian exists at a time, and nothing needs to be known about the model's structure.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anodize.heap import trim_heap
from anodize.ir.formats import LowBit
from anodize.llm.float32 import Float32Math
from anodize.llm.progress import Progress
from anodize.llm.quantization.compensation import round_with_compensation
from anodize.llm.quantization.sensitivity import Sensitivity
from anodize.llm.quantization.workload import Workload
from anodize.llm.source import position_limit
from anodize.llm.weights import Matrix, PackedWeight, Stack
from anodize.ops.experts import by_expert

_SPAN = 2048
_TOKENS_AT_ONCE = 1024
_COLUMNS_AT_ONCE = 256


@torch.no_grad()
def round_model(
    model: PreTrainedModel,
    tokens: Tensor,
    sensitivities: dict[Matrix, Sensitivity],
    formats: dict[Matrix, LowBit],
    dtype: torch.dtype,
    progress: Progress,
    workload: Workload | None = None,
) -> None:
    """After a failure, a second call rounds the matrices that are left."""
    tokens = tokens.to(model.device)
    rounder = _Rounder(model, sensitivities, formats, dtype, progress)
    positions = _spread_positions(tokens, min(_SPAN, position_limit(model.config) or _SPAN))
    # Without a mask, transformers takes a jump in the positions for the start of another text.
    mask = torch.ones_like(tokens)
    with rounder:
        if workload:
            workload.run(tokens)
        else:
            model(tokens, attention_mask=mask, position_ids=positions, use_cache=False)
    for matrix in list(rounder.waiting.values()):
        rounder.round(matrix, torch.zeros(matrix.columns, matrix.columns, device=tokens.device))


def _spread_positions(tokens: Tensor, span: int) -> Tensor:
    """Where positions are learned, late ones give inputs that early ones never show.

    So the passages are spread over `span`. Each keeps position 0, where attention rests.
    """
    passages, length = tokens.shape
    positions = torch.arange(length) + torch.linspace(0, span - length, passages).long()[:, None]
    positions[:, 0] = 0
    return positions.to(tokens.device)


class _Rounder(Float32Math):
    def __init__(
        self,
        model: PreTrainedModel,
        sensitivities: dict[Matrix, Sensitivity],
        formats: dict[Matrix, LowBit],
        dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        super().__init__(keep_bfloat16=True)
        self.head = model.get_output_embeddings()
        self.sensitivities = sensitivities
        self.formats = formats
        self.dtype = dtype
        self.progress = progress
        self.waiting = {_key(matrix): matrix for matrix in formats if not matrix.is_packed}

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix = self.waiting.get(id(weight))
        if matrix is None:
            return super().linear(input, weight, bias)
        trim_heap()
        importance = self.sensitivities[matrix].tokens.flatten().to(input.device)
        self.round(matrix, _hessian(input.flatten(0, -2), importance))
        trim_heap()
        if self.head in matrix.layers:
            # Nothing reads the logits, and there would be gigabytes of them.
            return input.new_empty(0, *input.shape[1:-1], len(weight))
        return super().linear(input, matrix.weight, bias)

    def expert_linear(self, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
        """Each expert is fitted to its own tokens, so far as it has enough of them to trust.

        Where all experts read the same input, a share of all tokens' Hessian makes up for what an
        expert has not seen, and elsewhere a multiple of the identity does. Either counts for as
        many tokens as there are columns. So an expert that no token reaches is still rounded well.
        """
        matrix = self.waiting.get(("stack", weight.data_ptr()))
        if not isinstance(matrix, Stack):
            return super().expert_linear(x, weight, *others)
        importance = self.sensitivities[matrix].tokens.flatten().to(x.device)
        prior = (
            _hessian(x, importance) if x.dim() == 2 else torch.eye(matrix.columns, device=x.device)
        )
        prior = _normalized(prior)
        rounded: dict[int, PackedWeight] = {}

        def round_expert(expert: int, hessian: Tensor) -> PackedWeight:
            format = self.formats[matrix]
            rounded[expert] = round_with_compensation(weight[expert], hessian, format, self.dtype)
            return rounded[expert]

        def product(expert: int, rows: Tensor, tokens: Tensor) -> Tensor:
            own = _normalized(_hessian(rows, importance[tokens])) * (len(rows) / matrix.columns)
            return Float32Math.linear(self, rows, round_expert(expert, own + prior)())

        trim_heap()
        result = by_expert(product, x, weight, *others)
        packed = [rounded.get(e) or round_expert(e, prior.clone()) for e in range(matrix.experts)]
        parts = zip(*(each.buffers() for each in packed), strict=True)
        self._finish(matrix, packed[0].with_parts(map(torch.cat, parts)))
        return result

    def round(self, matrix: Matrix, hessian: Tensor) -> None:
        lookups = self.sensitivities[matrix].lookups
        if lookups is not None:
            hessian += lookups.to(hessian.device)
        format = self.formats[matrix]
        self._finish(matrix, round_with_compensation(matrix.weight, hessian, format, self.dtype))

    def _finish(self, matrix: Matrix, packed: PackedWeight) -> None:
        del self.waiting[_key(matrix)]
        matrix.replace(packed)
        self.progress("Rounding", len(self.formats) - len(self.waiting), len(self.formats))


def _key(matrix: Matrix) -> object:
    """A stack reaches its product as a view, which may be transposed."""
    return ("stack", matrix.stack.data_ptr()) if isinstance(matrix, Stack) else id(matrix.weight)


def _normalized(hessian: Tensor) -> Tensor:
    return hessian / hessian.diagonal().mean().clamp(min=torch.finfo().tiny)


def _hessian(inputs: Tensor, weights: Tensor) -> Tensor:
    """The sum of the inputs' outer products, each counted by how much its token matters."""
    # The gradients are one noisy sample each. Trusting them fully leaves too few tokens that count.
    tempered = weights.sqrt()
    pieces = inputs.split(_TOKENS_AT_ONCE)
    energy = torch.cat([rows.float().square().sum(1) for rows in pieces])
    tempered *= (weights @ energy) / (tempered @ energy).clamp(min=torch.finfo().tiny)

    columns = inputs.shape[1]
    hessian = energy.new_zeros(columns, columns)
    bands = [slice(at, at + _COLUMNS_AT_ONCE) for at in range(0, columns, _COLUMNS_AT_ONCE)]
    # The result is symmetric, so only the blocks up to its diagonal are summed.
    for rows, shares in zip(pieces, tempered.split(_TOKENS_AT_ONCE), strict=True):
        scaled = rows * shares.sqrt()[:, None]
        for band in bands:
            # Not addmm_: on MPS, products into a strided view have been lost in silence.
            hessian[band, : band.stop].add_(scaled[:, band].T @ scaled[:, : band.stop])
    for band in bands:
        hessian[: band.start, band] = hessian[band, : band.start].T
    return hessian
