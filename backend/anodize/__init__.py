"""Anodize: an ExecuTorch delegate that runs quantized models on Metal.

Importing it registers the backend with ExecuTorch's runtime, and the operators with PyTorch.
"""

import logging

# Importing torchao makes this logger warn about a deprecation that users can do nothing about.
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)

from anodize import native, recipes  # noqa: E402, F401
from anodize.ops import (  # noqa: E402, F401
    context,
    dequantize,
    experts,
    fused_quant,
    low_bit,
    recurrence,
    resample,
    sample,
    stored,
)
from anodize.partitioner import AnodizePartitioner  # noqa: E402
from anodize.passes.fold_scale import FoldScalePass  # noqa: E402
from anodize.preprocess import AnodizeBackend  # noqa: E402
from anodize.quantizer import AnodizeQuantizer  # noqa: E402

native.load()

__all__ = ["AnodizeBackend", "AnodizePartitioner", "AnodizeQuantizer", "FoldScalePass"]
