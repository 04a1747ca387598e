"""Every weight of a checkpoint is used, or the checkpoint is refused."""

import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from tokenizers import pre_tokenizers

from anodize.llm import Decoder, InputError, source
from tests.llm.models import logits_of, save, some_tokens, tiny_model
from tests.llm.test_decoder import worst_error
from tests.support import relative_error

VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def change_weights(folder, change):
    weights = change(safetensors.torch.load_file(folder / "model.safetensors"))
    safetensors.torch.save_file(weights, folder / "changed", metadata={"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


def add_weight(folder, name):
    change_weights(folder, lambda weights: {**weights, name: torch.ones(4, 64)})


def assert_refused(folder, cause):
    with pytest.raises(InputError, match=cause):
        source.load_model(str(folder))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.layers.0.self_attn.v_proj.lora_A.weight", "adapter's unused weights.*merge it"),
        ("model.layers.0.self_attn.q_proj.bias", "leaves unused, such as .*q_proj.bias"),
        ("value_head.weight", "leaves unused, such as value_head"),
    ],
)
def test_a_weight_that_the_model_has_no_place_for(folder, name, cause):
    add_weight(folder, name)
    assert_refused(folder, cause)


def test_a_configuration_with_too_few_layers(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    assert_refused(folder, r"9 weights that its config.json leaves unused, such as model.layers.1")


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapters.safetensors"])
def test_an_adapter_beside_the_checkpoint_or_alone(folder, file):
    safetensors.torch.save_file({"lora_A": torch.ones(1)}, folder / file)
    assert_refused(folder, f"adapter, {file}, which would go unused")
    (folder / "config.json").unlink()
    assert_refused(folder, f"adapter, {file}")


def test_a_saved_mask_is_no_weight(folder):
    add_weight(folder, "model.layers.0.attn.masked_bias")
    assert source.load_model(str(folder)).num_parameters() == tiny_model().num_parameters()


def test_a_head_of_its_own_is_used_although_the_configuration_ties_it(folder):
    head = torch.randn(384, 64)
    change_weights(folder, lambda weights: {**weights, "lm_head.weight": head})
    assert source.load_model(str(folder)).lm_head.weight.equal(head)


def multimodal(kind, text, **settings):
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny_model(text).config.to_dict(), **settings
    )
    return transformers.AutoModelForMultimodalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "text", "settings"),
    [
        ("gemma3", "gemma3_text", {"mm_tokens_per_image": 4}),
        ("mistral3", "mistral", {}),
        ("smolvlm", "llama", {"pad_token_id": 0}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(kind, text, settings, tmp_path, caplog):
    whole = multimodal(kind, text, vision_config=dict(VISION), **settings)
    model = source.load_model(str(save(whole, tmp_path)))
    assert "Only the text model" in caplog.text
    assert not any("vision" in name for name in model.state_dict())
    tokens = some_tokens(40)
    assert relative_error(logits_of(model, tokens), logits_of(whole, tokens)) < 1e-5
    assert worst_error(Decoder(model, 40, 8), tokens) < 1e-5

    add_weight(tmp_path, "language_model.model.layers.0.mlp.up_proj.lora_B.weight")
    assert_refused(tmp_path, "adapter's unused weights")


def test_an_image_encoder_from_timm_need_not_be_built(tmp_path):
    text = tiny_model("qwen3")
    config = transformers.FastVlmConfig(text_config=text.config.to_dict())
    config.tie_word_embeddings = False
    config.save_pretrained(save(text, tmp_path))
    change_weights(
        tmp_path,
        lambda weights: {
            "model.vision_tower.timm_model.stem.weight": torch.ones(1),
            **{name.replace("model.", "model.language_model."): weights[name] for name in weights},
        },
    )
    tokens = some_tokens(10)
    model = source.load_model(str(tmp_path))
    assert relative_error(logits_of(model, tokens), logits_of(text, tokens)) < 1e-5


def test_a_gated_model_is_not_called_unknown(monkeypatch):
    def deny(*_, **__):
        raise GatedRepoError("401 Client Error.", response=Mock(headers={}))

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", deny)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="owner/model is a gated model: accept its licence"):
        source.load_config("owner/model")


def test_text_is_split_as_the_checkpoints_tokenizer_json_says(tmp_path):
    """SmolLM2 sets digits apart first, so it has one token for the line ends before a list."""
    vocabulary = {piece: id for id, piece in enumerate(["<end>", "Ċ", "1", "ĊĊ"])}
    saved = transformers.GPT2Tokenizer(vocabulary, [("Ċ", "Ċ")], "<end>", "<end>", "<end>")
    backend = saved.backend_tokenizer
    steps = [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    saved.save_pretrained(tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("\n\n1").input_ids == [1, 1, 2]
    assert source.load_tokenizer(str(tmp_path))("\n\n1").input_ids == [3, 2]


def test_a_splitting_that_the_wrong_class_saved_is_not_taken_for_the_models(tmp_path):
    """Qwen3.5 names Qwen2's class, which splits a word at each combining mark."""
    vocabulary = {piece: id for id, piece in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    saved = transformers.Qwen2Tokenizer(vocabulary, [])
    transformers.Qwen3_5Config().save_pretrained(tmp_path)

    def words():
        saved.save_pretrained(tmp_path)
        splitting = source.load_tokenizer(str(tmp_path)).backend_tokenizer.pre_tokenizer
        return len(splitting.pre_tokenize_str("नमस्ते"))

    assert words() == 1
    steps = [pre_tokenizers.FixedLength(1), pre_tokenizers.ByteLevel(use_regex=False)]
    saved.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert words() == 6
