"""Any transformers causal language model as `forward(tokens, position) -> last token's logits`.

The model runs without a cache of its own. Hooks stand in for the pieces of it that look at earlier
tokens, and keep what they need in layer states. Nothing else is known about an architecture.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.export import Dim, ExportedProgram
from torch.func import functional_call
from torch.nn import functional
from transformers import PreTrainedModel

from anodize.errors import InputError
from anodize.fx import stored_inputs, stored_tensor
from anodize.ir.context import POSITION_AXIS
from anodize.llm import indexed, last_rows, recurrent, rope
from anodize.llm.attention import cached_attention
from anodize.llm.experts import using_experts
from anodize.llm.image_tokens import ImageTokens
from anodize.llm.numbers import metal_numbers
from anodize.llm.precision import mixed_precision, widened_vectors
from anodize.llm.states import Call, Horizon, LayerState, Plan, Rollback, SavedBuffer
from anodize.llm.weights import PackedWeight
from anodize.ops.context import within_context

T = TypeVar("T")

# Each takes the model, and gives a context manager within which the model runs.
_HOOKS = (
    cached_attention,
    using_experts,
    rope.steady_rope,
    recurrent.recurrent_layers,
    indexed.without_indexers,
    metal_numbers,
)
# The values of a configuration's `layer_types` that the hooks cover.
_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    indexed.LAYER_TYPE,
    "mlp",
    "moe",
}
_OWN_ATTENTION = (
    "its layers do not use transformers' attention interface, so they cannot be given a cache"
)


class Decoder(nn.Module):
    """`model` with layer states for `context` positions, taking up to `chunk` tokens in a call.

    `position` is where the first token goes, and 0 starts a new conversation. A call may go back to
    an earlier position as far as `rollback` allows, and fails if it goes further.

    The logits are float32, padded with -inf to `vocabulary` columns. `dtype` is the type of the
    cache and of products' operands, by default that of the weights. `scales` keeps the products of
    the linear layers that it names within that type's range, as `precision.py` describes. With
    `images`, a call also takes the `marks` that `image_tokens.py` describes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        context: int,
        chunk: int,
        cache_bits: int | None = None,
        *,
        vocabulary: int = 0,
        dtype: torch.dtype | None = None,
        scales: Mapping[str, float] | None = None,
        images: ImageTokens | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.chunk = chunk
        self.images = images
        self.plan = Plan(context, chunk, dtype or _type_of_weights(model), cache_bits)
        self.scales = dict(scales or {})
        rope.check_context(model.config, context)
        indexed.check_context(model.config, context)
        _check_layer_types(model, _LAYER_TYPES | recurrent.LAYER_TYPES)
        self._found, self._last_layers, columns = self._survey()
        if not any(isinstance(each, recurrent.STATES) for each in self._found):
            _check_layer_types(model, _LAYER_TYPES)
        self.vocabulary = max(vocabulary, columns)
        states = [each for each in self._found if isinstance(each, LayerState)]
        self.states = nn.ModuleList(states)
        self.rollback = Rollback.strictest(state.rollback for state in states)
        self.horizon = Horizon(self.rollback) if self.rollback else None

    def forward(
        self,
        tokens: Tensor,
        position: Tensor,
        rows: Tensor | None = None,
        marks: Tensor | None = None,
    ) -> Tensor:
        """The logits after the last token, or after each of the last `len(rows)` tokens."""
        return self.logits(tokens, position, 1 if rows is None else rows.shape[0], marks)[0]

    def logits(
        self, tokens: Tensor, position: Tensor, rows: int = 1, marks: Tensor | None = None
    ) -> Tensor:
        """[1, rows, vocabulary], for the last `rows` tokens. In a trace, `rows` may be a size."""
        position = within_context(position, tokens.shape[1], self.plan.context)
        if self.horizon is not None:
            position = self.horizon(position, tokens.shape[1])
        call = Call(self.plan, position, tokens.shape[1], self._found)
        # Buffers are listed so that one which the model assigns to is put back.
        replaced = dict(self.model.named_buffers()) | rope.first_frequencies(self.model)
        replaced |= widened_vectors(self.model)
        with last_rows.skipping_rows(self.model, self._last_layers, tokens.shape[1], rows):
            logits = self._run(call, tokens, rows, replaced, marks)
        if missing := self.vocabulary - logits.shape[-1]:
            return functional.pad(logits, (0, missing), value=-torch.inf)
        return logits

    def saved_buffers(self) -> list[SavedBuffer]:
        """Everything that a conversation consists of, by its name in this module."""
        return [
            SavedBuffer(name, tensor, state.position_axis)
            for prefix, state in self.named_modules()
            if state is self.horizon or state in self.states
            for name, tensor in state.named_buffers(prefix)
        ]

    def export(self, max_rows: int = 1) -> ExportedProgram:
        """With more than one row, the program takes `rows`, for its length, and any `marks`."""
        length = {1: Dim("tokens", min=1, max=self.chunk)} if self.chunk > 1 else None
        inputs: tuple[Tensor, ...] = self.example()
        sizes = [length, None]
        if max_rows > 1:
            inputs += (torch.zeros(2, dtype=torch.int64),)
            sizes.append({0: Dim("rows", min=1, max=max_rows)})
            if self.images:
                inputs += (self.images.text_marks(2),)
                sizes.append({0: Dim("marks", min=1, max=self.chunk)})
        with torch.no_grad():
            program = torch.export.export(self, inputs, dynamic_shapes=sizes)
        return self._with_position_axes(program)

    def example(self) -> tuple[Tensor, Tensor]:
        """To trace with. One token would fix the length at one, and two would tie it to `rows`."""
        tokens = torch.zeros(1, min(self.chunk, 3), dtype=torch.int64)
        return tokens, torch.zeros(1, dtype=torch.int64)

    def _with_position_axes(self, program: ExportedProgram) -> ExportedProgram:
        """Tells the compiler which buffers a load may shorten."""
        axes = {id(saved.tensor): saved.position_axis for saved in self.saved_buffers()}
        for node, spec in stored_inputs(program).items():
            if (axis := axes.get(id(stored_tensor(program, spec.target)))) is not None:
                node.meta.setdefault("custom", {})[POSITION_AXIS] = axis
        return program

    def _run(
        self,
        call: Call,
        tokens: Tensor,
        rows: int,
        replaced: dict[str, Tensor],
        marks: Tensor | None = None,
    ) -> Tensor:
        """The model under its hooks, with some of its tensors `replaced`."""
        options = {
            "position_ids": call.positions[None],
            "use_cache": False,
            "logits_to_keep": last_rows.Count(rows),
        }
        with ExitStack() as stack:
            stack.enter_context(call.running())
            for hook in _HOOKS:
                stack.enter_context(hook(self.model))
            if self.images and marks is not None:
                stack.enter_context(self.images.entering(self.model, call, marks))
            stack.enter_context(mixed_precision(self.model, self.plan.dtype, self.scales))
            logits = functional_call(self.model, replaced, (tokens,), options).logits
        return logits[:, -rows:].float()

    @torch.no_grad()
    def _survey(self) -> tuple[list[Any], list[str], int]:
        """What the hooks make, the layers after the last state, and the number of logits.

        Tokens and weights are fake, so nothing is computed. Positions, and so masks, are real.
        """
        tokens, position = self.example()
        call = _Survey(self.plan, position, tokens.shape[1])
        parameters = dict(self.model.named_parameters()) | widened_vectors(self.model)
        fakes = {
            name: call.fake(parameter, self.plan.dtype) for name, parameter in parameters.items()
        }
        fakes |= {name: call.fake(buffer) for name, buffer in self.model.named_buffers()}
        try:
            with (
                without_values(),
                last_rows.finding_last_layers(self.model, call.count_states) as last,
            ):
                logits = self._run(call, call.fake(tokens), 1, fakes)
        except (RuntimeError, ValueError) as error:
            # Attention code of a model's own stumbles over a mask that is as wide as the cache.
            if self.model._can_set_attn_implementation():
                raise
            raise InputError(_OWN_ATTENTION) from error
        if not call.count_states():
            raise InputError(_OWN_ATTENTION)
        return call.made, last, logits.shape[-1]


class _Survey(Call):
    """The call in which states are made. It runs on fake copies, which leaves them untouched."""

    def __init__(self, plan: Plan, position: Tensor, count: int) -> None:
        super().__init__(plan, position, count, ())
        self.made: list[Any] = []
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(self, tensor: Tensor, matrix_type: torch.dtype | None = None) -> Tensor:
        fake = self._mode.from_tensor(tensor.detach())
        is_matrix = fake.dim() > 1 and fake.is_floating_point()
        return fake.to(matrix_type) if is_matrix and matrix_type is torch.float32 else fake

    def count_states(self) -> int:
        return sum(isinstance(each, LayerState) for each in self.made)

    def state(self, make: Callable[[], T]) -> T:
        made = make()
        self.made.append(made)
        if not isinstance(made, LayerState):
            return made
        return copy.deepcopy(made, {id(buffer): self.fake(buffer) for buffer in made.buffers()})


@contextmanager
def without_values() -> Iterator[None]:
    """Wraps a run on fake tensors. An operator that fails on them would also log a traceback."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise InputError(
            "its code branches on the values of tensors, so it cannot be traced"
        ) from error
    finally:
        logger.disabled = was_disabled


def _check_layer_types(model: PreTrainedModel, known: set[str]) -> None:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - known:
        raise InputError(f"it has {min(others)} layers, which keep a state of an unknown kind")


def _type_of_weights(model: PreTrainedModel) -> torch.dtype:
    """That of the packed matrices, or else of the largest."""
    for module in model.modules():
        if isinstance(module, PackedWeight):
            return module.dtype
    floats = (tensor for tensor in model.state_dict().values() if tensor.is_floating_point())
    return max(floats, key=Tensor.numel).dtype
