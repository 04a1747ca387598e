"""Image files as people save them, and the resizing that a file does."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from executorch.runtime import Runtime
from torchvision.transforms.v2 import functional

from anodize import AnodizePartitioner
from anodize.llm import Image, InputError
from anodize.llm.lowering import lower
from anodize.ops.resample import FILTERS
from anodize.tasks.vision import Resampler
from tests.tasks.pictures import picture

PHOTO = picture(0, 40, 24)
PIXELS = np.asarray(PHOTO)


def read(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    found = Image.of(tmp_path / name)
    return np.frombuffer(found.pixels, np.uint8).reshape(found.height, found.width, 3).astype(int)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff", "a.webp", "a.ppm"])
def test_a_lossless_file_gives_its_pixels(name, tmp_path):
    assert (read(tmp_path, PHOTO, name, lossless=True) == PIXELS).all()
    assert Image.of(PHOTO) == Image.of(PIXELS) == Image.of(str(tmp_path / name))


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_is_turned_as_its_exif_data_says(orientation, turns, mode, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    stored = PIL.Image.fromarray(np.rot90(PIXELS, turns)).convert(mode)
    found = read(tmp_path, stored, "a.jpg", exif=exif, quality=100, subsampling=0)
    assert abs(found - PIXELS).max() <= 4


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_every_orientation_is_pillows(name, tmp_path):
    for orientation in range(10):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        tagged = PHOTO.copy()
        tagged.info["exif"] = exif.tobytes()
        expected = np.asarray(PIL.ImageOps.exif_transpose(tagged))
        assert np.array_equal(read(tmp_path, PHOTO, name, exif=exif), expected)


def test_a_flaw_in_the_exif_data_does_no_harm(tmp_path):
    upside_down, resolution_as_text = (0x0112, 3, 1, b"\3"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (upside_down, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert (read(tmp_path, PHOTO, "a.png", exif=exif) == PIXELS[::-1, ::-1]).all()
    assert (read(tmp_path, PHOTO, "a.png", exif=b"Exif\0\0of no use") == PIXELS).all()


def test_what_is_transparent_is_white(tmp_path):
    black = np.zeros((1, 3, 4), np.uint8)
    black[0, :, 3] = 0, 128, 255
    for mode in ("RGBA", "LA"):
        found = read(tmp_path, PIL.Image.fromarray(black).convert(mode), "a.png")
        assert found[0].tolist() == [[255] * 3, [127] * 3, [0] * 3]
    for mode in ("P", "I;16"):
        assert (read(tmp_path, PIL.Image.new(mode, (2, 2)), "a.png", transparency=0) == 255).all()


def test_grey_of_8_or_16_bits(tmp_path):
    grey = PIXELS[..., 0]
    for levels in (grey, grey.astype(np.uint16) * 257):
        for name in ("a.png", "a.tiff", "a.pgm"):
            assert (read(tmp_path, PIL.Image.fromarray(levels), name) == grey[..., None]).all()


def saved(format):
    PHOTO.save(file := io.BytesIO(), format)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header has that size."""
    png = saved("PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"Not an image.\n", "is damaged, or is none of these formats: JPEG, PNG"),
        (saved("PNG")[:-200], "is damaged: image file is truncated"),
        (saved("JPEG")[:-60], "is damaged: image file is truncated"),
        (claiming(16385, 2), "is too large: 16,385 by 2 pixels"),
        (claiming(12000, 12000), "is too large: 12,000 by 12,000 pixels"),
        (claiming(60000, 60000), "is too large. An image can have 134,217,728 pixels"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else value,
)
def test_a_file_that_cannot_be_used_is_refused_by_its_cause(data, cause, tmp_path):
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match=rf"a\.png {cause}"):
        Image.of(tmp_path / "a.png")


def test_other_things_that_are_no_image(tmp_path):
    for source, cause in [
        (tmp_path / "missing.png", "No such file"),
        (tmp_path, "Is a directory"),
        (PIXELS / 255, r"not float64 \[24, 40, 3\]"),
        (PIXELS.transpose(2, 0, 1), r"not uint8 \[3, 24, 40\]"),
        (PIXELS.flatten(), r"not uint8 \[2880\]"),
        (PHOTO.convert("I"), "32-bit pixels, whose range is unknown"),
        (PIXELS[:0], "has no pixels"),
    ]:
        with pytest.raises(InputError, match=cause):
            Image.of(source)


@pytest.mark.parametrize("radius", FILTERS)
def test_resizing_gives_torchvisions_bytes(radius):
    edge = lower({"forward": Resampler(radius).export()}, AnodizePartitioner(target="apple"))
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    generator = torch.Generator().manual_seed(0)
    for height, width, *size in [(37, 50, 48, 16), (1, 1, 5, 3), (9, 4032, 1, 100), (2, 9, 2, 9)]:
        image = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator)
        filter = functional.InterpolationMode(FILTERS[radius])
        expected = functional.resize(image.permute(2, 0, 1), size, filter).permute(1, 2, 0)
        for length in reversed(size):
            image = method.execute([image, torch.zeros(length, dtype=torch.uint8)])[0].clone()
        assert image.equal(expected)
