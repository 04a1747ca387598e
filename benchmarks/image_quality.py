"""Usage: python -m benchmarks.image_quality [--file]

What quantizing SmolVLM's image encoder costs, with its language model in float32, or else what a
whole default file costs. Each is scored on the float32 model's own descriptions of photographs.
An image is seen as one view, with no tiles, since the CPU executor takes a minute for each.
"""

import copy
import sys
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from anodize import tasks
from anodize.llm import ExportedModel, Quantization
from anodize.llm.float32 import Float32Math
from anodize.llm.progress import silent
from anodize.tasks.image_calibration import quantize_encoder
from anodize.tasks.image_rule import ImageRule
from anodize.tasks.image_viewer import Viewer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PHOTOS = ("page.png", "chelsea.png", "astronaut.png", "coffee.png", "rocket.jpg", "camera.png")
_REPLY_TOKENS = 64
_EXPORTS = Path(__file__).parents[1] / "build/benchmarks/cache/exports"
# Each with the bits to a weight that calibration may spend.
_ENCODERS = {
    "plain, 8 bits": (Quantization(8, calibrated=False), 0),
    "plain, 6 bits in groups of 64": (Quantization(6, 64, calibrated=False), 0),
    "plain, 4 bits": (Quantization(4, calibrated=False), 0),
    "calibrated, 6.5 bits": (Quantization(), 6.5),
    "calibrated, 4.5 bits": (Quantization(), 4.5),
}


def untiled_export(folder: Path) -> Path:
    """The default export, which is kept in `folder`, with the processor's tiles turned off."""
    path = folder / "smolvlm-untiled.pte"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as source:
            AutoModelForImageTextToText.from_pretrained(MODEL).save_pretrained(source)
            AutoProcessor.from_pretrained(MODEL, do_image_splitting=False).save_pretrained(source)
            tasks.export_model(source, path)
    return path


def _described(
    model: Any, processor: Any, photo: str
) -> tuple[PIL.Image.Image, Any, Tensor, Tensor]:
    """The image, the model's inputs, the prompt with its reply, and the reply's logits."""
    image = PIL.Image.open(str(files("skimage.data") / photo)).convert("RGB")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]
    options = {
        "add_generation_prompt": True,
        "tokenize": True,
        "return_dict": True,
        "return_tensors": "pt",
    }
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
    written = model.generate(
        **inputs, max_new_tokens=_REPLY_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    return image, inputs, written.sequences[:, :-1], torch.cat(written.logits)


def _scored(pairs: list[tuple[Tensor, Tensor]]) -> str:
    ours, theirs = (torch.cat(each).log_softmax(-1) for each in zip(*pairs, strict=True))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    return f"KL {divergence:.4f}, top-1 agreement {agreement:.1%} over {len(ours)} tokens"


@torch.no_grad()
def _score_encoders(model: Any, processor: Any) -> None:
    described = [_described(model, processor, photo) for photo in _PHOTOS]
    text_model, model.model.text_model = model.model.text_model, None
    for name, (settings, bits) in _ENCODERS.items():
        encoder = copy.deepcopy(model.model)
        example = dict(described[0][1])
        viewer = Viewer(encoder, ImageRule(), processor.image_processor.to_dict(), example)
        with torch.enable_grad():
            quantize_encoder(viewer, settings, torch.half, silent, bits or 8)
        size = sum(tensor.nbytes for tensor in encoder.state_dict().values())
        encoder.float()
        pairs = []
        for _, inputs, tokens, expected in described:
            embeddings = text_model.get_input_embeddings()(tokens)
            with Float32Math():
                features = viewer.features({"pixel_values": inputs["pixel_values"]})
            embeddings[tokens == model.config.image_token_id] = features
            states = text_model(inputs_embeds=embeddings).last_hidden_state[0, -len(expected) :]
            pairs.append((model.lm_head(states), expected))
        print(f"{name}: {size / 1e6:.1f} MB, {_scored(pairs)}", flush=True)


def _score_file(model: Any, processor: Any, exported: ExportedModel) -> None:
    pairs = []
    for photo in _PHOTOS[:2]:
        image, _, tokens, expected = _described(model, processor, photo)
        ends = range(tokens.shape[1] - len(expected) + 1, tokens.shape[1] + 1)
        logits = [exported.next_logits(tokens[0, :end].tolist(), [image]) for end in ends]
        pairs.append((torch.stack(logits), expected))
    print(f"{exported.path.stat().st_size / 1e6:.1f} MB, {_scored(pairs)}")


def main() -> None:
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    if "--file" in sys.argv:
        _score_file(model, processor, ExportedModel(untiled_export(_EXPORTS)))
    else:
        _score_encoders(model.requires_grad_(False), processor)


if __name__ == "__main__":
    main()
