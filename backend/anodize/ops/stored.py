"""`anodize::stored`: a tensor that the compiler must store, and not compute in its readers."""

import torch
from torch import Tensor


@torch.library.custom_op("anodize::stored", mutates_args=(), device_types="cpu")
def stored(x: Tensor) -> Tensor:
    """A contiguous copy of `x`. It splits work that two kernels can each take a part of."""
    return x.clone(memory_format=torch.contiguous_format)


@stored.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)
