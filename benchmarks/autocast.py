"""ViT-B/16 and all-MiniLM-L6-v2, with random weights, in float32 and under float16 autocast."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.cases import MODEL_TOLERANCE, ModuleCase
from benchmarks.noise import values

TOKENS = 128


class _Encoder(nn.Module):
    """The region has no effect on CPU tensors, so the reference is float32 either way."""

    def __init__(self, name: str, is_lowered: bool) -> None:
        from transformers import BertConfig, BertModel, ViTConfig, ViTModel

        super().__init__()
        self.is_lowered = is_lowered
        if name == "vit-b16":
            self.model = ViTModel(ViTConfig(), add_pooling_layer=False).eval()
        else:
            config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
            self.model = BertModel(config, add_pooling_layer=False).eval()

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("mps", enabled=self.is_lowered):
            return self.model(x).last_hidden_state


_INPUTS = {
    "vit-b16": lambda: [values(1, 3, 224, 224, dtype=torch.float32)],
    "minilm": lambda: [torch.randint(30522, (1, TOKENS))],
}

CASES = [
    ModuleCase(
        f"autocast/{name}/{variant}",
        partial(_Encoder, name, is_lowered),
        inputs,
        tolerance=MODEL_TOLERANCE,
        copies=1,
    )
    for name, inputs in _INPUTS.items()
    for variant, is_lowered in (("fp32", False), ("fp16", True))
]
