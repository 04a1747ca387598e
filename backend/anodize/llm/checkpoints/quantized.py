"""Checkpoints with a `quantization_config`: GPTQ, AWQ, compressed-tensors, torchao and others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from anodize.errors import InputError
from anodize.llm.checkpoints import layouts, torchao_tensors
from anodize.llm.checkpoints.checkpoint import Tensors
from anodize.llm.checkpoints.safetensors_folder import FolderCheckpoint
from anodize.llm.memory import release_pages

_METHODS = (
    "auto-round",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "mxfp4",
    "torchao",
)
# Activations and the cache are not quantized here, so their parameters are not needed.
_OF_ACTIVATIONS = tuple(
    f".{tensor}_{parameter}"
    for tensor in ("input", "output", "activation", "q", "k", "v")
    for parameter in ("scale", "zero_point", "global_scale", "scale_ub")
)
_Layout = Callable[[layouts.Layer, dict[str, Any]], Tensor]


class QuantizedCheckpoint(FolderCheckpoint):
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        super().__init__(name, settings)
        self.scheme = scheme = settings["quantization_config"]
        self.method = scheme.get("quant_method")
        if self.method not in _METHODS:
            raise InputError(
                f"{name} is quantized with {self.method}, which cannot be imported; export the "
                f"model that it was made from. These can: GGUF, MLX, {', '.join(_METHODS)}"
            )
        packing = str(scheme.get("version", "gemm")).lower() if self.method == "awq" else "gemm"
        if packing != "gemm":
            raise InputError(f"{name} has AWQ's {packing} layout; only gemm can be imported")
        if scheme.get("transform_config"):
            raise InputError(f"{name} rotates its activations as it runs, which is not imported")

    def tensors(self, skeleton: PreTrainedModel) -> Tensors:
        stored = {key: x for key, x in self.read().items() if not key.endswith(_OF_ACTIVATIONS)}
        if self.method == "torchao":
            stored = torchao_tensors.restored(stored, self.metadata)
        transposed = {name for name, x in skeleton.named_modules() if isinstance(x, Conv1D)}
        names = skeleton.state_dict().keys()
        for key in list(stored):
            if key not in stored or not (found := self._layout(key, stored)):
                continue
            stem, name, layout = found
            codes = stored[key]
            with self.reading(key):
                matrix = layout(layouts.Layer(stem, stored, self.expanded), self.scheme)
            if type(codes) is Tensor:
                release_pages(codes)
            layer = name.removesuffix(".weight")
            is_conv1d = {layer, f"{skeleton.base_model_prefix}.{layer}"} & transposed
            stored[name] = matrix.T if is_conv1d else matrix
            # Some GPTQ writers give every layer a bias, of zeros where the model has none.
            bias = f"{layer}.bias"
            if bias in stored and name in names and bias not in names and not stored[bias].any():
                del stored[bias]
        for key, tensor in stored.items():
            if key.endswith(".weight") and not tensor.is_floating_point():
                raise InputError(f"the tensor {key} of {self.name} has codes but no scales")
        return stored

    def _layout(self, key: str, stored: Tensors) -> tuple[str, str, _Layout] | None:
        """If `key` has a matrix's codes: its parts' common stem, its own name, and its reader."""
        if key.endswith(".qweight"):
            is_awq = "awq" in self.scheme.get("packing_format", self.method)
            stem = key.removesuffix("qweight")
            return stem, f"{stem}weight", layouts.awq if is_awq else layouts.gptq
        if key.endswith(".weight_packed"):
            stem = key.removesuffix("_packed")
            return stem, stem, layouts.compressed
        if key.endswith("_blocks") and self.method == "mxfp4":
            stem = key.removesuffix("_blocks")
            return stem, stem, layouts.gpt_oss
        if self.method == "torchao":
            return (key, key, torchao_tensors.matrix) if type(stored[key]) is not Tensor else None
        if f"{key}.absmax" in stored:
            return key, key, layouts.bitsandbytes
        if key.endswith(".weight") and stored[key].dtype is torch.int8:
            return key, key, layouts.int8
        is_fp8 = stored[key].dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        return (key, key, layouts.fp8) if is_fp8 and "_scale" not in key else None
