"""Quantizes an image classifier to static int8, exports it, and classifies with the delegate.

python examples/vit_int8.py vit.pte photo.jpg ... --calibration other.jpg ...
"""

import argparse
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from PIL import Image
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from transformers import AutoImageProcessor, AutoModelForImageClassification

import anodize


def pixels(model: str, paths: list[Path]) -> list[torch.Tensor]:
    processor = AutoImageProcessor.from_pretrained(model)
    images = (Image.open(path).convert("RGB") for path in paths)
    return [processor(image, return_tensors="pt").pixel_values.contiguous() for image in images]


@torch.no_grad()
def quantize(model: torch.nn.Module, calibration: list[torch.Tensor]) -> torch.nn.Module:
    graph = torch.export.export(model, (calibration[0],)).module()
    observed = prepare_pt2e(graph, anodize.AnodizeQuantizer())
    for image in calibration:
        observed(image)
    return convert_pt2e(observed)


def lower(model: torch.nn.Module, example: torch.Tensor) -> bytes:
    exported = torch.export.export(model, (example,))
    edge = to_edge_transform_and_lower(exported, partitioner=[anodize.AnodizePartitioner()])
    return edge.to_executorch().buffer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--calibration", type=Path, nargs="+", help="by default, the images")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    options = parser.parse_args()

    images = pixels(options.model, options.images)
    calibration = pixels(options.model, options.calibration or options.images)
    model = AutoModelForImageClassification.from_pretrained(options.model, dtype=torch.float32)
    options.output.write_bytes(lower(quantize(model, calibration), images[0]))

    classify = Runtime.get().load_program(options.output).load_method("forward")
    for path, image in zip(options.images, images, strict=True):
        (logits,) = classify.execute([image])
        print(f"{path.name}: {model.config.id2label[int(logits.argmax())]}")


if __name__ == "__main__":
    main()
