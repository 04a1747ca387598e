"""Turns the settings of an image processor into the rule that the engine follows.

A processor is known by the settings that it has, and never by its name. `image_checks.py` then
holds the rule to the processor's own results.
"""

import itertools
import struct
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from typing import Any

from torch import Tensor

from anodize.errors import InputError
from anodize.llm import engine
from anodize.ops.resample import resample

# By Pillow's number for the filter.
_RADII = {2: 1, 3: 2, 1: 3}


class Fit(IntEnum):
    """How the view of the whole image gets its size."""

    FIXED = 0  # `width` by `height`
    SHORT_SIDE = 1  # its shape is kept, and its shorter side is `width`
    AREA_BETWEEN = 2  # whole cells, and its own area if that is from `least_area` to `most_area`
    AREA_FILLED = 3  # whole cells, and as near to `most_area` as they come


class Tiling(IntEnum):
    NONE = 0
    COVERING = 1  # as many tiles as cover the image
    NEAREST_SHAPE = 2  # the grid of `fewest_tiles` to `most_tiles` whose shape is nearest


@dataclass(frozen=True)
class ImageRule:
    """The 32-bit fields of text/image_rule.h, in order. Sizes are in pixels."""

    token: int = 0
    # Whether a view must be read in one pass.
    is_block: bool = False
    has_grid_positions: bool = False
    # The side of the square that gives one token, or 0 if every view has `view_tokens`.
    cell: int = 0
    # The most in a view.
    view_tokens: int = 1
    # If not 0, the image is first resized so that its longer side has this length.
    longest_side: int = 0
    fit: Fit = Fit.FIXED
    width: int = 0
    height: int = 0
    # If not 0, only this much of the middle is kept.
    crop_width: int = 0
    crop_height: int = 0
    least_area: int = 0
    most_area: int = 0
    # Along a side, before the area is looked at.
    fewest_cells: int = 0
    tiling: Tiling = Tiling.NONE
    tile: int = 0
    fewest_tiles: int = 0
    most_tiles: int = 0
    # The largest area that stays whole.
    tiled_above: int = 0
    # Whether a view of the whole follows the tiles.
    has_whole: bool = True

    def __bytes__(self) -> bytes:
        return struct.pack(f"<{len(astuple(self))}i", *astuple(self))

    def plan(self, width: int, height: int) -> engine.ImagePlan:
        return engine.plan_image(bytes(self), width, height)

    def examples(self) -> list[tuple[int, int]]:
        """For each grid of tiles, the width and height of a small image that gets it."""
        unit = self.tile or 64
        areas = [unit**2 * 1.25**step for step in range(-8, 24)] if self.tile else [unit**2]
        shapes = sorted((1.02**step for step in range(-200, 201)), key=lambda x: abs(x - 4 / 3))
        packed = bytes(self)
        found: dict[str, tuple[int, int]] = {}
        for area, shape in itertools.product(areas, shapes):
            size = round((area * shape) ** 0.5), round((area / shape) ** 0.5)
            with suppress(InputError):
                found.setdefault(engine.plan_image(packed, *size).grid, size)
        return list(found.values())

    def views(self, image: Tensor, radius: int) -> list[Tensor]:
        """What the engine makes of uint8 [height, width, 3]."""

        def resized(image: Tensor, size: engine.Size) -> Tensor:
            return resample(resample(image, size.width, radius), size.height, radius)

        plan = self.plan(image.shape[1], image.shape[0])
        first = resized(image, plan.first)
        canvas = resized(first, plan.canvas)
        rows = canvas.split(self.tile) if plan.rows else ()
        tiles = [tile for row in rows for tile in row.split(self.tile, dim=1)]
        whole = resized(canvas if plan.is_whole_from_canvas else first, plan.whole)
        for axis, side in enumerate((plan.cropped.height, plan.cropped.width)):
            whole = whole.narrow(axis, (whole.shape[axis] - side) // 2, side)
        return [*tiles, whole][: len(plan.view_tokens)]


def radius_of(settings: dict[str, Any]) -> int:
    if (radius := _RADII.get(settings.get("resample", 0))) is None:
        raise InputError("its images are resized by neither a bilinear, bicubic nor Lanczos filter")
    return radius


def rule_of(settings: dict[str, Any], most_tokens: int) -> ImageRule:
    """Where the settings bound a view's area, it is held to `most_tokens` as well."""
    size = settings.get("size") or {}
    if "max_soft_tokens" in settings:
        cell = settings["patch_size"] * settings["pooling_kernel_size"]
        tokens = settings["max_soft_tokens"]
        return ImageRule(
            cell=cell, view_tokens=tokens, fit=Fit.AREA_FILLED, most_area=tokens * cell**2
        )
    if "max_image_tokens" in settings and "downsample_factor" in settings:
        return _tiles_above_an_area(settings)
    if "merge_size" in settings and {"shortest_edge", "longest_edge"} <= size.keys():
        cell = settings["patch_size"] * settings["merge_size"]
        most = min(size["longest_edge"], max(most_tokens * cell**2, size["shortest_edge"]))
        return _area_between(cell, size["shortest_edge"], most)
    if "max_image_size" in settings and size.keys() == {"longest_edge"}:
        tile = settings["max_image_size"]["longest_edge"]
        tiling = Tiling.COVERING if settings["do_image_splitting"] else Tiling.NONE
        longest = size["longest_edge"]
        return ImageRule(longest_side=longest, width=tile, height=tile, tiling=tiling, tile=tile)

    crop = settings["crop_size"] if settings.get("do_center_crop") else {"width": 0, "height": 0}
    cropped = ImageRule(crop_width=crop["width"], crop_height=crop["height"])
    if size.keys() == {"shortest_edge"} and cropped.crop_width:
        return replace(cropped, fit=Fit.SHORT_SIDE, width=size["shortest_edge"])
    if size.keys() != {"width", "height"}:
        raise InputError("its image processor chooses sizes in a way that the engine lacks")
    fixed = replace(cropped, **size)
    if not settings.get("crop_to_patches"):
        return fixed
    return _with_tiles(fixed, size["width"], settings["min_patches"], settings["max_patches"])


def _area_between(cell: int, least: int, most: int) -> ImageRule:
    # A small image is rounded up, which can take it past the largest area.
    tokens = max(most, 2 * least + 2 * cell**2) // cell**2
    return ImageRule(
        cell=cell, view_tokens=tokens, fit=Fit.AREA_BETWEEN, least_area=least, most_area=most
    )


def _with_tiles(rule: ImageRule, tile: int, fewest: int, most: int) -> ImageRule:
    return replace(
        rule, tiling=Tiling.NEAREST_SHAPE, tile=tile, fewest_tiles=fewest, most_tiles=most
    )


def _tiles_above_an_area(settings: dict[str, Any]) -> ImageRule:
    cell = settings["encoder_patch_size"] * settings["downsample_factor"]
    least, most = settings["min_image_tokens"], settings["max_image_tokens"]
    rule = _area_between(cell, least * cell**2, most * cell**2)
    rule = replace(rule, view_tokens=most, fewest_cells=1)
    if not settings["do_image_splitting"]:
        return rule
    tile = settings["tile_size"]
    return replace(
        _with_tiles(rule, tile, settings["min_tiles"], settings["max_tiles"]),
        view_tokens=max(most, (tile // cell) ** 2),
        tiled_above=int(rule.most_area * settings["max_pixels_tolerance"]),
        has_whole=settings["use_thumbnail"],
    )
