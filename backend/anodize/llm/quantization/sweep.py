"""Quantizes a model during one forward pass, each matrix at the moment that its input is known.

So every layer is fitted to what the quantized layers before it really produce, only one layer's
Hessian exists at a time, and nothing needs to be known about the model's structure.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anodize.llm.float32 import Float32Math
from anodize.llm.progress import Progress
from anodize.llm.quantization.compensation import round_with_compensation
from anodize.llm.quantization.sensitivity import Sensitivity
from anodize.llm.weights import Format, Matrix

_TOKENS_AT_ONCE = 1024


@torch.no_grad()
def round_model(
    model: PreTrainedModel,
    tokens: Tensor,
    sensitivities: dict[Matrix, Sensitivity],
    formats: dict[Matrix, Format],
    dtype: torch.dtype,
    progress: Progress,
) -> None:
    # The Hessians need the room, and from here on each weight is read only once.
    for matrix in formats:
        matrix.page_out()
    rounder = _Rounder(model, sensitivities, formats, dtype, progress)
    with rounder:
        model(tokens, use_cache=False)
    for matrix in list(rounder.waiting.values()):
        rounder.round(matrix, torch.zeros(matrix.columns, matrix.columns))


class _Rounder(Float32Math):
    def __init__(
        self,
        model: PreTrainedModel,
        sensitivities: dict[Matrix, Sensitivity],
        formats: dict[Matrix, Format],
        dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.head = model.get_output_embeddings()
        self.sensitivities = sensitivities
        self.formats = formats
        self.dtype = dtype
        self.progress = progress
        self.waiting = {id(matrix.weight): matrix for matrix in formats}

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix = self.waiting.get(id(weight))
        if matrix is None:
            return super().linear(input, weight, bias)
        self.round(matrix, _hessian(input.flatten(0, -2), self.sensitivities[matrix]))
        if self.head in matrix.layers:
            # Nothing reads the logits, and there would be gigabytes of them.
            return input[..., :0]
        return super().linear(input, matrix.weight, bias)

    def round(self, matrix: Matrix, hessian: Tensor) -> None:
        lookups = self.sensitivities[matrix].lookups
        if lookups is not None:
            hessian += lookups
        del self.waiting[id(matrix.weight)]
        format = self.formats[matrix]
        matrix.replace(round_with_compensation(matrix.weight, hessian, format, self.dtype))
        self.progress("Rounding", len(self.formats) - len(self.waiting), len(self.formats))


def _hessian(inputs: Tensor, sensitivity: Sensitivity) -> Tensor:
    """The sum of the inputs' outer products, each counted by how much its token matters."""
    weights = sensitivity.tokens.flatten()
    # The gradients are one noisy sample each. Trusting them fully leaves too few tokens that count.
    tempered = weights.sqrt()
    energy = torch.linalg.vector_norm(inputs, dim=1).square()
    tempered *= (weights @ energy) / (tempered @ energy).clamp(min=torch.finfo().tiny)
    hessian = torch.zeros(inputs.shape[1], inputs.shape[1])
    for rows, shares in zip(
        inputs.split(_TOKENS_AT_ONCE), tempered.split(_TOKENS_AT_ONCE), strict=True
    ):
        hessian.addmm_(rows.T, rows * shares[:, None])
    return hessian
