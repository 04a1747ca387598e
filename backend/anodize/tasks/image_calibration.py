"""Quantizes an image encoder, on pictures that are drawn here."""

import pydoc_data.topics
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch import Tensor, nn
from torch.nn import functional

from anodize.llm.progress import Progress
from anodize.llm.quantization import Quantization, quantize
from anodize.llm.weights import Matrix, cast_parameters, matrices
from anodize.tasks.image_viewer import Viewer

BITS_PER_WEIGHT = 6.5
_PLAIN_BITS = 8
_PATCHES = 8192  # in all the pictures
_FEWEST_PICTURES, _MOST_PICTURES = 2, 16
_MOST_CELLS_ACROSS = 16
_SHAPES = 1500
_TEXT_EVERY = 4
_NARROWEST = 32  # a matrix with fewer columns has no room for a group


def quantize_encoder(
    viewer: Viewer,
    settings: Quantization | None,
    dtype: torch.dtype,
    progress: Progress,
    bits_per_weight: float = BITS_PER_WEIGHT,
) -> None:
    """Only the layers that see every patch are calibrated.

    An adapter after them sees too few tokens for its many columns, and is rounded plainly. Tables
    of positions stay float, since they are small, and are read in ways that unpack them.
    """
    model = viewer.model
    linear = [
        matrix
        for matrix in matrices(model)
        if isinstance(matrix.layers[0], nn.Linear) and matrix.columns >= _NARROWEST
    ]
    if settings and linear:
        fits = settings.group and all(x.columns % settings.group == 0 for x in linear)
        settings = Quantization(
            settings.bits, settings.group if fits else None, None, settings.calibrated
        )
        calibrated: list[Matrix] = []
        if settings.calibrated:
            pictures = _Pictures(viewer, bits_per_weight)
            calibrated = pictures.watch(linear)
            with _only(model, calibrated):
                quantize(model, None, settings, dtype=dtype, progress=progress, workload=pictures)
        if rest := [matrix for matrix in linear if matrix not in calibrated]:
            bits = _PLAIN_BITS if bits_per_weight >= BITS_PER_WEIGHT else int(bits_per_weight) - 1
            plain = replace(settings, bits=settings.bits or bits, calibrated=False)
            with _only(model, rest):
                quantize(model, None, plain, dtype=dtype, progress=progress)
    cast_parameters(model, dtype)


@contextmanager
def _only(model: nn.Module, kept: list[Matrix]) -> Iterator[None]:
    """Hides the model's other matrices from the quantizer, which looks only at parameters."""
    names = {matrix.name for matrix in kept}
    hidden = [layer for x in matrices(model) if x.name not in names for layer in x.layers]
    for layer in hidden:
        vars(layer)["weight"] = layer._parameters.pop("weight")
    try:
        yield
    finally:
        for layer in hidden:
            layer._parameters["weight"] = vars(layer).pop("weight")


@dataclass
class _Pictures:
    """The quantizer's workload. A passage is a picture's number, once for each of its patches."""

    viewer: Viewer
    bits_per_weight: float
    patches: int = 0

    @torch.no_grad()
    def watch(self, found: list[Matrix]) -> list[Matrix]:
        """Counts a picture's patches, and gives the matrices that see them all, once."""
        seen: dict[Matrix, list[int]] = {matrix: [] for matrix in found}

        def note(rows: list[int], _: nn.Module, inputs: Any) -> None:
            rows.append(inputs[0].shape[:-1].numel())

        with ExitStack() as stack:
            for matrix, rows in seen.items():
                stack.enter_context(matrix.layers[0].register_forward_pre_hook(partial(note, rows)))
            self.viewer.features(self._inputs([0]))
        ((self.patches, _),) = Counter(n for rows in seen.values() for n in rows).most_common(1)
        return [matrix for matrix, rows in seen.items() if rows == [self.patches]]

    def passages(self, text: str | None) -> Tensor:
        count = min(max(_PATCHES // self.patches, _FEWEST_PICTURES), _MOST_PICTURES)
        return torch.arange(count)[:, None].expand(-1, self.patches)

    def loss(self, passage: Tensor) -> Tensor:
        """The language model's norms see each token's direction, and not its length."""
        inputs = self._inputs([int(passage[0])])
        inputs["pixel_values"].requires_grad_()
        features = functional.normalize(self.viewer.features(inputs))
        generator = torch.Generator().manual_seed(int(passage[0]))
        return (features * torch.randn(features.shape, generator=generator)).sum()

    def run(self, passages: Tensor) -> None:
        self.viewer.features(self._inputs(passages[:, 0].tolist()))

    def _inputs(self, numbers: list[int]) -> dict[str, Tensor]:
        viewer = self.viewer
        views = [picture(number, *view_size(viewer)) for number in numbers]
        each = [viewer.inputs(*viewer.arguments(view)) for view in views]
        return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}


def view_size(viewer: Viewer) -> tuple[int, int]:
    """The width and height of a usual view."""
    rule = viewer.rule
    if not rule.cell:
        return viewer.example_shape[-1], viewer.example_shape[-2]
    side = min(int(rule.view_tokens**0.5), _MOST_CELLS_ACROSS) * rule.cell
    return side, side


def picture(number: int, width: int, height: int) -> Tensor:
    """Overlapping shapes of all sizes, which have a photograph's edges and spectrum, or a text."""
    chance = random.Random(number)

    def colour() -> tuple[int, ...]:
        grey = chance.uniform(20, 235)
        return tuple(round(chance.gauss(grey, 30)) for _ in range(3))

    image = Image.new("RGB", (width, height), colour())
    pen = ImageDraw.Draw(image)
    if number % _TEXT_EVERY == _TEXT_EVERY - 1:
        page = chance.choice(
            [text for text in pydoc_data.topics.topics.values() if len(text) > 999]
        )
        pen.rectangle((width // 16, height // 16, width, height), "white")
        font = ImageFont.load_default(max(height // 30, 8))
        pen.multiline_text((width // 12, height // 12), page[:2000], "black", font)
    else:
        for index in range(_SHAPES):
            x, y = chance.uniform(0, width), chance.uniform(0, height)
            across, down = (width * chance.uniform(0.1, 0.6) / (1 + index) ** 0.6 for _ in range(2))
            draw = chance.choice([pen.ellipse, pen.rectangle])
            draw((x - across, y - down, x + across, y + down), colour())
        image = image.filter(ImageFilter.GaussianBlur(chance.uniform(0.5, 3)))
    grain = np.random.default_rng(number).normal(0, 3, (height, width, 3))
    return torch.from_numpy((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))
