"""The stages of `anodize generate --image` that come before the language model, for SmolVLM-256M.

An image takes the encoder once for each of its views. PyTorch runs the same layers in float16.
"""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.cases import MODEL_TOLERANCE, ModuleCase
from benchmarks.modules import Network

_SMOLVLM = {
    "image_size": 512,
    "patch_size": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_TINY = dict(zip(_SMOLVLM, (16, 4, 64, 64, 1, 1), strict=True))
_MERGED = 4  # patches along each side of a token
_TEXT_SIZE = 576
_LANCZOS = 3


def _viewer(**sizes: int) -> nn.Module:
    """One width stands in for those that calibration would choose."""
    from transformers import AutoModel, Idefics3Config

    from anodize.llm import Quantization
    from anodize.llm.progress import silent
    from anodize.tasks.encoders import Mixed
    from anodize.tasks.image_calibration import quantize_encoder
    from anodize.tasks.image_rule import ImageRule
    from anodize.tasks.image_viewer import Viewer

    text = {"hidden_size": _TEXT_SIZE, "num_hidden_layers": 0, "vocab_size": 8}
    config = Idefics3Config(vision_config=sizes, text_config=text, scale_factor=_MERGED)
    model = AutoModel.from_config(config).eval().requires_grad_(False)
    model.text_model = nn.Module()
    settings = {"do_normalize": True, "image_mean": 127.5, "image_std": 127.5}
    example = {"pixel_values": torch.empty(1, 1, 3, *[sizes["image_size"]] * 2)}
    viewer = Viewer(model, ImageRule(), settings, example)
    quantize_encoder(viewer, Quantization(6, 64, calibrated=False), torch.half, silent)
    return Mixed(viewer, torch.half, {})


class _PeerViewer(Network):
    """SigLIP has the same layers, without the masks that a CUDA graph could not hold."""

    def __init__(self, **sizes: int) -> None:
        names = ("siglip_vision_model", ["pixel_values"], "last_hidden_state")
        super().__init__(*names, vision_use_head=False, **sizes)
        self.side, self.tokens = sizes["image_size"], sizes["image_size"] // sizes["patch_size"]
        self.adapter = nn.Linear(sizes["hidden_size"] * _MERGED**2, _TEXT_SIZE, False).half()

    def forward(self, pixels: Tensor, _: Tensor) -> Tensor:
        planes = pixels.view(1, self.side, self.side, 3).permute(0, 3, 1, 2).half() / 127.5 - 1
        across = self.tokens // _MERGED
        patches = super().forward(planes).view(across, _MERGED, across, -1)
        return self.adapter(patches.transpose(1, 2).reshape(across**2, -1))


def _pixels(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _encode(name: str, sizes: dict[str, int]) -> ModuleCase:
    side = sizes["image_size"]
    return ModuleCase(
        f"see/{name}/encoder",
        partial(_viewer, **sizes),
        lambda: [_pixels(1, 3 * side**2), torch.tensor([side])],
        partial(_PeerViewer, **sizes),
        tolerance=MODEL_TOLERANCE,
        copies=1,
    )


class _Resize(nn.Module):
    """The first and largest of an image's resizings, whole. The engine does it strip by strip."""

    def __init__(self, width: int, height: int) -> None:
        super().__init__()
        self.lengths = width, height

    def forward(self, image: Tensor) -> Tensor:
        for length in self.lengths:
            image = torch.ops.anodize.resample(image, length, _LANCZOS)
        return image


def _resize(width: int, height: int, longest: int) -> ModuleCase:
    build = partial(_Resize, longest, longest * height // width)
    name = f"see/resize/{width}x{height}"
    return ModuleCase(name, build, lambda: [_pixels(height, width, 3)], copies=1)


CASES = [_resize(640, 480, 2048), _resize(4032, 3024, 2048), _encode("smolvlm-256m", _SMOLVLM)]
SMOKE_CASES = [_resize(12, 9, 16), _encode("tiny", _TINY)]
