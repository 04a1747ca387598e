"""Formats with uneven levels or quantized scales, against the libraries that define them."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.extension.llm.export import gguf as executorch_gguf  # noqa: F401
from executorch.extension.llm.export import int4, mx, nvfp4  # noqa: F401
from gguf.quants import IQ4_NL
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from anodize import AnodizePartitioner, bitstream, ggml
from anodize.ir.coded import Coded, Levels, Scales
from anodize.llm.weights import PackedWeight
from anodize.ops.decode import decode
from tests.compiler.blocks import floats_of, random_blocks
from tests.support import Function, Loaded, assert_matches, delegate, export

ROWS, COLUMNS = 22, 512


def from_blocks(name, dtype=torch.float32, rows=ROWS):
    """A packed weight, and the floats that llama.cpp's own package reads from the same bytes."""
    blocks, kind = random_blocks(name, rows, COLUMNS), ggml.BLOCK_TYPES[name]
    parts = map(torch.from_numpy, kind.parts(blocks))
    return PackedWeight(kind.format, *parts, dtype=dtype), torch.from_numpy(floats_of(name, blocks))


@pytest.mark.parametrize("name", ggml.BLOCK_TYPES)
def test_each_gguf_type_keeps_its_values_and_about_its_size(name):
    packed, expected = from_blocks(name)
    assert torch.allclose(packed(), expected, rtol=1e-6, atol=1e-7)
    growth = sum(part.nbytes for part in packed.buffers()) / random_blocks(name, ROWS, COLUMNS).size
    assert growth <= (1.23 if name == "TQ1_0" else 1.04)


class Readers(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = torch.nn.ModuleList(weights)

    def forward(self, x, tokens):
        return [(F.linear(x, weight()), F.embedding(tokens, weight())) for weight in self.weights]


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        (["IQ4_XS", "Q4_K", "NVFP4"], torch.float16),
        (["IQ4_XS"], torch.float32),
        pytest.param(list(ggml.BLOCK_TYPES), torch.float32, marks=pytest.mark.slow),
        pytest.param(["IQ4_NL", "MXFP4", "Q2_K", "Q6_K"], torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_every_matmul_kernel_and_embedding_reads_them(names, dtype):
    weights, floats = zip(*(from_blocks(name, dtype) for name in names), strict=True)
    x, tokens = torch.randn(40, COLUMNS).to(dtype), torch.tensor([21, 0, 7])
    loaded = delegate(Readers(weights), x, tokens, dynamic=[{0: Dim("rows", min=1, max=40)}, None])
    for rows in (1, 3, 9, 40):
        expected = [(x[:rows].double() @ w.double().T, w[tokens].double()) for w in floats]
        assert_matches(loaded(x[:rows], tokens), expected)
    assert loaded.explain().slow == []


def test_projections_of_different_formats_share_a_dispatch():
    weights, floats = zip(*map(from_blocks, ["Q2_K", "Q6_K", "MXFP4", "Q1_0"]), strict=True)
    model, x = Readers(weights), torch.randn(1, COLUMNS)
    model.forward = lambda x: [F.linear(x, weight()) for weight in weights]
    loaded = delegate(model, x)
    assert_matches(loaded(x), [x.double() @ weight.double().T for weight in floats])
    assert len(loaded.explain().program) == 1


@pytest.mark.parametrize("name", ["MXFP4", pytest.param("Q4_K", marks=pytest.mark.slow)])
def test_experts_read_them(name):
    flat, floats = from_blocks(name, rows=4 * 16)
    parts = (part.unflatten(0, (4, 16)) for part in flat.buffers())
    model = Readers([PackedWeight(flat.format, *parts, dtype=torch.float32)])
    model.forward = lambda x, chosen: torch.ops.anodize.expert_linear(
        x, model.weights[0](), None, chosen, None
    )
    x, chosen = torch.randn(40, COLUMNS), torch.randint(4, (40, 2))
    loaded = delegate(model, x, chosen, dynamic=[{0: Dim("rows", min=1, max=40)}] * 2)
    for rows in (1, 40):
        stack = floats.double().unflatten(0, (4, 16))[chosen[:rows]]
        expected = torch.einsum("tk,tenk->ten", x[:rows].double(), stack)
        assert_matches(loaded(x[:rows], chosen[:rows]), expected)
    assert loaded.explain().weight_bytes < floats.nbytes / 3


def test_zero_points_are_exact_and_a_last_group_may_be_partial():
    codes, zeros = torch.randint(256, (6, 80)).byte(), torch.randint(256, (6, 3)).byte()
    scales = torch.rand(6, 3).half()
    spread = [part.double().repeat_interleave(32, 1)[:, :80] for part in (scales, zeros)]
    format = Coded(8, 32, False, Scales.ZERO_POINTS).text

    def linear(x, **parts):
        return F.linear(x, decode(list(parts.values()), format, 80, torch.float32))

    x = torch.randn(1, 80)
    loaded = delegate(Function(linear, codes=codes, scales=scales, zeros=zeros), x)
    assert_matches(loaded(x), x.double() @ (spread[0] * (codes - spread[1])).T)


@pytest.mark.parametrize(
    ("bits", "group", "dtype"),
    [(4, 16, torch.float16), pytest.param(5, 32, torch.float32, marks=pytest.mark.slow)],
)
def test_every_kernel_reads_scales_that_are_nibbles(bits, group, dtype):
    columns = 160  # of groups of 32, the last has a byte to itself
    codes, nibbles = torch.randint(2**bits, (ROWS, columns)), torch.randint(16, (ROWS, 10))
    factors = (torch.rand(ROWS, 1) / 256).to(dtype)
    sizes = (-1) ** (nibbles >> 3) * 2 ** (nibbles >> 2 & 1) * (2 + (nibbles & 3) / 2)
    scales = (sizes.double() * factors).repeat_interleave(group, 1)[:, :columns]
    weight = scales * (codes - 2 ** (bits - 1))
    pairs = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte()[:, : -(-columns // group // 2)]
    parts = (torch.from_numpy(bitstream.pack(codes.byte().numpy(), bits)), pairs.contiguous())
    format = Coded(bits, group, True, Scales.E1M2, columns)
    packed = PackedWeight(format, *parts, factors, columns=columns)
    assert_matches(packed(), weight)

    x, tokens = torch.randn(40, columns).to(dtype), torch.tensor([21, 0, 7])
    loaded = delegate(Readers([packed]), x, tokens, dynamic=[{0: Dim("rows", min=1, max=40)}, None])
    for rows in (1, 3, 9, 40):
        assert_matches(loaded(x[:rows], tokens), [(x[:rows].double() @ weight.T, weight[tokens])])
    assert loaded.explain().slow == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_iq4s_sixteen_levels_are_exact_at_every_place_of_a_chunk(dtype):
    codes = (torch.arange(16)[:, None] + torch.arange(32)) % 16
    stream = torch.from_numpy(bitstream.pack(codes.byte().numpy(), 4))
    format = Coded(4, 32, True, levels=Levels.IQ4)
    packed = PackedWeight(format, stream, torch.ones(16, 1), dtype=dtype)
    model = Readers([packed])
    model.forward = lambda x: F.linear(x, packed())
    loaded = delegate(model, torch.ones(1, 32, dtype=dtype))
    columns = torch.cat([tree_leaves(loaded(x[None]))[0] for x in torch.eye(32, dtype=dtype)])
    assert columns.T.tolist() == torch.tensor(IQ4_NL.kvalues)[codes].tolist()


def test_executorchs_operators_stay_packed():
    operators = torch.ops.torchao
    normal = torch.randn(ROWS, COLUMNS)
    buffers = {
        "blocks": torch.from_numpy(random_blocks("Q5_K", ROWS, COLUMNS)),
        "e4m3": (normal * 30).to(torch.float8_e4m3fn),
        "e5m2": (normal * 30).to(torch.float8_e5m2),
        "powers": torch.randint(115, 122, (ROWS, 16)).byte().view(torch.float8_e8m0fnu),
        "nibbles": torch.randint(256, (ROWS, COLUMNS // 2)).byte(),
        "words": torch.randint(256, (ROWS, COLUMNS // 2)).byte().view(torch.uint32),
        "small": torch.randint(127, (ROWS, 32)).byte(),
        "factor": torch.tensor(1e-3),
        "scales": torch.rand(16, ROWS),
        "zeros": torch.randint(16, (16, ROWS)).float(),
    }

    def products(x, **b):
        weights = [
            operators.dequantize_gguf(b["blocks"], "q5_k", torch.float32),
            operators.dequantize_mx(b["e4m3"], b["powers"], torch.float8_e4m3fn, 32),
            operators.dequantize_mx(b["e5m2"], b["powers"], torch.float8_e5m2, 32),
            operators.dequantize_nvfp4(b["words"], b["small"], b["factor"], 16),
            operators.dequantize_int4_tensor(b["nibbles"], b["scales"], b["zeros"], 32, x.dtype),
        ]
        return [(F.linear(x, weight), weight[3] * x) for weight in weights]

    model, x = Function(products, **buffers), torch.randn(1, COLUMNS)
    # ExecuTorch's verifier knows neither uint32 nor the 8-bit floats.
    unverified = EdgeCompileConfig(_check_ir_validity=False)
    partitioner = AnodizePartitioner(strict=True)
    edge = to_edge_transform_and_lower(
        export(model, x), partitioner=[partitioner], compile_config=unverified
    )
    loaded = Loaded(edge.to_executorch().buffer)
    assert_matches(loaded(x), model(x))
    assert loaded.explain().weight_bytes < 5 * normal.numel() * 1.2


def test_a_scale_that_is_no_number_is_refused():
    parts = {"codes": torch.zeros(2, 16).byte(), "scales": torch.full((2, 1), 255).byte()}

    def linear(x, **parts):
        return F.linear(x, decode(list(parts.values()), ggml.MXFP4.text, 32, torch.float32))

    with pytest.raises(ValueError, match="not finite"):
        delegate(Function(linear, **parts), torch.ones(1, 32))


def test_parts_that_do_not_fit_their_format_are_refused():
    with pytest.raises(ValueError, match=r"scales must be uint8 \[2, 1\], not float \[2, 1\]"):
        decode([torch.zeros(2, 16).byte(), torch.ones(2, 1)], ggml.MXFP4.text, 32, torch.float32)
    with pytest.raises(ValueError, match="there is no format"):
        Coded(3, 32, True, levels=Levels.FP4)
