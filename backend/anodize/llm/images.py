"""The images of a conversation: reading them, saving them, and their text in a prompt."""

import base64
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import Base
from PIL.Image import Transpose

from anodize.errors import InputError, blaming_input
from anodize.llm import engine

# In a message: the images that stand before its text.
IMAGES = "images"
LONGEST_SIDE = 16384  # ANODIZE_IMAGE_LONGEST_SIDE
_MOST_PIXELS = 2**27
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# By EXIF's orientation.
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Image:
    """Bytes of red, green and blue, in rows from the top."""

    width: int
    height: int
    pixels: bytes = field(repr=False)

    def __post_init__(self) -> None:
        _check_size("the image", self.width, self.height)
        if not isinstance(self.pixels, bytes) or len(self.pixels) != 3 * self.width * self.height:
            raise InputError(f"an image of {self.width} by {self.height} needs 3 bytes to a pixel")

    @classmethod
    def of(cls, source: "ImageSource") -> "Image":
        """From a file, one of Pillow's images, or uint8 [height, width] with any channels last."""
        if isinstance(source, Image):
            return source
        if isinstance(source, str | os.PathLike):
            return _read(Path(source))
        with blaming_input("cannot use the image"):
            if not isinstance(source, PIL.Image.Image):
                array = np.asarray(source)
                has_pixels = array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))
                if array.dtype != np.uint8 or not has_pixels:
                    raise InputError(
                        "an image must be a path, one of Pillow's images, or uint8 "
                        f"[height, width, 3], not {array.dtype} {list(array.shape)}"
                    )
                source = PIL.Image.fromarray(array)
            return _upright(source, "the image")

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "pixels": base64.b64encode(self.pixels).decode()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Image":
        return cls(saved["width"], saved["height"], base64.b64decode(saved["pixels"]))


ImageSource = Image | str | os.PathLike[str] | PIL.Image.Image | np.ndarray


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    return [image for message in messages for image in message.get(IMAGES, ())]


def _check_size(name: str, width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InputError(f"{name} has no pixels")
    if max(width, height) > LONGEST_SIDE or width * height > _MOST_PIXELS:
        raise InputError(f"{name} is too large: {width:,} by {height:,} pixels. {_LIMITS}")


_LIMITS = f"An image can have {_MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} on a side"


def _read(path: Path) -> Image:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file, blaming_input(f"{path} is damaged"), warnings.catch_warnings():
        # Pillow warns of a size that is within our limit, and of tags that we do not read.
        warnings.filterwarnings("ignore", module="PIL")
        if not file.peek(1):
            raise InputError(f"{path} is empty")
        try:
            return _upright(PIL.Image.open(file, formats=_FORMATS), str(path))
        except PIL.Image.DecompressionBombError as error:
            raise InputError(f"{path} is too large. {_LIMITS}") from error
        except PIL.UnidentifiedImageError as error:
            raise InputError(
                f"{path} is damaged, or is none of these formats: {', '.join(_FORMATS)}"
            ) from error


def _upright(image: PIL.Image.Image, name: str) -> Image:
    """As a viewer shows it: turned as its EXIF data says, and on white where it is transparent."""
    _check_size(name, *image.size)
    # Pillow holds a PPM file's 16 bits in 32.
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise InputError(f"{name} has signed or 32-bit pixels, whose range is unknown")
    image.load()
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return Image(*image.size, image.convert("RGB").tobytes())


def _turn(image: PIL.Image.Image) -> Transpose | None:
    """Pillow's `exif_transpose` fails on a flaw in any other tag, which viewers ignore."""
    with suppress(Exception):
        return _TURNS[image.getexif()[Base.Orientation]]
    return None


def _in_8_bits(grey: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion would make white of every level above 255."""
    levels = np.asarray(grey)
    is_clear = levels == grey.info.get("transparency", -1)
    return PIL.Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))


@dataclass(frozen=True)
class ImageText:
    """How a model's prompts show images. All but `rule` is "images" in its tokenizer's config."""

    rule: bytes
    # What the chat template writes for an image.
    placeholder: str
    # What stands for each of an image's tokens.
    token: str
    # By "ROWSxCOLUMNS" of tiles: the texts before, between and after the views.
    layouts: Mapping[str, list[str]]
    # Whether the template takes even a plain text as a list of parts.
    needs_parts: bool

    def text_of(self, image: Image) -> str:
        plan = engine.plan_image(self.rule, image.width, image.height)
        if not (layout := self.layouts.get(plan.grid)):
            raise InputError(f"the model has no prompt for an image of {plan.grid} tiles")
        runs = [self.token * count for count in [*plan.view_tokens, 0]]
        return "".join(text + run for text, run in zip(layout, runs, strict=True))

    def expand(self, text: str, images: list[Image]) -> str:
        """With the images in place of the first placeholders."""
        first, *rest = text.split(self.placeholder, len(images))
        return first + "".join(self.text_of(x) + then for x, then in zip(images, rest))  # noqa: B905

    def for_template(self, message: Mapping[str, Any]) -> dict[str, Any]:
        shown = {key: value for key, value in message.items() if key != IMAGES}
        parts = [{"type": "image"} for _ in message.get(IMAGES, ())]
        if parts or self.needs_parts:
            shown["content"] = [*parts, {"type": "text", "text": message["content"]}]
        return shown
