"""Keeps ExecuTorch's passes from narrowing a convolution's dynamic batch.

They trace with fake tensors, whose convolution asks which CPU library would run it. Two of those
prefer batches of 16 or more, and the question silently confines the batch to one side of that.
"""

import logging

import torch
from torch.export import ExportedProgram
from torch.fx import Node

logger = logging.getLogger("anodize")


def protect_dynamic_batch(program: ExportedProgram) -> None:
    """Turns those libraries off. The last such pass is in `to_executorch`, after all our hooks."""
    if any(map(_convolves_dynamic_batch, program.graph.nodes)):
        logger.warning("Turning torch.backends.mkldnn and nnpack off, to keep the batch dynamic")
        torch.backends.mkldnn.set_flags(False, _fp32_precision=None)
        torch.backends.nnpack.set_flags(False)


def _convolves_dynamic_batch(node: Node) -> bool:
    is_convolution = str(node.target).startswith(("aten.conv", "aten._conv"))
    return is_convolution and isinstance(node.meta["val"].shape[0], torch.SymInt)
