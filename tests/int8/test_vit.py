import sys
from pathlib import Path

import pytest
import skimage.data
import torch
from executorch.exir import to_edge
from transformers import (
    AutoModelForImageClassification,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessorPil,
)

import anodize
from examples import vit_int8
from tests.int8.pt2e import integer_dispatches
from tests.support import Loaded, relative_error

VIT = "google/vit-base-patch16-224"
FOLDER = Path(skimage.data.data_dir)
PHOTOGRAPHS = ["chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"]
CALIBRATION = ["astronaut.png", "camera.png", "coins.png", "ihc.png", "hubble_deep_field.jpg"]


def test_the_example_exports_a_classifier_and_picks_its_class(tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = ViTConfig(num_hidden_layers=1, image_size=32, num_labels=4, **sizes)
    model = ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    output, cat = tmp_path / "vit.pte", FOLDER / "chelsea.png"
    monkeypatch.setattr(sys, "argv", ["", str(output), str(cat), "--model", str(tmp_path)])
    vit_int8.main()

    best = int(model(*vit_int8.pixels(tmp_path, [cat])).logits.argmax())
    assert capsys.readouterr().out == f"chelsea.png: LABEL_{best}\n"
    explanation = Loaded(output.read_bytes()).explain()
    assert (explanation.partitions, explanation.outside) == (1, [])


def multiplies(program):
    return sum("aten.mul." in getattr(node.target, "__name__", "") for node in program.graph.nodes)


@pytest.mark.slow
@torch.no_grad()
def test_vit_base_is_one_partition_of_integer_products_and_picks_float32s_class():
    model = AutoModelForImageClassification.from_pretrained(VIT)
    images = vit_int8.pixels(VIT, [FOLDER / name for name in PHOTOGRAPHS])
    converted = vit_int8.quantize(model, vit_int8.pixels(VIT, [FOLDER / n for n in CALIBRATION]))
    loaded = Loaded(vit_int8.lower(converted, images[0]))

    explanation = loaded.explain()
    assert (explanation.partitions, explanation.outside) == (1, [])
    assert len(loaded.data) < 89e6
    assert explanation.dispatches <= 12 * 9 + 4
    integers = integer_dispatches(loaded)
    assert len(integers) == 12 * 6 + 2
    attention = [d for d in integers if " 64x197 " in d.label or " 197x64 " in d.label]
    assert [(d.reads[0], d.writes) for d in attention] == [("int8", ["int8"])] * 24

    edge = to_edge(torch.export.export(converted, (images[0],))).exported_program()
    assert multiplies(edge) == 12
    assert multiplies(anodize.FoldScalePass()(edge).exported_program) == 0

    # A code that rounds the other way moves many after it. How far that goes shows in eager itself
    # when its input moves by a few of float32's last digits.
    ours, eagers = [], []
    for image in images:
        logits, expected = loaded(image), converted(image).logits
        assert logits.argmax() == model(image).logits.argmax()
        ours.append(relative_error(logits, expected))
        eagers.append(relative_error(converted(image * (1 + 1e-6) + 1e-6).logits, expected))
    assert sum(ours) < 1.5 * sum(eagers), (ours, eagers)
    print(f"distance from the converted model: delegate {ours}, eager {eagers}")
