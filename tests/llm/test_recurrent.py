"""Models with short convolutions, the gated delta rule or Mamba, against transformers."""

import functools

import pytest
import torch

from anodize.explain import explain
from anodize.llm import Decoder, ExportedModel, InputError, Quantization, export_model
from anodize.native import DelegateError
from tests.llm.architectures import tiny_random_model
from tests.llm.models import logits_of, save, some_tokens, tiny_model
from tests.llm.test_decoder import PIECES, worst_error
from tests.support import lower, relative_error

_ATTENTION = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 24}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
SETTINGS = {
    "qwen3_5_text": {
        **_LINEAR,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {**_LINEAR, **_MAMBA, "num_local_experts": 0, "mamba_chunk_size": 8}
    | {"shared_intermediate_size": 96},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128, "mamba_n_groups": 2, "mamba_chunk_size": 8},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "mamba": {"state_size": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 6},
}
MAIN = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
FAMILIES = [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in MAIN)) for kind in SETTINGS]


def recurrent_model(kind):
    model = tiny_model(kind, **_ATTENTION, **SETTINGS[kind])
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


@functools.cache
def compiled(kind):
    model = recurrent_model(kind)
    decoder = Decoder(model, context=40, chunk=max(PIECES))
    loaded = lower(decoder.export())
    loaded.model, loaded.rollback = model, decoder.rollback
    return loaded


@pytest.mark.parametrize("kind", ["kimi_linear", "olmo_hybrid", "zamba", "zamba2", "mamba2"])
def test_other_families_have_the_same_layers(kind):
    decoder = Decoder(tiny_random_model(kind), context=40, chunk=8)
    assert worst_error(decoder, some_tokens(40)) < 1e-5


def test_a_recurrence_of_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="linear_attention layers, which keep a state"):
        Decoder(tiny_random_model("minimax"), context=40, chunk=8)


@pytest.mark.parametrize("kind", FAMILIES)
def test_text_in_pieces_gives_the_logits_of_the_whole_and_can_start_again(kind):
    for start in (0, 100):
        assert worst_error(compiled(kind), some_tokens(40, start)) < 1e-4


@pytest.mark.parametrize(("kind", "positions"), [("qwen3_5_text", 3), ("lfm2", 8)])
def test_a_call_may_go_back_a_few_tokens_and_no_further(kind, positions):
    loaded, tokens = compiled(kind), some_tokens(24)
    assert loaded.rollback.positions == positions

    def feed():
        for start in range(0, 24, 8):
            loaded(torch.tensor([tokens[start : start + 8]]), torch.tensor([start]))

    for position in range(24 - positions, 24):
        feed()
        logits = loaded(torch.tensor([[5]]), torch.tensor([position]))
        expected = logits_of(loaded.model, [*tokens[:position], 5])[-1]
        assert relative_error(logits[0], expected) < 1e-4
    feed()
    with pytest.raises(DelegateError, match="do not hold the text before this position"):
        loaded(torch.tensor([[5]]), torch.tensor([23 - positions]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize("settings", [Quantization(), Quantization(bits=8)], ids=["default", "8"])
def test_a_bfloat16_checkpoint_exports_quantized(kind, settings, tmp_path):
    model = recurrent_model(kind).bfloat16()
    options = {"context": 40, "chunk": 8, "cache_bits": 8, "separate_weights": True}
    path = tmp_path / "model.pte"
    export_model(save(model, tmp_path / "source"), path, settings, target="apple", **options)
    explanation = explain(path.read_bytes())
    assert (explanation.partitions, explanation.outside) == (1, [])
    tokens = some_tokens(20)
    expected = logits_of(model.float(), tokens)[-1]
    error = relative_error(ExportedModel(path).next_logits(tokens), expected)
    assert error < (0.05 if settings.bits else 0.6)
