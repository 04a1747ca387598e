import pytest
import torch

from anodize.llm import InputError, Quantization, quantize
from anodize.llm.quantization.compensation import round_with_compensation
from anodize.llm.quantization.rounding import round_to_nearest
from anodize.llm.weights import Format
from tests.llm.models import (
    TEXT,
    logits_of,
    some_tokens,
    tiny_model,
    tiny_tokenizer,
)
from tests.support import relative_error


def quantized(architecture="llama", model=None, dtype=torch.float32, **settings):
    model = model or tiny_model(architecture)
    return model, quantize(model, tiny_tokenizer(), Quantization(**settings), dtype=dtype)


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def compensate(weight, format, dtype):
    return round_with_compensation(weight, torch.eye(weight.shape[1]), format, dtype)


@pytest.mark.parametrize("bits", range(1, 9))
def test_plain_rounding_is_within_half_a_step(bits):
    weight = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    groups = weight.view(5, 2, 32)
    half_step = (groups.amax(-1, True) - groups.amin(-1, True)) / (2**bits - 1) / 2
    error = round_to_nearest(weight, Format(bits, 32), torch.float32)() - weight
    assert (error.view(5, 2, 32).abs() <= half_step * 1.001).all()


@pytest.mark.parametrize("rounding", [round_to_nearest, compensate])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_constant_and_tiny_groups_keep_their_values(rounding, dtype):
    weight = torch.tensor([0, 9, -9, 1e-6])[:, None].expand(4, 32)
    sums = rounding(weight, Format(4, 32), dtype)().double().sum(1)
    assert sums.tolist() == pytest.approx([0, 288, -288, 32e-6], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("format", [Format(2, 32), Format(4, 64), Format(8, 192)])
def test_compensation_halves_the_output_error_on_correlated_inputs(format):
    torch.manual_seed(0)
    inputs = torch.randn(2000, 24) @ torch.randn(24, 192) + torch.randn(2000, 192)
    weight = torch.randn(40, 192)
    plain = round_to_nearest(weight, format, torch.float32)()
    careful = round_with_compensation(weight, inputs.T @ inputs, format, torch.float32)()
    assert (inputs @ (careful - weight).T).norm() < (inputs @ (plain - weight).T).norm() / 2


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_calibration_beats_plain_rounding_on_text_that_it_never_saw(architecture):
    tokens = some_tokens(64)
    expected = logits_of(tiny_model(architecture), tokens)
    errors = [
        relative_error(logits_of(quantized(architecture, bits=4, **settings)[0], tokens), expected)
        for settings in ({"calibrated": False}, {"text": TEXT[5000:]})
    ]
    assert errors[1] < 0.9 * errors[0]


def test_with_no_text_the_model_writes_its_own_and_the_result_repeats():
    first, second = (quantized()[0].state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("size", [40_000, 70_000])
@pytest.mark.parametrize("calibrated", [True, False])
def test_a_size_is_filled_but_not_passed_and_siblings_share_a_format(size, calibrated):
    model, formats = quantized(size=size, calibrated=calibrated, text=TEXT, dtype=torch.float16)
    assert 0.97 * size < stored_bytes(model) <= size
    for layer in ("model.layers.0", "model.layers.1"):
        assert len({formats[f"{layer}.self_attn.{name}_proj"] for name in "qkv"}) == 1
        assert formats[f"{layer}.mlp.gate_proj"] == formats[f"{layer}.mlp.up_proj"]


def test_a_layer_that_hardly_matters_gets_fewer_bits():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight *= 0.01
    _, formats = quantized(model=model, text=TEXT)
    bits = [formats[f"model.layers.{layer}.mlp.up_proj"].bits for layer in (0, 1)]
    assert bits[0] == 2
    assert bits[1] >= 4


def test_rotary_frequencies_stay_in_float32():
    model, _ = quantized(calibrated=False, dtype=torch.float16)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert model.model.norm.weight.dtype == torch.float16


def test_a_model_cannot_be_quantized_twice():
    model, _ = quantized(calibrated=False)
    with pytest.raises(InputError, match="already quantized"):
        quantized(model=model)
