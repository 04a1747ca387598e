import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)

from tests.int8.cases import codes, decomposed, dequantize, quantize
from tests.support import Function, assert_matches, delegate, relative_error

INT8 = (-128, 127, torch.int8)
torchao = torch.ops.torchao


def assert_as_eager(function, *inputs, **buffers):
    """Every step is one rounding of fp32 in both, so the results are equal."""
    model = Function(function, **buffers)
    loaded = delegate(model, *inputs)
    torch.testing.assert_close(loaded(*inputs), model(*inputs), rtol=0, atol=0)
    return loaded


def test_ties_round_to_even_and_large_values_saturate():
    def to_each_type(x):
        return [quantize(x, dtype=dtype) for dtype in (torch.int8, torch.uint8, torch.int32)]

    x = torch.tensor([0.5, 1.5, 2.5, -2.5, 127.5, 3e9, torch.inf, -3e38, torch.nan])
    assert [result.tolist() for result in delegate(to_each_type, x)(x)] == [
        [0, 2, 2, -2, 127, 127, 127, -128, -128],
        [0, 2, 2, 0, 128, 255, 255, 0, 0],
        [0, 2, 2, -2, 128, 2**31 - 1, 2**31 - 1, -(2**31), -(2**31)],
    ]


def test_channels_lie_along_any_axis_with_int32_zero_points():
    def along_each(x, scales, zeros):
        return [
            decomposed.dequantize_per_channel(x, scales, zeros, a, *INT8) for a in (0, 1, 2, -1)
        ]

    x = torch.full((2, 2, 2), 5, dtype=torch.int8)
    model = Function(along_each, scales=torch.tensor([1.0, 10]), zeros=torch.tensor([1, 2]).int())
    for axis, result in zip((0, 1, 2, -1), delegate(model, x)(x), strict=True):
        assert result.movedim(axis, -1).tolist() == [[[4, 30]] * 2] * 2


def test_every_way_to_quantize_and_back_is_as_eager():
    def round_trips(x, scales, zeros):
        one, rows = (scales[0, 0], zeros[0, 0]), (scales[:, :1], zeros[:, :1])
        ways = [
            (decomposed, "per_tensor", (0.3, 5, -100, 90, torch.int8), ()),
            (decomposed, "per_tensor", (0.001, -77, -32768, 32767, torch.int16), ()),
            (decomposed, "per_tensor", (*one, 0, 255, torch.uint8), ()),
            (decomposed, "per_channel", (scales[:, 0], zeros[:, 0], 0, *INT8), ()),
            (decomposed, "per_token", (*rows, *INT8), (torch.float32,)),
            (decomposed, "per_channel_group", (scales, zeros, *INT8, 8), (torch.float32,)),
            (torchao, "affine", ([2, 4], scales, zeros, torch.int8, -8, 7), ()),
        ]
        results = []
        for library, name, arguments, more in ways:
            results.append(getattr(library, f"quantize_{name}")(x, *arguments))
            results.append(getattr(library, f"dequantize_{name}")(results[-1], *arguments, *more))
        return tuple(results)

    ties = torch.randint(-300, 300, (4, 16)) / 8
    scales = 2.0 ** torch.randint(-2, 1, (4, 2))
    assert_as_eager(round_trips, ties, scales, torch.randint(0, 8, (4, 2)))


def test_constant_matrices_stay_narrow_whichever_way_their_scales_run():
    def products(x, weight, scales, zeros):
        x = dequantize(x, 0.5, 9)
        by_channel = (
            decomposed.dequantize_per_channel(weight, scales, zeros, axis, *INT8) for axis in (0, 1)
        )
        return tuple(x @ w for w in (dequantize(weight, 0.25, -3), *by_channel))

    size = 192
    parameters = {"scales": 2.0 ** torch.randint(-1, 1, (size,)), "zeros": codes(size).long()}
    loaded = assert_as_eager(products, codes(3, size), weight=codes(size, size), **parameters)
    assert loaded.explain().weight_bytes < 3 * size * size


def test_every_way_to_choose_parameters_is_as_eager():
    def chosen(x):
        results = []
        for mapping in ("ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"):
            results += torchao.choose_qparams_affine(x, mapping, [1, 8], torch.int8)
        for choose in (decomposed.choose_qparams, decomposed.choose_qparams_symmetric):
            parameters = (*choose.tensor(x, 0, 255, 1e-5, torch.uint8), 0, 255, torch.uint8)
            rounded = decomposed.quantize_per_tensor.tensor(x, *parameters)
            results += [rounded, decomposed.dequantize_per_tensor.tensor(rounded, *parameters)]
        for kind in ("per_token", "per_token_asymmetric"):
            parameters = (*getattr(decomposed, f"choose_qparams_{kind}")(x, torch.int8), *INT8)
            rounded = decomposed.quantize_per_token(x, *parameters)
            results += [rounded, decomposed.dequantize_per_token(rounded, *parameters, x.dtype)]
        return results

    x = torch.randn(5, 16) + torch.tensor([0, 4, -4, 1, 0])[:, None]
    x[4] = 0
    assert_matches(delegate(chosen, x)(x), chosen(x))


def test_a_float64_scale_that_the_model_returns_stays_outside():
    def scale(x):
        return decomposed.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8)[0]

    with pytest.raises(ValueError, match=r"choose_qparams.*no float64"):
        delegate(scale, torch.ones(4))


def test_too_few_scales_are_refused():
    def short(x, scales):
        return decomposed.dequantize_per_channel(x, scales, None, 0, *INT8)

    with pytest.raises(ValueError, match="2 scales for 3 blocks"):
        delegate(short, codes(3, 2), torch.ones(2))


def test_a_chain_of_quantized_operators_is_the_epilogue_of_its_linear():
    def rounded(x, scale, zero):
        return dequantize(quantize(x, scale, zero), scale, zero)

    def chain(x, other, weight):
        y = rounded(F.linear(dequantize(x, 2**-6, 5), dequantize(weight, 2**-7)), 2**-4, 1)
        y = rounded(y + dequantize(other, 2**-5, -9), 2**-3, 0)
        y = rounded(y * dequantize(other, 2**-7), 2**-4, 3)
        y = rounded(F.hardswish(y), 0.0371, -60)
        return quantize(F.relu(y), 2**-5, -128)

    loaded = assert_as_eager(chain, codes(20, 32), codes(20, 12), weight=codes(12, 32))
    assert loaded.explain().dispatches == 1


def test_of_two_linears_that_are_added_the_first_is_stored_as_codes():
    def added(x, y, weight):
        a, b = (quantize(F.linear(dequantize(z), dequantize(weight)), 512.0) for z in (x, y))
        return quantize(dequantize(a) + dequantize(b, 0.5), 2.0)

    loaded = assert_as_eager(added, codes(4, 32), codes(4, 32), weight=codes(12, 32))
    assert [dispatch.writes for dispatch in loaded.explain().program] == [["int8"], ["int8"]]


@pytest.mark.parametrize(
    ("config", "bits", "dispatches"),
    [
        (Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), 4, 2),
        (Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0)), 8, 2),
        (Int8WeightOnlyConfig(), 8, 1),
    ],
)
def test_torchao_configs_lower_whole_with_narrow_weights(config, bits, dispatches):
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = torch.nn.Linear(256, 256)
            self.up = torch.nn.Linear(256, 256)

        def forward(self, x):
            return F.relu(self.gate(x)) * self.up(x)

    model = Gated()
    quantize_(model, config)
    x = torch.randn(1, 20, 256)
    loaded = delegate(model, x, dynamic=[{1: Dim("tokens", min=1, max=20)}])
    for tokens in (1, 20):
        assert relative_error(loaded(x[:, :tokens]), model(x[:, :tokens]).detach()) < 1e-6
    explanation = loaded.explain()
    assert explanation.dispatches == dispatches
    assert explanation.weight_bytes <= 2 * 256 * 256 * (bits + 1) / 8 + 16384
