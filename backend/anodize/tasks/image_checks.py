"""Finds out, before the slow steps, how a model takes images, and holds that to transformers.

The processor is run on images of each grid of tiles, and the whole model on one small image.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin

from anodize.errors import InputError
from anodize.llm.attention import using_attention
from anodize.llm.checks import agree
from anodize.llm.decoder import Decoder
from anodize.llm.experts import using_experts
from anodize.llm.float32 import Float32Math, Unrounded
from anodize.llm.image_tokens import ImageTokens
from anodize.llm.images import IMAGES, Image, ImageText
from anodize.llm.prompts import PromptEncoder
from anodize.llm.ranges import RangeWatcher
from anodize.tasks.image_calibration import picture
from anodize.tasks.image_rule import ImageRule
from anodize.tasks.image_viewer import Viewer

_QUESTION = "What does this show?"
_ROWS_COMPARED = 32
# Some processors resize in floats, and are then a level of a byte apart here and there.
_LEVELS_APART = 1.5


def noise(width: int, height: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator)


def processed(processor: ProcessorMixin, image: Tensor) -> tuple[dict[str, Any], str]:
    """The encoder's inputs, and the text that takes the place of the image's placeholder."""
    inputs = processor(
        images=[PIL.Image.fromarray(image.numpy())],
        text=[processor.image_token],
        return_text_replacement_offsets=True,
        return_tensors="pt",
    )
    return dict(inputs), inputs["text_replacement_offsets"][0][0]["replacement"]


def layouts_of(
    processor: ProcessorMixin, viewer: Viewer, radius: int, token: str
) -> dict[str, list[str]]:
    """`ImageText.layouts`, from images whose views are checked on the way."""
    rule = viewer.rule
    layouts: dict[str, list[str]] = {}
    side = int(1.3 * (rule.most_area or 256**2) ** 0.5)
    for width, height in [*rule.examples(), (31, 57), (side, side * 3 // 4)]:
        image, plan = noise(width, height), rule.plan(width, height)
        theirs, text = processed(processor, image)
        ours = [viewer.inputs(*viewer.arguments(view)) for view in rule.views(image, radius)]
        runs = (f"(?:{re.escape(token)}){{{count}}}" for count in plan.view_tokens)
        between = f"((?:(?!{re.escape(token)}).)*)"
        match = re.fullmatch(between + between.join(runs) + between, text, re.DOTALL)
        if not match or not _are_alike(viewer, ours, theirs):
            raise InputError(
                f"its image processor cuts up an image of {width} by {height} pixels in a way that "
                "the engine lacks"
            )
        if layouts.setdefault(plan.grid, list(match.groups())) != list(match.groups()):
            raise InputError("its prompts have marks that depend on more than an image's tiles")
    return layouts


def _are_alike(viewer: Viewer, views: list[dict[str, Tensor]], theirs: dict[str, Any]) -> bool:
    limit = _LEVELS_APART / float(viewer.deviation.min())
    for name in views[0]:
        ours = torch.cat([view[name].flatten() for view in views])
        if ours.numel() != theirs[name].numel():
            return False
        if (ours - theirs[name].flatten()).abs().max() > (limit if name == "pixel_values" else 0):
            return False
    return True


def needs_parts(processor: ProcessorMixin) -> bool:
    """Whether the chat template writes a text otherwise, or not at all, unless it is in a list."""
    roles = ("user", "assistant", "user")
    texts = []
    for content in (_QUESTION, [{"type": "text", "text": _QUESTION}]):
        chat = [{"role": role, "content": content} for role in roles]
        texts.append("")
        with suppress(Exception):
            texts[-1] = processor.tokenizer.apply_chat_template(chat, tokenize=False)
    return texts[0] != texts[1] and _QUESTION in texts[1] and "'type'" not in texts[1]


@dataclass
class Sample:
    """A question about a small image, and what the model's own code makes of it."""

    image: Tensor
    tokens: Tensor
    logits: Tensor
    features: Tensor
    kind: ImageTokens
    ranges: RangeWatcher


@torch.no_grad()
def run_sample(
    model: PreTrainedModel, processor: ProcessorMixin, rule: ImageRule, text: ImageText, limit: int
) -> Sample:
    """`limit` is the context."""
    # On a grid, rows and columns must differ for their positions to be told apart.
    sizes = [(3 * rule.cell, 2 * rule.cell)] if rule.cell else rule.examples()
    image = picture(0, *min(sizes, key=lambda size: sum(rule.plan(*size).view_tokens)))
    inputs = _own_inputs(processor, PIL.Image.fromarray(image.numpy()))
    tokens = inputs["input_ids"]
    question = {"role": "user", "content": _QUESTION, IMAGES: [Image.of(image.numpy())]}
    if PromptEncoder(processor.tokenizer, text).encode([question]) != tokens[0].tolist():
        raise InputError("its processor adds more to a prompt than its chat template and images")
    if tokens.shape[1] > limit:
        raise InputError(
            f"a prompt with a small image has {tokens.shape[1]} tokens, and the context {limit}"
        )

    decoder, ranges = model.get_decoder(), RangeWatcher(model)
    eager = using_attention(decoder, "eager"), using_experts(model, "eager")
    with eager[0], eager[1], ranges, Unrounded(), _arguments_of(decoder) as given:
        logits = model(**inputs, use_cache=False, logits_to_keep=_ROWS_COMPARED).logits
    if given.get("inputs_embeds") is None:
        raise InputError("its language model does not take an image as embeddings")
    own = given["inputs_embeds"][tokens == rule.token]
    deep = given.get("deepstack_visual_embeds") or []
    positions, masks = given.get("position_ids"), given.get("attention_mask")
    masks = masks if isinstance(masks, Mapping) else {"full_attention": masks}
    kind = ImageTokens(
        own.shape[1],
        len(deep),
        has_grid_positions=positions is not None and positions.dim() == 3,
        sees_ahead_in=frozenset(name for name, mask in masks.items() if _sees_ahead(mask)),
    )
    features = torch.cat([own, *deep], dim=1).float()
    return Sample(image, tokens, logits[:, -_ROWS_COMPARED:], features, kind, ranges)


def _own_inputs(processor: ProcessorMixin, image: PIL.Image.Image) -> Mapping[str, Any]:
    if not processor.tokenizer.chat_template:
        return processor(
            images=[image], text=[processor.image_token + _QUESTION], return_tensors="pt"
        )
    parts = [{"type": "image", "image": image}, {"type": "text", "text": _QUESTION}]
    return processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        chat_template=processor.tokenizer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@contextmanager
def _arguments_of(module: nn.Module) -> Iterator[dict[str, Any]]:
    given: dict[str, Any] = {}
    with module.register_forward_pre_hook(lambda _, __, x: given.update(x), with_kwargs=True):
        yield given


def _sees_ahead(mask: Tensor | None) -> bool:
    return mask is not None and mask.dim() == 4 and bool((mask == 0).triu(1).any())


@torch.no_grad()
def check_decoder(model: PreTrainedModel, rule: ImageRule, sample: Sample) -> None:
    length = sample.tokens.shape[1]
    decoder = Decoder(model, length, length, dtype=torch.float32, images=sample.kind)
    position, rows = torch.zeros(1, dtype=torch.int64), sample.logits.shape[1]
    with Float32Math(), Unrounded():
        logits = decoder.logits(sample.tokens, position, rows, _marks(rule, sample))
    if not agree(logits[..., : sample.logits.shape[-1]], sample.logits):
        raise InputError(
            "its language model does more with an image than the engine follows (such as "
            "cross-attention, or positions or a mask of its own)"
        )


def _marks(rule: ImageRule, sample: Sample) -> Tensor:
    """As text/images.cpp writes them. A grid of positions, or a block, is one view."""
    is_image = sample.tokens[0] == rule.token
    marks = sample.kind.text_marks(len(is_image))
    features, others = marks.tensor_split([sample.kind.feature_width], dim=1)
    features[is_image] = sample.features
    count, passed = int(is_image.sum()), is_image.cumsum(0) - is_image.long()
    others[:, 0] = is_image
    others[:, 1] = (count - 1 - passed) * is_image
    if rule.cell:
        columns = rule.plan(sample.image.shape[1], sample.image.shape[0]).cropped.width // rule.cell
        inside = torch.stack([0 * passed, passed // columns, passed % columns], dim=1)
        after = max(columns, count // columns) * (passed == count)
        others[:, 2:5] = torch.where(is_image[:, None], inside, after[:, None]) - passed[:, None]
    return marks


@torch.no_grad()
def check_viewer(viewer: Viewer, radius: int, sample: Sample) -> RangeWatcher:
    """On the sample's last view. Returns the ranges that it saw."""
    view = viewer.rule.views(sample.image, radius)[-1]
    with RangeWatcher(viewer) as ranges:
        features = viewer(*viewer.arguments(view))
    expected = sample.features[-len(features) :]
    count = viewer.rule.plan(sample.image.shape[1], sample.image.shape[0]).view_tokens[-1]
    if features.shape != (count, expected.shape[1]) or not agree(features, expected):
        raise InputError("its encoder gives other features for a view alone than in its image")
    return ranges
