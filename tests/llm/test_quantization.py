import copy

import pytest
import torch

from anodize.explain import explain
from anodize.ir.coded import Coded, Scales
from anodize.ir.formats import LowBit
from anodize.llm import ExportedModel, InputError, Quantization, export_model, float32, quantize
from anodize.llm.progress import silent
from anodize.llm.quantization import allocation, sensitivity, sweep
from anodize.llm.quantization.calibration import gather
from anodize.llm.quantization.compensation import round_with_compensation
from anodize.llm.quantization.rounding import round_to_nearest
from anodize.llm.weights import matrices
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
    error = round_to_nearest(weight, LowBit(bits, 32), torch.float32)() - weight
    assert (error.view(5, 2, 32).abs() <= half_step * 1.001).all()


@pytest.mark.parametrize("rounding", [round_to_nearest, compensate])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_constant_and_tiny_groups_keep_their_values(rounding, dtype):
    weight = torch.tensor([0, 9, -9, 1e-6])[:, None].expand(4, 32)
    sums = rounding(weight, LowBit(4, 32), dtype)().double().sum(1)
    assert sums.tolist() == pytest.approx([0, 288, -288, 32e-6], rel=1e-6, abs=1e-6)


def in_bytes(bits, group, is_symmetric):
    return Coded(bits, group, is_symmetric, Scales.BYTES, 192)


@pytest.mark.parametrize("rounding", [round_to_nearest, compensate])
@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("size", [1, 1e-4])
def test_bytes_as_scales_lose_little_beside_floats(rounding, is_symmetric, size):
    weight = torch.randn(40, 192, generator=torch.Generator().manual_seed(0)) * size
    weight[0], weight[1, :32] = 0, 0
    in_floats = rounding(weight, LowBit(4, 32, is_symmetric), torch.float32)()
    actual = rounding(weight, in_bytes(4, 32, is_symmetric), torch.float16)()
    assert relative_error(actual, weight) < 1.05 * relative_error(in_floats, weight) < 0.1
    assert not actual[0].any()


def in_nibbles(bits, group, columns=192):
    return Coded(bits, group, True, Scales.E1M2, columns)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("size", [1, 1e-3])
def test_a_nibble_for_16_weights_loses_less_than_a_byte_for_32(bits, size):
    weight = torch.randn(200, 192, generator=torch.Generator().manual_seed(0)) * size
    weight[0], weight[1, :32] = 0, 0
    formats = (in_nibbles(bits, 16), in_bytes(bits, 32, True))
    nibbles, bytes_ = (compensate(weight, format, torch.float16) for format in formats)
    assert stored_bytes(nibbles) == stored_bytes(bytes_)
    assert relative_error(nibbles(), weight) < 0.98 * relative_error(bytes_(), weight)
    assert not nibbles()[0].any()
    assert not nibbles()[1, :32].any()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_plain_rounding_with_nibbles_clips_no_weight_far(bits):
    weight = torch.randn(50, 96, generator=torch.Generator().manual_seed(0))
    error = round_to_nearest(weight, in_nibbles(bits, 32, 96), torch.float32)() - weight
    widest_step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert (error.abs() <= widest_step * 0.501).all()


@pytest.mark.parametrize(
    "format",
    [LowBit(2, 32), LowBit(4, 64), LowBit(8, 192), in_bytes(4, 32, True), in_nibbles(4, 16)],
)
def test_compensation_halves_the_output_error_on_correlated_inputs(format):
    torch.manual_seed(0)
    inputs = torch.randn(2000, 24) @ torch.randn(24, 192) + torch.randn(2000, 192)
    weight = torch.randn(40, 192)
    plain = round_to_nearest(weight, format, torch.float32)()
    careful = round_with_compensation(weight, inputs.T @ inputs, format, torch.float32)()
    assert (inputs @ (careful - weight).T).norm() < (inputs @ (plain - weight).T).norm() / 2


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "falcon"])
def test_calibration_beats_plain_rounding_on_text_that_it_never_saw(architecture):
    tokens = some_tokens(64)
    expected = logits_of(tiny_model(architecture), tokens)
    errors = [
        relative_error(logits_of(quantized(architecture, bits=4, **settings)[0], tokens), expected)
        for settings in ({"calibrated": False}, {"text": TEXT[5000:]})
    ]
    assert errors[1] < 0.9 * errors[0]


def error_after_quantizing(model, length, **settings):
    """At four bits, over the second halves of several texts that calibration never sees."""
    changed, _ = quantized(model=copy.deepcopy(model), bits=4, **settings)
    original = copy.deepcopy(model).float()
    texts = [some_tokens(length, start) for start in range(0, 800, 100)]
    actual, expected = (
        torch.cat([logits_of(each, tokens)[length // 2 :] for tokens in texts])
        for each in (changed, original)
    )
    return relative_error(actual, expected)


@pytest.mark.parametrize("has_products", [True, False])
def test_a_bfloat16_checkpoint_is_calibrated_on_any_processor(has_products, monkeypatch):
    monkeypatch.setattr(float32, "_HAS_BFLOAT16_PRODUCTS", has_products)
    model = tiny_model().bfloat16()
    plain = error_after_quantizing(model, 64, calibrated=False)
    assert error_after_quantizing(model, 64, text=TEXT[5000:]) < 0.9 * plain


def test_learned_positions_are_fitted_beyond_the_length_of_a_passage():
    model = tiny_model("gpt2", max_position_embeddings=512, num_hidden_layers=1)
    model.transformer.wpe.weight[256:, :4] = 1
    plain = error_after_quantizing(model, 512, calibrated=False)
    assert error_after_quantizing(model, 512, text=TEXT[5000:]) < 0.7 * plain


def test_an_outsized_channel_does_not_stop_compensation_in_the_others():
    ordinary = torch.randn(2000, 24) @ torch.randn(24, 192) + torch.randn(2000, 192)
    inputs = torch.cat([500 * torch.randn(2000, 1), ordinary[:, 1:]], dim=1)
    weight = torch.randn(40, 192)
    plain = round_to_nearest(weight, LowBit(4, 32), torch.float32)()
    careful = round_with_compensation(weight, inputs.T @ inputs, LowBit(4, 32), torch.float32)()
    assert (inputs @ (careful - weight).T).norm() < (ordinary @ (plain - weight).T).norm() / 2


def test_a_rows_outsized_weight_is_exact_with_nibbles():
    weight = torch.randn(40, 192, generator=torch.Generator().manual_seed(0))
    weight[:, 5] = torch.linspace(-30, 30, 40).sign() * 30
    assert torch.allclose(
        compensate(weight, in_nibbles(4, 16), torch.float32)()[:, 5], weight[:, 5]
    )


@pytest.mark.parametrize(("first", "expected"), [(1 / 16, 1 / 16), (16, 4)])
def test_a_first_token_that_hardly_matters_has_no_more_than_its_share_of_a_hessian(first, expected):
    found = sensitivity.Sensitivity(torch.ones(2), torch.tensor([[first, 1.0]]))
    sensitivity.extend(found, passages=4, step=4)
    hessian = sweep._hessian(torch.eye(2).repeat(4, 1), found.tokens.flatten())
    assert hessian[0, 0] / hessian[1, 1] == pytest.approx(expected)


def test_rare_formats_are_given_up_unless_a_matrix_needs_one():
    generator = torch.Generator().manual_seed(0)
    layers = [torch.nn.Linear(192, 8).requires_grad_(False) for _ in range(60)]
    found = matrices(torch.nn.Sequential(*layers))
    weights = [1e4, *(3 * torch.rand(59, generator=generator)).exp()]
    sensitivities = {
        matrix: sensitivity.Sensitivity(torch.ones(8) * weight, torch.ones(1))
        for matrix, weight in zip(found, weights, strict=True)
    }
    formats = allocation.allocate(sensitivities, 60 * 8 * 115, None, torch.float16)
    assert 0.99 < sum(m.size(formats[m], torch.float16) for m in found) / (60 * 8 * 115) <= 1
    assert formats[found[0]].bits == 8
    assert len(set(formats.values())) <= 4


def test_a_short_text_is_used_and_made_up_with_the_models_own():
    tokens = gather(tiny_model(), tiny_tokenizer(), TEXT[:400], silent)
    assert tokens.shape == (32, 64)
    assert tokens[0].tolist() == some_tokens(64)


def test_a_long_text_is_sampled_from_end_to_end():
    text = "".join(f"{number:07} " for number in range(1_000_000))
    passages = tiny_tokenizer().batch_decode(gather(tiny_model(), tiny_tokenizer(), text, silent))
    numbers = [int(passage.split()[1]) for passage in passages]
    assert numbers == sorted(numbers)
    assert numbers[0] < 20_000
    assert numbers[-1] > 960_000


def test_with_no_text_the_model_writes_its_own_and_the_result_repeats():
    first, second = (quantized()[0].state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("size", [40_000, 70_000])
@pytest.mark.parametrize("calibrated", [True, False])
def test_a_size_is_filled_but_not_passed_and_equal_siblings_share_a_format(size, calibrated):
    model, formats = quantized(size=size, calibrated=calibrated, text=TEXT, dtype=torch.float16)
    assert 0.97 * size < stored_bytes(model) <= size
    for layer in ("model.layers.0", "model.layers.1"):
        assert len({formats[f"{layer}.self_attn.{name}_proj"] for name in "kv"}) == 1
        assert formats[f"{layer}.mlp.gate_proj"] == formats[f"{layer}.mlp.up_proj"]


def test_queries_with_a_format_of_their_own_cost_no_dispatch(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.weight *= 0.01
    plain, _ = quantized(model=copy.deepcopy(model), dtype=torch.float16, calibrated=False)
    mixed, formats = quantized(model=model, dtype=torch.float16, text=TEXT)
    queries, keys = (formats[f"model.layers.0.self_attn.{name}_proj"] for name in "qk")
    assert queries.bits < keys.bits
    counts = []
    for each in (plain, mixed):
        (file,) = export_model(each, tmp_path / "m.pte", tokenizer=tiny_tokenizer(), chunk=1)
        counts.append(explain(file.read_bytes()).dispatches)
    assert counts[0] == counts[1]
    tokens = some_tokens(10)
    expected = logits_of(mixed.float(), tokens)[-1]
    assert relative_error(ExportedModel(file).next_logits(tokens), expected) < 1e-2


def test_a_layer_that_hardly_matters_gets_fewer_bits():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight *= 0.01
    before, after = (
        quantized(model=each, text=TEXT)[1]["model.layers.0.mlp.up_proj"].bits
        for each in (tiny_model(), model)
    )
    assert before >= 4
    assert after == 2


def test_a_heads_outsized_channels_count_for_less_where_errors_are_compensated():
    model = tiny_model(tie_word_embeddings=False)
    found = matrices(model)
    tokens = torch.tensor([some_tokens(64, start) for start in (0, 100)])

    def of_head(compensated):
        measured = sensitivity.measure(model, found, tokens, compensated, silent)
        return measured[found[-1]].rows.sum()

    before = [of_head(compensated) for compensated in (False, True)]
    # The logits stay as they are, and the head's input has about 1 + 128**2 / 64 times its energy.
    model.model.norm.weight[5] *= 128
    model.lm_head.weight[:, 5] /= 128
    assert of_head(False) > 100 * before[0]
    assert 10 * before[1] < of_head(True) < 40 * before[1]


def test_a_matrix_that_calibration_cannot_watch_is_not_starved_of_bits():
    model = tiny_model()
    layer = model.model.layers[0].mlp.down_proj
    layer.forward = lambda input: torch.einsum("btk,nk->btn", input, layer.weight)
    _, formats = quantized(model=model, text=TEXT)
    assert formats["model.layers.0.mlp.down_proj"].bits >= 4


def test_rotary_frequencies_stay_in_float32():
    model, _ = quantized(calibrated=False, dtype=torch.float16)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert model.model.norm.weight.dtype == torch.float16


def test_a_model_cannot_be_quantized_twice():
    model, _ = quantized(calibrated=False)
    with pytest.raises(InputError, match="already quantized"):
        quantized(model=model)


@pytest.mark.slow
def test_a_padding_row_of_zeros_in_the_calibration_leaves_finite_weights():
    model = tiny_model("gemma3n_text")
    model.get_input_embeddings().weight[some_tokens(40)] = 0
    quantized(model=model, bits=8, text=TEXT * 8)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
