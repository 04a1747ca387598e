import contextlib
import functools
import itertools
import json
import random

import numpy as np
import pytest
import torch

from anodize import tasks
from anodize.explain import explain
from anodize.llm import Conversation, ExportedModel, Image, InputError, Quantization, Sampler
from anodize.llm.engine import Session
from anodize.tasks.image_rule import rule_of
from tests.simulator.metal import INTERNAL, simulator
from tests.support import relative_error
from tests.tasks import pictures
from tests.tasks.pictures import IMAGE, Original, picture, user

QUESTION = "What is it?"
WIDE, TALL, LARGE = picture(0, 50, 17), picture(1, 23, 61), picture(2, 100, 70)
OTHER_WIDE = picture(4, 50, 17)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a kind of model, as a float32 file and in transformers."""

    @functools.cache
    def export(kind):
        folder = pictures.save_checkpoint(tmp_path_factory.mktemp(kind), kind)
        # Views then straddle the passes, except where they must not.
        chunk = {"gemma4": 70, "gemma3": 6}.get(kind, 13)
        path = folder / "model.pte"
        tasks.export_model(folder, path, None, dtype=torch.float32, chunk=chunk, target="cpu")
        return ExportedModel(path), Original(folder)

    return export


@pytest.fixture
def model(exported):
    return exported("idefics3")[0]


@pytest.fixture
def original(exported):
    return exported("idefics3")[1]


def answer(conversation, text, *images):
    return "".join(conversation.reply(text, 8, images=images)).rstrip("\ufffd")


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


OTHERS = slow("smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava", "internvl")


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5", "gemma4", "lfm2_vl", *OTHERS])
def test_logits_and_replies_are_transformers(kind, exported):
    model, original = exported(kind)
    # Lanczos' weights come from float32 sines, so a rare pixel is a level off.
    tolerance = 5e-4 if kind in ("idefics3", "smolvlm") else 1e-4
    # The second differs from the first only in its pixels.
    for images in ([WIDE], [OTHER_WIDE], [TALL, LARGE], []):
        tokens, expected = original.logits([user(QUESTION, *images)])
        assert relative_error(model.next_logits(tokens, images), expected) < tolerance

    conversation, messages = Conversation(model), []
    for question in (user(QUESTION, WIDE), user("And this?", TALL), user("Why?")):
        reply = answer(conversation, question["content"], *question["images"])
        messages += [question]
        assert reply == original.reply(messages, 8)
        messages += conversation.messages[-1:]
    reused = conversation.statistics.reused_tokens
    assert IMAGE not in model.prompts.encode(conversation.messages)[reused:]


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5", "gemma4", "lfm2_vl"])
def test_images_of_any_size_get_the_processors_tokens(kind, exported):
    model, original = exported(kind)
    chance = random.Random(0)
    sides = [1, 8, 12, 16, 20, 32, 48, 64, *(chance.randint(2, 200) for _ in range(6))]
    for size in itertools.product(sides, repeat=2):
        expected = original.inputs([user(QUESTION, picture(0, 8, 8).resize(size))]).input_ids[0]
        image = Image(*size, bytes(3 * size[0] * size[1]))
        # These tiny encoders have no room for the most cells that a sliver can take.
        is_sliver = max(size) > 16 * min(size)
        with contextlib.suppress(*[InputError] * is_sliver):
            assert model.prompts.encode([user(QUESTION, image)]) == expected.tolist(), size


def test_an_image_whose_size_is_open_is_held_to_the_context():
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    rule = rule_of({"size": size, "patch_size": 16, "merge_size": 2}, 3072)
    assert rule.plan(4032, 3024).view_tokens == [64 * 48]
    assert rule.plan(640, 480).view_tokens == [20 * 15]


def test_the_cache_is_reused_for_the_same_image_only(model, original):
    conversation = Conversation(model)
    reused = []
    for image in (WIDE, WIDE.copy(), OTHER_WIDE):
        conversation.messages = []
        assert answer(conversation, QUESTION, image) == original.reply([user(QUESTION, image)], 8)
        reused.append(conversation.statistics.reused_tokens)
    tokens = original.logits([user(QUESTION, WIDE)])[0]
    assert reused == [0, len(tokens) - 1, tokens.index(IMAGE)]


def test_the_repetition_penalty_and_lookup_are_as_in_transformers(model, original):
    passes = {}
    for penalty, lookup in itertools.product([0.3, 1.5], [False, True]):
        conversation = Conversation(model, Sampler(repetition_penalty=penalty), lookup=lookup)
        reply = "".join(conversation.reply(QUESTION, 64, images=[WIDE])).rstrip("\ufffd")
        assert reply == original.reply([user(QUESTION, WIDE)], 64, repetition_penalty=penalty)
        passes[penalty, lookup] = conversation.statistics.passes
    assert passes[0.3, True] < passes[0.3, False]


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_a_saved_conversation_keeps_its_images(kind, exported, tmp_path):
    model, _ = exported(kind)
    first, second = Conversation(model), Conversation(model)
    answer(first, QUESTION, WIDE)
    first.save(tmp_path / "saved.chat")
    second.restore(tmp_path / "saved.chat")
    assert second.messages == first.messages
    assert answer(second, "Why?") == answer(first, "Why?")
    assert second.statistics.reused_tokens == first.statistics.reused_tokens > 20


def test_an_image_that_was_taken_back_is_not_saved(model, tmp_path):
    conversation = Conversation(model)
    answer(conversation, QUESTION, WIDE)
    del conversation.messages[0]["images"]
    conversation.save(tmp_path / "saved.chat")
    assert (tmp_path / "saved.chat").stat().st_size < 1000


def test_a_saved_file_cannot_name_another_file_as_its_image(model, tmp_path):
    WIDE.save(tmp_path / "private.png")
    note = {"messages": [user(QUESTION, str(tmp_path / "private.png"))]}
    Session(model.engine).save(tmp_path / "saved.chat", json.dumps(note).encode())
    with pytest.raises(InputError, match="holds no messages"):
        Conversation(model).restore(tmp_path / "saved.chat")


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5", "gemma4", "lfm2_vl"])
def test_forgetting_a_turn_forgets_its_image(kind, exported):
    model, original = exported(kind)
    conversation = Conversation(model, forget=True)
    for image in (WIDE, TALL, OTHER_WIDE, picture(5, 17, 50)) * 2:
        reply = answer(conversation, QUESTION, image)
    *asked, _ = conversation.messages
    assert 1 < len(asked) < 15
    messages = [{**m, "images": [_as_pillow(x) for x in m.get("images", ())]} for m in asked]
    assert reply == original.reply(messages, 8)


def _as_pillow(image):
    return pictures.PIL.Image.frombytes("RGB", (image.width, image.height), image.pixels)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_text_that_spells_an_image_token_stays_text(role, model):
    text = "An <image> or <fake_token_around_image> tag"
    messages = [{"role": role, "content": text}, user(QUESTION, Image.of(WIDE))]
    tokens = model.prompts.encode(messages)
    assert tokens.count(IMAGE) == model.prompts.encode(messages[1:]).count(IMAGE)
    assert text in model.tokenizer.decode(tokens)
    assert answer(Conversation(model, messages=messages[:1]), text, WIDE)
    # The session still has the images of turns that it has forgotten.
    assert IMAGE not in model.prompts.encode([messages[0], user(text)])


def test_an_image_needs_no_text(model, original):
    assert answer(Conversation(model), "", WIDE) == original.reply([user("", WIDE)], 8)


def test_an_earlier_image_can_be_replaced(model, original, tmp_path):
    conversation = Conversation(model)
    answer(conversation, QUESTION, WIDE)
    conversation.messages[0]["images"] = [OTHER_WIDE]
    expected = original.reply([*conversation.messages, user("Why?")], 8)
    assert answer(conversation, "Why?") == expected

    conversation.messages[0]["images"] = [TALL]
    conversation.save(tmp_path / "saved.chat")
    conversation.restore(tmp_path / "saved.chat")
    assert conversation.messages[0]["images"] == [Image.of(TALL)]


def test_images_that_are_given_in_another_form_are_refused(model):
    pixels, parts = np.asarray(WIDE), [{"type": "image", "image": WIDE}]
    for prompt, images, cause in [
        (QUESTION, pixels, "must be a list"),
        ([{**user(QUESTION), "images": pixels}], [], "must be a list"),
        ([{"role": "user", "content": parts}], [], 'a string, with images under "images"'),
        ([{**user(QUESTION, WIDE), "role": "system"}], [], "only a user's message"),
    ]:
        with pytest.raises(InputError, match=cause):
            list(Conversation(model).reply(prompt, images=images))


def test_the_engine_refuses_a_prompt_that_does_not_fit_its_images(model, original):
    tokens, expected = original.logits([user(QUESTION, WIDE)])
    last = len(tokens) - tokens[::-1].index(IMAGE)
    for prompt, cause in [
        (tokens[:last], "ends within an image"),
        (tokens[: last - 1] + tokens[last:], "needs a run of 4 image tokens"),
        (tokens[last - 4 :], "lacks some views"),
        ([IMAGE, *tokens], "more image tokens than its images"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.next_logits(prompt, [WIDE])
    assert relative_error(model.next_logits(tokens, [WIDE]), expected) < 1e-4


@pytest.mark.parametrize("nth", [1, 9, 12])
def test_a_fault_while_an_image_is_read_loses_nothing(nth, model, original):
    conversation = Conversation(model)
    simulator().anodize_simulator_fail_command_buffer(nth, INTERNAL)
    with pytest.raises(InputError, match="the GPU failed"):
        answer(conversation, QUESTION, WIDE)
    assert answer(conversation, QUESTION, WIDE) == original.reply([user(QUESTION, WIDE)], 8)


def test_executorchs_runner_still_has_its_method(exported):
    from executorch.runtime import Runtime

    model, original = exported("qwen3_5")
    tokens = torch.tensor([[5, 9, 200]])
    forward = Runtime.get().load_program(model.path).load_method("forward")
    (logits,) = forward.execute([tokens, torch.tensor([0])])
    assert relative_error(logits[0], original.model(tokens).logits[0, -1].detach()) < 1e-4


def test_the_command(anodize_command, model, original, llama_file, tmp_path):
    WIDE.save(wide := tmp_path / "wide.png")
    TALL.save(tall := tmp_path / "tall.png")
    options = ("--image", wide, "--max-tokens", 8)
    result = anodize_command("generate", model.path, QUESTION, *options, "--image", tall)
    assert result.out.rstrip("\ufffd\n") == original.reply([user(QUESTION, WIDE, TALL)], 8)

    lines = f"/image {tall}\n{QUESTION}\n".encode()
    chat = anodize_command("generate", model.path, "--chat", *options, stdin=lines)
    assert chat.out == result.out

    refused = anodize_command("generate", llama_file, QUESTION, *options)
    assert refused.status == 1
    assert refused.err == f"Error: {llama_file} takes no images: it has no image encoder\n"


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("llava_next", {}, "cuts up an image of"),
        ("idefics3", {"context": 16}, "a prompt with a small image has"),
        ("gemma4", {"chunk": 16}, "need a chunk of 70 tokens or more, not 16"),
        ("idefics3", {"quantization": Quantization(size=900_000)}, "leave no room"),
        ("idefics3", {"text_only": True}, "--text-only was given"),
        ("paligemma", {}, "its processor adds more to a prompt"),
    ],
)
def test_what_cannot_take_images_exports_its_text_model(
    kind, options, cause, tmp_path, monkeypatch
):
    exports = []
    monkeypatch.setattr(tasks.vision.llm, "export_model", lambda *_, **x: exports.append(x))
    tasks.export_model(pictures.save_checkpoint(tmp_path, kind), tmp_path / "x.pte", **options)
    assert cause in exports[0]["why_no_images"]
    assert "images" not in exports[0]


def test_text_is_split_as_the_checkpoints_tokenizer_json_says(tmp_path, monkeypatch):
    """SmolVLM names GPT-2's class, which lacks its step for digits."""

    def change(name, **entries):
        path = tmp_path / name
        path.write_text(json.dumps(json.loads(path.read_text()) | entries))

    pictures.save_checkpoint(tmp_path)
    digits = {"type": "Digits", "individual_digits": True}
    words = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    change("tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, words]})
    change("tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<end>")
    exports = []
    monkeypatch.setattr(tasks.vision.llm, "export_model", lambda *_, **x: exports.append(x))
    tasks.export_model(tmp_path, tmp_path / "x.pte")
    splitting = exports[0]["tokenizer"].backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitting.pre_tokenize_str("12")] == ["1", "2"]


@pytest.mark.slow
def test_a_file_without_its_encoder_says_why(anodize_command, tmp_path, caplog):
    folder = pictures.save_checkpoint(tmp_path / "private")
    (folder / "processor_config.json").unlink()
    assert anodize_command("export", folder, "-o", tmp_path / "x.pte", "--no-quantize").status == 0
    assert "The file will take no images, because its processor" in caplog.text
    conversation = Conversation(ExportedModel(tmp_path / "x.pte"))
    assert answer(conversation, QUESTION)
    with pytest.raises(InputError, match="without its encoder, because its processor") as refusal:
        answer(conversation, QUESTION, WIDE)
    assert "private" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("idefics3", {"quantization": Quantization(8), "separate_weights": True}),
        ("qwen3_5", {"quantization": Quantization(8), "dtype": torch.bfloat16}),
        ("gemma4", {"quantization": Quantization(8)}),
        ("lfm2_vl", {"quantization": Quantization(size=4_000_000)}),
    ],
)
def test_a_quantized_file_stays_near(kind, options, tmp_path):
    folder = pictures.save_checkpoint(tmp_path, kind)
    tasks.export_model(folder, tmp_path / "x.pte", **options)
    model, original = ExportedModel(tmp_path / "x.pte"), Original(folder)
    tokens, expected = original.logits([user(QUESTION, WIDE)])
    other = original.logits([user(QUESTION, OTHER_WIDE)])[1]
    error = relative_error(model.next_logits(tokens, [WIDE]), expected)
    assert error < min(0.1, relative_error(other, expected) / 2)


@pytest.mark.slow
def test_an_encoder_with_large_activations_stays_within_float16(tmp_path):
    original = Original(pictures.save_checkpoint(tmp_path))
    layer = original.model.model.vision_model.encoder.layers[0].mlp
    for linear in (layer.fc1, layer.fc2):
        linear.weight.data *= 1000
    original.model.save_pretrained(tmp_path)
    tasks.export_model(tmp_path, tmp_path / "x.pte", None, target="cpu")
    tokens, expected = original.logits([user(QUESTION, WIDE)])
    logits = ExportedModel(tmp_path / "x.pte").next_logits(tokens, [WIDE])
    assert relative_error(logits, expected) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "more"), [("idefics3", 0), ("qwen3_5", 1), ("gemma4", 0)])
def test_only_a_grid_of_positions_adds_a_dispatch_to_a_step(kind, more, tmp_path):
    folder, counts = pictures.save_checkpoint(tmp_path, kind), []
    for text_only in (False, True):
        plain = Quantization(4, calibrated=False)
        tasks.export_model(folder, tmp_path / "x.pte", plain, text_only=text_only)
        counts.append(explain((tmp_path / "x.pte").read_bytes(), "step", 1, 100).dispatches)
    assert counts[0] == counts[1] + more
