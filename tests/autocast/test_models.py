"""Real models, by way of the example."""

import pytest
import torch
import transformers
from skimage import data

from examples.autocast import compare
from tests.autocast.test_option import LastState


class Logits(LastState):
    def forward(self, image):
        return self.model(image).logits


def vit():
    name = "google/vit-base-patch16-224"
    image = transformers.AutoImageProcessor.from_pretrained(name)(
        data.chelsea(), return_tensors="pt"
    )
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    return Logits(model), (image.pixel_values.contiguous(),)


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A cat sits on the mat.", "Mixed precision should survive the export of a model."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return LastState(model), (torch.tensor(tokens.input_ids), torch.tensor(tokens.attention_mask))


@pytest.mark.slow
@pytest.mark.parametrize("load", [vit, minilm])
def test_float16_halves_the_file_with_no_more_dispatches_and_the_same_answer(load):
    wide, narrow = compare(*load())
    print(wide, narrow)
    assert narrow.file_bytes <= 0.505 * wide.file_bytes
    assert narrow.dispatches <= wide.dispatches
    assert narrow.similarity >= 0.999
