"""`make test-swift`: runs the Swift package's tests on a model, and what Python says with it."""

import copy
import dataclasses
import json
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import ziglang

from anodize import tasks
from anodize.llm import Conversation, ExportedModel, Image, Sampler, export_model
from tests.llm.models import tiny_model, tiny_tokenizer
from tests.tasks import pictures, recordings, sentences

ROOT = Path(__file__).parents[2]
SYSTEM = "Answer briefly."
PROMPTS = ("What is the capital of France?", "And of Italy?")
MAX_TOKENS = 12
# As the Swift tests' tokenizer writes it.
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def export_tiny_model(folder):
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=192)
    # With its end token suppressed, a reply goes on until something else stops it.
    model.generation_config.update(
        do_sample=True, temperature=0.5, top_p=0.75, repetition_penalty=1.2, suppress_tokens=[1]
    )
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = TEMPLATE
    export_model(
        model, folder / "model.pte", None, tokenizer=tokenizer, dtype=torch.float32, chunk=16
    )


def write_replies(folder, model, **others):
    conversation = Conversation(model, system=SYSTEM)
    turns = []
    for prompt in PROMPTS:
        # The last to be written holds all turns but one.
        conversation.save(folder / "python.chat")
        reply = "".join(conversation.reply(prompt, MAX_TOKENS))
        statistics = conversation.statistics
        counts = {
            "promptTokens": statistics.prompt_tokens,
            "reusedTokens": statistics.reused_tokens,
        }
        turns.append({"prompt": prompt, "reply": reply, **counts})
    replies = {"system": SYSTEM, "maxTokens": MAX_TOKENS, "turns": turns, **others}
    (folder / "replies.json").write_text(json.dumps(replies))
    return turns


def write_tasks(folder):
    """An embedding model and a speech model, and what Python gets from them."""
    with tempfile.TemporaryDirectory() as temporary:
        sources = {
            "embedder": sentences.save_checkpoint(
                Path(temporary, "sentences"), default="passage", tokenizer=tiny_tokenizer()
            ),
            "transcriber": recordings.save_checkpoint(Path(temporary, "whisper")),
        }
        for name, source in sources.items():
            tasks.export_model(
                source, folder / f"{name}.pte", None, dtype=torch.float32, target="cpu"
            )
    samples = recordings.sound(1.5)
    segments = tasks.Transcriber(folder / "transcriber.pte").transcribe(samples).segments
    results = {
        "texts": sentences.TEXTS,
        "vectors": tasks.Embedder(folder / "embedder.pte").embed(sentences.TEXTS).tolist(),
        "samples": samples.tolist(),
        "segments": list(map(dataclasses.asdict, segments)),
    }
    (folder / "tasks.json").write_text(json.dumps(results))


def write_images(folder):
    """A vision-language model, and what Python says of two images with it."""
    with tempfile.TemporaryDirectory() as source:
        pictures.save_checkpoint(source)
        tasks.export_model(source, folder / "vision.pte", None, dtype=torch.float32, target="cpu")
    model = ExportedModel(folder / "vision.pte")
    images = [Image.of(pictures.picture(0, 50, 17)), Image.of(pictures.picture(1, 23, 61))]
    conversation, replies = Conversation(model), []
    for question, image in zip(("What is this?", "And this?"), images, strict=True):
        # The last to be written holds the first turn.
        conversation.save(folder / "image.chat")
        replies.append("".join(conversation.reply(question, 8, images=[image])))
    spelling = [{"role": "assistant", "content": "<image>"}, pictures.user("<image>", images[0])]
    spelled = [id for id in model.prompts.encode(spelling) if id in model.prompts.control_ids]
    results = {"images": images, "replies": replies, "spelled": spelled}
    (folder / "images.json").write_text(json.dumps(results, default=Image.to_json))


def swift_test(folder, *options):
    """Gives the exit status."""
    environment = {
        **os.environ,
        "ANODIZE_FIXTURE": str(folder),
        "ANODIZE_SIMULATOR_ZIG": str(Path(ziglang.__path__[0], "zig")),
    }
    command = "swift test --package-path swift --scratch-path build/swift"
    strict = ("-Xswiftc", "-warnings-as-errors")
    return subprocess.call([*command.split(), *strict, *options], cwd=ROOT, env=environment)


def main():
    folder = ROOT / "build/swift-fixture"
    folder.mkdir(parents=True, exist_ok=True)
    export_tiny_model(folder)
    model = ExportedModel(folder / "model.pte")
    sampler = Sampler(0.9, top_k=20, top_p=0.9, repetition_penalty=1.3, seed=7)
    sampled = "".join(Conversation(model, sampler, system=SYSTEM).reply(PROMPTS[0], MAX_TOKENS))
    readme = "".join(Conversation(model).reply("Name three rivers."))
    write_replies(folder, model, sampled=sampled, readme=readme)
    write_tasks(folder)
    write_images(folder)
    golden = ROOT / "tests/llm/golden/version1.pte.xz"
    (folder / "version1.pte").write_bytes(lzma.decompress(golden.read_bytes()))
    return swift_test(folder)


if __name__ == "__main__":
    sys.exit(main())
