import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.export import ExportRecipe, export
from torch import nn
from torch.export import Dim

from anodize import AnodizeQuantizer
from anodize.quantizer import STATIC_INT8
from anodize.recipes import AnodizeRecipeType
from tests.int8.pt2e import integer_dispatches, operator, quantized, quantized_products
from tests.support import Function, Loaded, delegate, relative_error

# A few of some thousand codes land on the other side of a tie. Quantization itself costs 1e-2.
A_FEW_STEPS = 2e-3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.out = nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        normed = self.norm(x)
        heads = (layer(normed).unflatten(2, (2, 16)).transpose(1, 2) for layer in self.qkv)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(x))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish())
        self.pointwise = nn.Conv2d(8, 8, 1)
        self.last = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(8, 40)

    def forward(self, x):
        x = self.stem(x)
        x = self.last(F.relu(x + self.pointwise(self.depthwise(x))))
        return self.head(F.max_pool2d(x * x, 2).mean((2, 3)))


def test_a_transformer_block_keeps_only_its_residual_stream_in_float():
    model, x = Block(), torch.randn(1, 24, 32)
    dynamic = [{1: Dim("tokens", min=2, max=24)}]
    converted = quantized(model, x, dynamic=dynamic)
    loaded = delegate(converted, x, dynamic=dynamic)
    assert relative_error(loaded(x), converted(x)) < A_FEW_STEPS
    assert relative_error(loaded(x), model(x).detach()) < 0.01
    assert len(integer_dispatches(loaded)) == 6
    # Norm, QKV, scores, softmax, values, output and residual; norm, up and GELU, down and residual.
    written = [dispatch.writes for dispatch in loaded.explain().program]
    assert written == [*[["int8"]] * 5, ["float32"], ["int8"], ["int8"], ["float32"]]
    assert loaded.explain().slow == []


def test_a_cheap_function_of_a_layers_codes_is_computed_by_each_reader():
    layer, first, block = nn.Conv1d(8, 32, 1), torch.randn(1, 1, 32), Block()

    def embedded(x):
        return block(torch.cat([first, layer(x).mT], 1) + 1)

    model, x = Function(embedded), torch.randn(1, 8, 23)
    model.parts = nn.ModuleList([layer, block])
    converted = quantized(model, x)
    loaded = delegate(converted, x)
    assert relative_error(loaded(x), converted(x)) < A_FEW_STEPS
    # The input's quantize, the convolution, and the block's nine.
    assert loaded.explain().dispatches == 11


def test_layers_that_differ_only_in_their_parameters_share_kernels():
    x = torch.randn(1, 12, 32)
    kernels = [
        delegate(quantized(nn.Sequential(*(Block() for _ in range(n))), x), x).explain().kernels
        for n in (1, 2)
    ]
    assert kernels[0] == kernels[1]


@pytest.mark.parametrize(
    "quantizer",
    [
        AnodizeQuantizer(),
        XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True)),
    ],
    ids=["ours", "XNNPACK"],
)
def test_a_convolutional_network_lowers_whole_with_codes_between_its_layers(quantizer):
    model, x = Convolutional(), torch.randn(2, 3, 12, 12)
    converted = quantized(model, x, quantizer=quantizer)
    loaded = delegate(converted, x)
    assert len(quantized_products(converted)) == 5
    assert relative_error(loaded(x), converted(x)) < A_FEW_STEPS
    assert relative_error(loaded(x), model(x).detach()) < 0.03
    assert [dispatch.writes for dispatch in loaded.explain().program[:5]] == [["int8"]] * 5


@pytest.mark.parametrize("options", [{}, {"is_per_channel": True, "is_dynamic": True}])
def test_xnnpacks_other_settings_lower_whole(options):
    model = nn.Sequential(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 40))
    x = torch.randn(5, 32)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**options))
    converted = quantized(model, x, quantizer=quantizer)
    loaded = delegate(converted, x)
    assert relative_error(loaded(x), converted(x)) < A_FEW_STEPS
    assert len(integer_dispatches(loaded)) == 2


def test_attention_keeps_its_meaning_when_its_products_are_quantized():
    def attentions(q, k, v, mask, bias):
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(q, k, v, mask, scale=0.1, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :2], k, v, attn_mask=bias),
        )

    mask = torch.rand(5, 7) < 0.6
    mask[2] = False
    inputs = (torch.randn(1, 4, 5, 8), *torch.randn(2, 1, 2, 7, 8), mask, torch.randn(5, 7))
    converted = quantized(Function(attentions), *inputs)
    assert len(quantized_products(converted)) == 6
    for result, expected in zip(converted(*inputs), attentions(*inputs), strict=True):
        assert relative_error(result, expected) < 0.03


def test_a_weight_in_a_matmul_is_quantized_for_each_column():
    def products(x, weight):
        return x @ weight, torch.addmm(weight[0], x, weight), x @ weight.T.contiguous().T

    weight = torch.randn(16, 6) * 10.0 ** torch.arange(6)
    model, x = Function(products, weight=weight), torch.randn(40, 16)
    for result, expected in zip(quantized(model, x)(x), model(x), strict=True):
        assert relative_error(result[:, 0], expected[:, 0]) < 0.03


@pytest.mark.parametrize(
    ("quantizer", "expected"),
    [
        (AnodizeQuantizer().set_module_name("qkv", None), ["", "", "out", "mlp.0", "mlp.2"]),
        (AnodizeQuantizer().set_module_type(nn.Linear, None), ["", ""]),
        (
            AnodizeQuantizer(None)
            .set_module_name("mlp", STATIC_INT8)
            .set_module_name("mlp.2", None),
            ["mlp.0"],
        ),
    ],
)
def test_settings_by_module(quantizer, expected):
    converted = quantized(Block(), torch.randn(1, 4, 32), quantizer=quantizer)
    assert quantized_products(converted) == expected
    is_whole = "scaled_dot_product_attention" in map(operator, converted.graph.nodes)
    assert is_whole == ("" not in expected)


def test_an_unknown_module_and_a_half_model_are_refused():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(1, 4)
    with pytest.raises(ValueError, match="no module named typo"):
        quantized(model, x, quantizer=AnodizeQuantizer().set_module_name("typo", None))
    with pytest.raises(ValueError, match=r"0 computes in torch\.float16"):
        quantized(model.half(), x.half())


def test_the_recipe_calibrates_and_delegates():
    model, x = nn.Sequential(nn.Linear(32, 24)).eval(), torch.randn(5, 32)
    session = export(model, [(x,)], ExportRecipe.get_recipe(AnodizeRecipeType.INT8))
    loaded = Loaded(session.get_pte_buffer())
    assert (len(integer_dispatches(loaded)), loaded.explain().outside) == (1, [])
    assert 1e-3 < relative_error(loaded(x), model(x).detach()) < 0.02
