"""Mixtures of experts, written with `anodize::expert_linear`, against a loop over tokens."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from anodize import bitstream
from tests.support import Function, assert_matches, delegate, relative_error

expert_linear = torch.ops.anodize.expert_linear


def reference(x, weight, bias, experts, shares):
    inputs = x.double() if x.dim() == 3 else x.double()[:, None].expand(-1, experts.shape[1], -1)
    results = torch.einsum("tknd,tkd->tkn", weight.double()[experts], inputs)
    results = results if bias is None else results + bias.double()[experts]
    return results if shares is None else torch.einsum("tkn,tk->tn", results, shares.double())


class Stack(torch.nn.Module):
    """Float if `bits` is None."""

    def __init__(self, count, rows, columns, bits, dtype=torch.float32):
        super().__init__()
        self.bits, self.columns = bits, columns
        if bits is None:
            self.register_buffer("floats", (torch.randn(count, rows, columns) / 8).to(dtype))
            return
        codes = torch.randint(2**bits, (count, rows, columns), dtype=torch.uint8)
        scales = (torch.rand(count, rows, -(-columns // 16)) + 0.5) / 2**bits / 4
        self.register_buffer("codes", torch.from_numpy(bitstream.pack(codes.numpy(), bits)))
        self.register_buffer("scales", scales.to(dtype))
        self.register_buffer("offsets", (scales * -(2 ** (bits - 1))).to(dtype))

    def forward(self):
        if self.bits is None:
            return self.floats
        parts = (self.codes, self.bits, 16, self.columns, self.scales, self.offsets)
        return torch.ops.anodize.dequantize(*parts)


class Layers(torch.nn.Module):
    def __init__(self, bits, dtype, count=5):
        super().__init__()
        self.up, self.down = Stack(count, 44, 64, bits, dtype), Stack(count, 37, 44, bits, dtype)
        self.register_buffer("up_bias", torch.randn(count, 44).to(dtype))
        self.register_buffer("down_bias", torch.randn(count, 37).to(dtype))

    def forward(self, x, experts, shares, linear=expert_linear):
        hidden = linear(x, self.up(), self.up_bias, experts, None)
        return hidden, linear(hidden.tanh(), self.down(), self.down_bias, experts, shares)


def tokens_up_to(most, inputs):
    return [{0: Dim("tokens", min=1, max=most)}] * inputs


def labels(loaded):
    return [dispatch.label for dispatch in loaded.explain().program]


@pytest.mark.parametrize(
    ("bits", "dtype", "target"),
    [
        (3, torch.float32, "apple"),
        (4, torch.float16, "cpu"),
        *(
            pytest.param(bits, dtype, target, marks=pytest.mark.slow)
            for bits, dtype, target in [
                (None, torch.float16, "apple"),
                (1, torch.float32, "nvidia"),
                (2, torch.bfloat16, "apple"),
                (4, torch.float16, "apple"),
                (5, torch.float16, "nvidia"),
                (6, torch.float32, "apple"),
                (7, torch.float32, "cpu"),
                (8, torch.float16, "apple"),
            ]
        ),
    ],
)
def test_any_choice_of_experts_for_one_token_some_and_many(bits, dtype, target):
    def inputs(tokens, experts):
        return torch.randn(tokens, 64).to(dtype), experts, torch.rand(tokens, 3)

    model = Layers(bits, dtype)
    example = inputs(2, torch.zeros(2, 3, dtype=torch.int64))
    loaded = delegate(model, *example, dynamic=tokens_up_to(120, 3), target=target)
    for tokens in (1, 3, 5, 26, 27, 120):
        # A token may name an expert twice, and all may name the same one.
        for experts in (torch.randint(5, (tokens, 3)), torch.full((tokens, 3), 4)):
            given = inputs(tokens, experts)
            expected = model(*given, linear=reference)
            assert_matches(loaded(*given), expected)
            assert_matches(model(*given), expected)
    assert len(labels(loaded)) == 2
    with pytest.raises(RuntimeError, match="an expert of expert_linear is out of range"):
        loaded(*inputs(1, torch.tensor([[0, 5, 1]])))


def softmax_router(logits):
    shares, experts = logits.softmax(-1).topk(3)
    return experts, shares / shares.sum(-1, keepdim=True)


def grouped_sigmoid_router(logits):
    scores = logits.sigmoid()
    biased = scores + torch.linspace(0, 0.2, logits.shape[1])
    merits = biased.unflatten(1, (4, -1)).topk(2)[0].sum(-1)
    is_open = torch.zeros_like(merits).scatter(1, merits.topk(2)[1], 1).bool()
    is_open = is_open.repeat_interleave(logits.shape[1] // 4, 1)
    experts = biased.masked_fill(~is_open, -torch.inf).topk(3)[1]
    shares = scores.gather(1, experts)
    return experts, 2.5 * shares / shares.sum(-1, keepdim=True)


class Block(torch.nn.Module):
    def __init__(self, route, count, is_shared):
        super().__init__()
        self.route, self.is_shared = route, is_shared
        self.norm = torch.nn.RMSNorm(64)
        self.router = torch.nn.Linear(64, count, bias=False)
        self.gate_up, self.down = Stack(count, 64, 64, 4), Stack(count, 64, 32, 4)
        self.shared_up, self.shared_down = Stack(1, 96, 64, 8), Stack(1, 64, 48, 8)
        for stack in (self.shared_up, self.shared_down):
            stack._buffers = {name: part[0] for name, part in stack._buffers.items()}
        self.shared_share = torch.nn.Linear(64, 1, bias=False)

    def forward(self, residual, linear=expert_linear):
        def gated(both):
            gate, up = both.chunk(2, -1)
            return F.silu(gate) * up

        x = self.norm(residual)
        if self.is_shared:
            shared = F.linear(gated(F.linear(x, self.shared_up())), self.shared_down())
        experts, shares = self.route(self.router(x))
        hidden = gated(linear(x, self.gate_up(), None, experts, None))
        result = linear(hidden, self.down(), None, experts, shares)
        if self.is_shared:
            result = result + self.shared_share(x).sigmoid() * shared
        return residual + result


@pytest.mark.parametrize(
    ("route", "count", "is_shared"),
    [
        (softmax_router, 8, True),
        (grouped_sigmoid_router, 256, False),
        pytest.param(softmax_router, 512, False, marks=pytest.mark.slow),
    ],
)
def test_a_block_is_four_dispatches_and_five_with_a_shared_expert(route, count, is_shared):
    model = Block(route, count, is_shared).requires_grad_(False)
    loaded = delegate(model, torch.randn(2, 64), dynamic=tokens_up_to(12, 1))
    assert len(labels(loaded)) == 4 + is_shared, labels(loaded)
    for tokens in (1, 2, 12):
        x = torch.randn(tokens, 64)
        assert relative_error(loaded(x), model(x, linear=reference)) < 1e-5


@pytest.mark.parametrize("has_shares", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_normalized_inputs_need_not_fill_their_last_chunk(has_shares):
    class Normalized(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = Stack(4, 20, 48, 4)

        def forward(self, x, experts, shares, linear=expert_linear):
            normalized = F.rms_norm(x, (48,))
            return linear(normalized, self.stack(), None, experts, shares if has_shares else None)

    def inputs(tokens):
        return torch.randn(tokens, 48), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)

    model = Normalized()
    loaded = delegate(model, *inputs(2), dynamic=tokens_up_to(3, 3))
    for given in (inputs(1), inputs(3)):
        assert_matches(loaded(*given), model(*given, linear=reference))


def test_a_token_reads_only_its_own_experts():
    def chosen(x, experts, weight):
        return expert_linear(x, weight, None, experts, None)

    weight = torch.randn(16, 32, 64)
    weight[::2] = torch.nan
    x, experts = torch.randn(40, 64), 2 * torch.randint(8, (40, 2)) + 1
    loaded = delegate(Function(chosen, weight=weight), x, experts, dynamic=tokens_up_to(40, 2))
    for tokens in (1, 40):
        expected = reference(x[:tokens], weight, None, experts[:tokens], None)
        assert_matches(loaded(x[:tokens], experts[:tokens]), expected)
    (dispatch,) = loaded.explain().program
    assert 2 * weight[0].nbytes < dispatch.bytes < 3 * weight[0].nbytes


def test_one_token_is_spread_over_the_gpu_however_long_a_prompt_may_be():
    def mixed(x, experts, shares, weight):
        return expert_linear(x, weight, None, experts, shares)

    def grid(tokens, dynamic):
        inputs = torch.ones(tokens, 2, 512), torch.zeros(tokens, 2).long(), torch.ones(tokens, 2)
        model = Function(mixed, weight=torch.ones(2, 256, 512))
        (dispatch,) = delegate(model, *inputs, dynamic=dynamic).explain().program
        return dispatch.threadgroups, dispatch.threads

    assert grid(2, tokens_up_to(512, 3)) == grid(1, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 7)}, r"x must have the shape \[2, 8\]"),
        ({"weight": torch.ones(4, 8)}, r"weight float \[E, N, K\]"),
        ({"experts": torch.ones(2, 1)}, "experts must be int64"),
        ({"shares": torch.ones(2, 2)}, r"shares must have the shape \[2, 1\]"),
        ({"experts": torch.tensor([[0], [-1]])}, "out of range"),
    ],
)
def test_bad_arguments_are_named(change, message):
    experts = torch.zeros(2, 1, dtype=torch.int64)
    good = {"x": torch.ones(2, 8), "weight": torch.ones(3, 4, 8), "experts": experts}
    with pytest.raises((ValueError, IndexError), match=message):
        expert_linear(**({"bias": None, "shares": None} | good | change))
