"""How much the model's loss depends on each matrix, from one backward pass over the calibration.

An error E in a linear layer's weight costs about the sum over tokens of `(g . E x)**2`, where x is
the layer's input and g is the loss's gradient at its output. In an embedding it costs
`(g . E[token])**2`. The sums here are the parts of those that do not depend on E.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from anodize.heap import trim_heap
from anodize.llm.float32 import Float32Math
from anodize.llm.progress import Progress, silent
from anodize.llm.quantization.calibration import random_passage
from anodize.llm.quantization.workload import Workload
from anodize.llm.weights import Matrix, Stack

_MEDIAN_OF_EVERY = 8
# Of its gradient. A conversation is as long as many passages, but has only one first token.
_SHARE_OF_FIRST_PREDICTION = 0.25
# A channel is outsized above this multiple of its token's median.
_OUTSIZED = 20


@dataclass
class Sensitivity:
    # For each row, the loss from a squared error of one in any of its weights.
    rows: Tensor
    # As a linear layer: the squared norm of g at each of the calibration's tokens.
    tokens: Tensor
    # As an embedding: the sum of g's outer products.
    lookups: Tensor | None = None
    # The first matrix to read the same input. Siblings in one format share a dispatch.
    sibling: Matrix | None = None


def measure(
    model: PreTrainedModel,
    matrices: list[Matrix],
    tokens: Tensor,
    compensated: bool,
    progress: Progress,
    workload: Workload | None = None,
) -> dict[Matrix, Sensitivity]:
    """`compensated` says whether the rounding that follows will compensate its errors.

    The results are on the CPU, wherever the model is.
    """
    tokens = tokens.to(model.device)
    head = None if workload else model.get_output_embeddings()
    recorder = _Recorder(matrices, tokens, compensated, head)
    for index, passage in enumerate(tokens):
        recorder.passage = index
        with torch.enable_grad(), recorder:
            loss = workload.loss(passage) if workload else _next_token_loss(model, passage)
        loss.backward()
        # Its graph refers back to the recorder, in a cycle that Python cannot collect.
        recorder.last_input = None
        trim_heap()
        progress("Measuring each layer's sensitivity", index + 1, len(tokens))

    # A matrix that is read in some other way must not pass for one that does not matter.
    highest = max(float(found.rows.mean()) for found in recorder.found.values())
    for found in recorder.found.values():
        found.rows, found.tokens = found.rows.cpu(), found.tokens.cpu()
        found.lookups = None if found.lookups is None else found.lookups.cpu()
        if found.sibling is None and found.lookups is None:
            found.rows += highest
    return recorder.found


def rehearsal(model: PreTrainedModel, matrices: list[Matrix]) -> list[Tensor]:
    """What `measure` makes of one passage, which depends on every step of both passes."""
    found = measure(model, matrices, random_passage(model), False, silent)
    return [part for each in found.values() for part in (each.rows, each.tokens)]


def extend(found: Sensitivity, passages: int, step: int) -> None:
    """From one passage in every `step` to all. Other tokens count as is usual at their place."""
    measured = found.tokens
    found.tokens = measured.sqrt().mean(0).square().repeat(passages, 1)
    found.tokens[::step] = measured
    # The Hessian takes these weights' square roots, against noise. That first tokens hardly matter
    # to a layer is no noise, and their outsized inputs would still rule it.
    firsts, others = measured[:, 0].mean(), measured[:, 1:].mean()
    if firsts < others:
        found.tokens[:, 0] *= firsts / others
    if found.lookups is not None:
        found.lookups *= passages / len(measured)


def _next_token_loss(model: PreTrainedModel, passage: Tensor) -> Tensor:
    logits = model(passage[None], use_cache=False).logits[0]
    losses = functional.cross_entropy(logits[:-1], passage[1:], reduction="none")
    return losses[0] * _SHARE_OF_FIRST_PREDICTION + losses[1:].sum()


def _finite_rows(gradient: Tensor) -> Tensor:
    """The length of an all-zero embedding, such as a padding token's, has no gradient."""
    return gradient.flatten(0, -2).float().nan_to_num(0, 0, 0)


def _energy_in_head(inputs: Tensor) -> Tensor:
    """A head's outsized channels move together, so compensation removes much of their error.

    In GPT-2 they have 96% of the energy. This is the geometric mean of it with them and without.
    """
    squares = inputs.square()
    ordinary = squares.minimum(_OUTSIZED**2 * squares.median(1, keepdim=True).values)
    return (squares.mean(1) * ordinary.mean(1)).sqrt()


class _Recorder(Float32Math):
    def __init__(
        self, matrices: list[Matrix], tokens: Tensor, compensated: bool, head: object
    ) -> None:
        super().__init__(keep_bfloat16=True)
        self.by_weight = {id(m.weight): m for m in matrices if not isinstance(m, Stack)}
        self.by_address = {m.stack.data_ptr(): m for m in matrices if isinstance(m, Stack)}
        zeros = partial(torch.zeros, device=tokens.device)
        self.found = {m: Sensitivity(zeros(m.rows), zeros(tokens.shape)) for m in matrices}
        self.of_head = next((self.found[m] for m in matrices if head in m.layers), None)
        self.compensated = compensated
        self.firsts: dict[object, Tensor] = {}
        self.passages = len(tokens)
        self.passage = 0
        self.last_input: Tensor | None = None
        self.first_reader: Matrix | None = None

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = super().linear(input, weight, bias)
        matrix = self.by_weight.get(id(weight))
        if matrix is None or not output.requires_grad:
            return output
        if input is not self.last_input:
            self.last_input, self.first_reader = input, matrix
        found = self.found[matrix]
        found.sibling = self.first_reader
        tokens = torch.arange(input.shape[:-1].numel(), device=input.device)
        self._watch(input, output, found, slice(None), tokens)
        return output

    def expert_product(self, stack: Tensor, expert: int, rows: Tensor, tokens: Tensor) -> Tensor:
        output = super().expert_product(stack, expert, rows, tokens)
        matrix = self.by_address.get(stack.data_ptr())
        if matrix is not None and output.requires_grad:
            self.found[matrix].sibling = matrix
            own = slice(expert * stack.shape[1], (expert + 1) * stack.shape[1])
            self._watch(rows, output, self.found[matrix], own, tokens)
        return output

    def _watch(
        self, input: Tensor, output: Tensor, found: Sensitivity, rows: slice, tokens: Tensor
    ) -> None:
        """Has the backward pass add to `found`, for some of its rows and the passage's tokens."""
        inputs = input.detach().flatten(0, -2).float()
        if self.compensated:
            inputs = self._variation(inputs, tokens, (id(found), rows.start))
        is_head = self.compensated and found is self.of_head
        energy = _energy_in_head(inputs) if is_head else inputs.square().mean(1)

        def record(gradient: Tensor) -> None:
            squares = _finite_rows(gradient).square()
            found.rows[rows] += energy @ squares
            found.tokens[self.passage].index_add_(0, tokens, squares.sum(1))

        output.register_hook(record)

    def _variation(self, inputs: Tensor, tokens: Tensor, key: object) -> Tensor:
        """Without what the tokens have in common, which compensation keeps free of error.

        A text's first token, where attention rests, is like only those of other texts. Its values
        have gradients so large that it would outweigh all the rest.
        """
        has_median = len(inputs) > _MEDIAN_OF_EVERY
        varying = inputs - (inputs[1::_MEDIAN_OF_EVERY].median(0).values if has_median else 0)
        if self.passages > 1 and tokens[0] == 0:
            varying[0] = inputs[0] - self.firsts.setdefault(key, inputs[0].clone())
        return varying

    def embedding(self, indices: Tensor, weight: Tensor) -> Tensor:
        output = super().embedding(indices, weight).requires_grad_()
        if id(weight) not in self.by_weight:
            return output
        found = self.found[self.by_weight[id(weight)]]

        def record(gradient: Tensor) -> None:
            rows = _finite_rows(gradient)
            found.rows.index_add_(0, indices.flatten(), rows.square().mean(1))
            if found.lookups is None:
                found.lookups = rows.new_zeros(rows.shape[1], rows.shape[1])
            found.lookups.addmm_(rows.T, rows)

        output.register_hook(record)
        # A leaf refuses the in-place arithmetic that some models do on their embeddings.
        return output.clone()
