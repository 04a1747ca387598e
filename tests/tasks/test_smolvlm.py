"""A real vision-language model, on real photographs."""

from importlib.resources import files

import PIL.Image
import pytest
import torch

from anodize import tasks
from anodize.llm import Conversation, ExportedModel
from tests.tasks.pictures import Original, user

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = files("skimage.data") / "coffee.png"
QUESTION = "Describe this photograph."


@pytest.mark.slow
def test_float32_gives_transformers_text(tmp_path):
    tasks.export_model(NAME, tmp_path / "model.pte", None, dtype=torch.float32)
    conversation = Conversation(ExportedModel(tmp_path / "model.pte"))
    reply = "".join(conversation.reply(QUESTION, 64, images=[PHOTO]))
    print(reply, conversation.statistics)
    expected = Original(NAME).reply([user(QUESTION, PIL.Image.open(PHOTO))], 64)
    assert reply == expected.removesuffix("<end_of_utterance>")
    assert "coffee" in reply or "espresso" in reply
