"""`anodize::resample`: one of the two passes that resize an image of bytes, as torchvision does.

The kernel here serves eager PyTorch, and is the definition.
"""

import torch
from torch import Tensor
from torch.nn import functional

# PyTorch's name for each filter, by how many pixels it reaches to either side.
FILTERS = {1: "bilinear", 2: "bicubic", 3: "lanczos"}


@torch.library.custom_op("anodize::resample", mutates_args=(), device_types="cpu")
def resample(lines: Tensor, length: int, radius: int) -> Tensor:
    """From uint8 [lines, pixels, channels] to [length, lines, channels], with antialiasing.

    Each line becomes a column, so a second call resizes the other axis and turns the image back.
    """
    planes = lines.permute(2, 0, 1)[None]
    resized = functional.interpolate(
        planes, (len(lines), length), mode=FILTERS[radius], antialias=True
    )
    return resized[0].permute(2, 1, 0).contiguous()


@resample.register_fake
def _(lines: Tensor, length: int, radius: int) -> Tensor:
    return lines.new_empty(length, lines.shape[0], lines.shape[2])
