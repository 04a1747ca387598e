"""How the tokens of an image enter a `Decoder`.

A pass is given `marks`: a row for each token, or one for them all if it has only text.

    features | is an image's | tokens after it in its view | offsets of time, row and column

text/images.cpp writes them. The model runs on the token ids as it would for any text, and the
features then take the place of the embeddings that it hands its language model.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import PreTrainedModel

from anodize.llm.states import Call

# Three more than are used, which keeps each row aligned.
MARKS = 8
# In the tokenizer's config of a file that has only the text model of its checkpoint: the cause.
NO_IMAGES = "why_no_images"


@dataclass(frozen=True)
class ImageTokens:
    hidden_size: int
    # A token has more features for this many of the first layers, to be added to their results.
    deep_layers: int = 0
    # M-RoPE: a position is a time, a row and a column, which are equal for a text.
    has_grid_positions: bool = False
    # The kinds of layer in which a token also sees the later ones of its view.
    sees_ahead_in: frozenset[str] = frozenset()

    @property
    def feature_width(self) -> int:
        return self.hidden_size * (1 + self.deep_layers)

    def text_marks(self, rows: int = 1) -> Tensor:
        """For a text with no image in it or before it."""
        return torch.zeros(rows, self.feature_width + MARKS)

    @contextmanager
    def entering(self, model: PreTrainedModel, call: Call, marks: Tensor) -> Iterator[None]:
        rows = torch.arange(call.positions.shape[0]).clamp(max=marks.shape[0] - 1)
        sizes = [self.hidden_size] * (1 + self.deep_layers) + [1, 1, 3, MARKS - 5]
        # Each part is looked up apart, by the kernel that reads it.
        features, *deep, is_image, ahead, offsets, _ = (x[rows] for x in marks.split(sizes, dim=1))
        call.ahead = dict.fromkeys(self.sees_ahead_in, ahead.long())

        def enter(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            given = {"inputs_embeds": torch.where(is_image > 0, features, kwargs["inputs_embeds"])}
            if self.has_grid_positions:
                given["position_ids"] = (call.positions + offsets.T.long())[:, None]
            return args, kwargs | given

        def add(more: Tensor, _: nn.Module, __: Any, states: Tensor) -> Tensor:
            return states + more

        decoder = model.get_decoder()
        with ExitStack() as stack:
            stack.enter_context(decoder.register_forward_pre_hook(enter, with_kwargs=True))
            for index, more in enumerate(deep):
                stack.enter_context(decoder.layers[index].register_forward_hook(partial(add, more)))
            yield


class ImageEncoder(Protocol):
    """What `export_model` stores beside a language model that takes images."""

    tokens: ImageTokens
    # As `check_model` gives them, for a prompt with an image.
    text_scales: Mapping[str, float]
    constants: Mapping[str, Any]
    tokenizer_config: Mapping[str, Any]

    def quantize(self) -> int:
        """Returns about how many bytes the encoder then takes."""

    def trace(self) -> dict[str, ExportedProgram]: ...
