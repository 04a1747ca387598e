import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerAxis, PerGroup, quantize_

from anodize import bitstream
from anodize.kernels import devices
from anodize.kernels.target import Target
from tests.compiler.weights import Each, exact_linear, random_linear
from tests.support import Function, assert_matches, check, delegate, in_float64, lower

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ROWS = {0: Dim("rows", min=1, max=128)}
EACH_PATH = (1, 3, 7, 20, 50)


def check_each(layers, depths, dtype, row_counts=EACH_PATH):
    """Every layer, on each number of rows, through one program with a dynamic row count."""
    model = Each(layers)

    def inputs(rows):
        return [torch.randn(rows, depth).to(dtype) for depth in depths]

    shapes = ([ROWS] * len(layers),)
    loaded = lower(torch.export.export(model, (inputs(2),), dynamic_shapes=shapes))
    for rows in row_counts:
        xs = inputs(rows)
        expected = copy.deepcopy(model).double()([x.double() for x in xs])
        assert_matches(loaded(*xs), expected)
    return loaded


@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_on_one_row_a_few_and_many(bits):
    dtype = torch.float16 if 8 % bits == 0 else FLOATS[bits % 3]
    layer = random_linear(96, 10, bits, 32, dtype, symmetric=bits % 2 == 0, bias=True)
    loaded = check_each([layer], [96], dtype)
    assert loaded.explain().dispatches == 1
    assert f"{bits}-bit" in loaded.explain().program[0].label


@pytest.mark.parametrize(
    "bits", [b if b in (3, 4) else pytest.param(b, marks=pytest.mark.slow) for b in range(1, 9)]
)
def test_the_identity_gives_the_dequantized_weight_for_every_group(bits):
    layers = [random_linear(256, 6, bits, group) for group in (16, 32, 64, 128, 256)]
    identity = torch.eye(256)
    shapes = ([{0: Dim("rows", min=1, max=256)}] * len(layers),)
    inputs = [identity.clone() for _ in layers]
    loaded = lower(torch.export.export(Each(layers), (inputs,), dynamic_shapes=shapes))
    weights = [layer.double().weight().T for layer in layers]
    for rows in (slice(256), slice(77, 78), slice(250, 255)):
        assert_matches(loaded(*[identity[rows]] * len(layers)), [w[rows] for w in weights])


def test_odd_and_small_column_counts_fill_every_column():
    layers = [random_linear(64, columns, bias=True) for columns in (1, 4, 7, 33)]
    check_each(layers, [64] * 4, torch.float32, row_counts=(1, 2, 33))


def test_a_depth_that_fills_groups_but_not_tiles():
    shapes = [(48, 16), (1040, 16), (96, 32), (544, 32), (40, 40), (100, 100), (96, 48), (24, 4)]
    layers = [random_linear(depth, 6, group=group, dtype=torch.half) for depth, group in shapes]
    check_each(layers, [depth for depth, _ in shapes], torch.half, row_counts=(1, 50))


def test_a_depth_that_is_staged_in_several_stretches_and_a_part():
    depth = 4384
    layers = [
        random_linear(depth, 6, dtype=torch.half),
        torch.nn.Sequential(torch.nn.RMSNorm(depth, 1e-5), random_linear(depth, 70, bits=3)).half(),
        torch.nn.Linear(depth, 6).half(),
    ]
    check_each(layers, [depth] * 3, torch.half, row_counts=(1, 3))


def test_an_infinite_weight_in_the_last_chunk_counts_once():
    layer = torch.nn.Linear(72, 4)
    layer.weight.data[1, -1] = torch.inf
    x = torch.rand(1, 72)
    assert_matches(delegate(layer, x)(x), in_float64(layer, x))


def test_a_partial_last_group():
    codes = torch.tensor([1, 2, 3], dtype=torch.uint8)[:, None].expand(3, 40).numpy()

    def linear(x, packed, scales, offsets):
        return F.linear(x, torch.ops.anodize.dequantize(packed, 4, 32, 40, scales, offsets))

    packed = torch.from_numpy(bitstream.pack(codes, 4))
    model = Function(linear, packed=packed, scales=torch.ones(3, 2), offsets=torch.zeros(3, 2))
    assert delegate(model, torch.ones(1, 40))(torch.ones(1, 40)).tolist() == [[40, 80, 120]]


def test_each_of_a_few_rows_is_as_when_run_alone():
    layer = random_linear(160, 18)
    x = torch.randn(17, 160)
    loaded = delegate(layer, x, dynamic=[ROWS])
    alone = torch.cat([loaded(row[None]) for row in x])
    assert_matches(alone, in_float64(layer, x))
    for rows in range(2, 18):
        assert_matches(loaded(x[:rows]), alone[:rows])


@pytest.mark.parametrize(
    ("dtype", "codes", "element", "expected"),
    [
        (torch.half, [7] * 256 + [-7] * 255 + [-6], 16384, 16384),
        (torch.float, [1] * 32, 1e5, 3.2e6),
    ],
)
def test_sums_do_not_overflow_in_half(dtype, codes, element, expected):
    x = torch.full((50, len(codes)), element, dtype=dtype)
    loaded = delegate(exact_linear(torch.tensor([codes]), dtype), x, dynamic=[ROWS])
    for rows in EACH_PATH:
        assert loaded(x[:rows]).flatten().tolist() == [expected] * rows


def test_a_weight_that_fits_in_half_does_not_overflow_on_the_way():
    layer = random_linear(64, 8, bits=8, dtype=torch.half, symmetric=True)
    layer.scales.fill_(400)
    check(layer, (torch.randn(7, 64) / 100).half())


@pytest.mark.parametrize("mapping", [MappingType.SYMMETRIC, MappingType.ASYMMETRIC])
def test_constant_and_tiny_groups_stay_finite(mapping):
    layer = torch.nn.Linear(32, 4, bias=False)
    layer.weight.data = torch.tensor([0, 9, -9, 1e-6])[:, None].repeat(1, 32)
    quantize_(layer, IntxWeightOnlyConfig(torch.int8, PerGroup(32), mapping))
    x = torch.ones(1, 32)
    result = delegate(layer, x)(x)
    torch.testing.assert_close(result, layer(x))
    torch.testing.assert_close(result, torch.tensor([[0.0, 288, -288, 0]]), atol=1e-3, rtol=5e-3)


def dequantized(weight):
    codes = weight.qdata.double().unflatten(1, (weight.scale.shape[1], -1))
    return ((codes - weight.zero_point[..., None]) * weight.scale[..., None]).flatten(1)


@pytest.mark.parametrize(
    ("bits", "granularity", "mapping", "dtype"),
    [
        (1, PerGroup(16), MappingType.ASYMMETRIC, torch.float32),
        (4, PerGroup(32), MappingType.SYMMETRIC, torch.float16),
        (5, PerGroup(64), MappingType.ASYMMETRIC, torch.bfloat16),
        (8, PerAxis(0), MappingType.SYMMETRIC, torch.float32),
    ],
)
def test_torchao_config_reaches_linear_and_embedding(bits, granularity, mapping, dtype):
    model = torch.nn.Sequential(torch.nn.Embedding(300, 256), torch.nn.Linear(256, 300)).to(dtype)
    config = IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), granularity, mapping)
    quantize_(model, config, lambda module, _: hasattr(module, "weight"))
    tokens = torch.tensor([[0, 299, 17]])
    loaded = delegate(model, tokens)
    table, weight = (dequantized(layer.weight) for layer in model)
    expected = F.linear(table[tokens], weight, model[1].bias.double()).detach()
    assert_matches(loaded(tokens), expected)
    assert loaded.explain().weight_bytes < 2 * 300 * 256 * (bits + 4) / 8 + 16384


@pytest.mark.parametrize("dtype", FLOATS)
def test_unquantized_linear(dtype):
    layers = [torch.nn.Linear(depth, columns).to(dtype) for depth, columns in [(64, 70), (13, 5)]]
    check_each(layers, [64, 13], dtype)


def test_batched_and_broadcast_products():
    def products(a, b, weight, vector):
        return a @ b, a @ weight.expand(2, 3, 9, 4), b.mT @ a.mT, a @ vector, vector @ b

    shapes = [(2, 3, 11, 9), (3, 9, 12), (9, 4), (9,)]
    check(products, *map(torch.randn, shapes))


def test_a_scale_that_is_not_finite_is_refused_with_the_layers_name():
    model = torch.nn.Sequential()
    model.add_module("culprit", random_linear(32, 4))
    model.culprit.scales[1, 0] = torch.nan
    with pytest.raises(ValueError, match="culprit has a scale that is not finite"):
        delegate(model, torch.ones(1, 32))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "tile", sorted({*devices.APPLE.matmul_tiles, *devices.NVIDIA.matmul_tiles})
)
def test_every_tile_in_the_table_fits_and_is_right(tile, dtype):
    row = devices.APPLE if tile in devices.APPLE.matmul_tiles else devices.NVIDIA
    target = Target(replace(row, matmul_tiles=(tile,), tensor_tile=None))
    if tile.rows * tile.columns > row.prefetching_tile:
        dtype = torch.float16  # a stage of floats would not fit
    check(random_linear(160, 70, dtype=dtype), torch.randn(37, 160).to(dtype), target=target)
