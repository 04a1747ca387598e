"""What shares a dispatch, and that sharing changes no result."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from anodize.pte import read_method
from tests.compiler.weights import random_linear
from tests.support import assert_matches, check, export, in_float64, lower


class Layers(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def dispatches(function, *layers):
    """For one row, after checking the paths for one row, a few and many."""
    model = Layers(function, *layers)
    loaded = check(model, torch.randn(3, 64), dynamic=[{0: Dim("rows", min=1, max=64)}])
    for x in (torch.randn(1, 64), torch.randn(21, 64)):
        assert_matches(loaded(x), in_float64(model, x))
    return loaded.explain().dispatches


def rotate_halves(y):
    first, second = y.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotate_neighbours(y):
    return torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)


def test_norm_gate_and_residual_take_two_dispatches():
    def block(x, norm, gate, up, down):
        return x + down(F.silu(gate(norm_x := norm(x))) * up(norm_x))

    norm = torch.nn.RMSNorm(64, eps=1e-5)
    norm.weight.data.normal_()
    layers = random_linear(64, 96, bias=True), random_linear(64, 96), random_linear(96, 64)
    assert dispatches(block, norm, *layers) == 2


def test_a_gate_split_from_one_projection():
    def gated(x, projection):
        gate, up = projection(x).chunk(2, -1)
        return F.gelu(gate) * up

    assert dispatches(gated, torch.nn.Linear(64, 44)) == 1


@pytest.mark.parametrize("rotate", [rotate_halves, rotate_neighbours])
def test_rotary_embedding_joins_the_projections(rotate):
    def projections(x, *layers):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(0, 1) for layer in layers)
        cos, sin = x[:, :16], x[:, 16:32]
        return q * cos + rotate(q) * sin, k * cos + rotate(k) * sin, v

    layers = (random_linear(64, columns, bias=True) for columns in (64, 32, 32))
    assert dispatches(projections, *layers) == 1


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, a, b: (y := a(x)).relu() + y, 1),
        (lambda x, a, b: ((y := a(x)).relu(), y), 1),
        (lambda x, a, b: (h := x + a(x), b(h) + h), 2),
        (lambda x, a, b: (h := F.rms_norm(x, [64], eps=1e-5), a(h)), 2),
        (lambda x, a, b: a(x) * b(x).softmax(-1), 2),
        (lambda x, a, b: a(x) + b(b(x)), 2),
        (lambda x, a, b: (y := a(x))[:, :32] + y[:, 1:33], 2),
        (lambda x, a, b: ((y := a(x))[:, 20:40].exp(), y[:, 30:].sum(1)), 2),
    ],
    ids=["twice", "returned", "residual", "norm", "sibling", "descendant", "overlap", "part"],
)
def test_a_fused_value_with_a_second_consumer(function, count):
    assert dispatches(function, random_linear(64, 64), random_linear(64, 64)) == count


@pytest.mark.parametrize("layout", [(3, 2, 16), (2, 3, 16)], ids=["end to end", "by head"])
def test_rotary_embedding_joins_a_fused_projection(layout):
    def projections(x, fused):
        q, k, v = fused(x).unflatten(-1, layout).unbind(1 + layout.index(3))
        cos, sin = x[:, None, :16], x[:, None, 16:32]
        return q * cos + rotate_halves(q) * sin, k * cos + rotate_halves(k) * sin, v.relu()

    assert dispatches(projections, random_linear(64, 96, bias=True)) == 1


@pytest.mark.parametrize("depth", [64, 2200])
def test_layer_norm_joins_its_projection_and_keeps_a_small_variance(depth):
    norm = torch.nn.LayerNorm(depth)
    norm.weight.data.normal_()
    norm.bias.data.normal_()
    model = Layers(lambda x, norm, linear: linear(norm(x)), norm, torch.nn.Linear(depth, 10))
    loaded = check(model, torch.randn(3, depth), dynamic=[{0: Dim("rows", min=1, max=64)}])
    assert loaded.explain().dispatches == 1
    for rows in (1, 3, 21):
        x = torch.randn(rows, depth) + 1000
        assert_matches(loaded(x), in_float64(model, x), 2e-4)


def test_methods_that_fuse_differently_store_their_weights_once():
    gate, up = random_linear(512, 256), random_linear(512, 256)
    methods = {
        "gated": Layers(lambda x, gate, up: F.silu(gate(x)) * up(x), gate, up),
        "rotated": Layers(lambda x, gate, up: (y := gate(x)) + rotate_halves(y), gate, up),
        "plain": Layers(lambda x, gate, up: up(x), gate, up),
    }
    rows = [{0: Dim("rows", min=1, max=64)}]
    programs = {name: export(m, torch.randn(2, 512), dynamic=rows) for name, m in methods.items()}
    loaded = lower(programs)
    blobs = {
        blob.key: blob.length
        for name in methods
        for blob in read_method(loaded.data, name).partitions[0].blobs
    }
    assert sum(blobs.values()) <= lower(programs["gated"]).explain().weight_bytes + 16384
    for name, model in methods.items():
        assert loaded.explain(name).dispatches == 1
        for x in (torch.randn(count, 512) for count in (1, 3, 9, 40)):
            assert_matches(loaded(x, method=name), in_float64(model, x))


def test_more_operands_than_buffer_slots():
    inputs = [torch.randn(2, 3) for _ in range(40)]
    check(lambda *xs: (sum(xs), torch.cat(xs)), *inputs)


def labels_with(loaded, rows):
    return [dispatch.label for dispatch in loaded.explain(size=rows).program]


def test_a_small_matrix_keeps_its_norm_for_as_many_rows_as_a_draft_has():
    def normalized(columns):
        return torch.nn.Sequential(torch.nn.RMSNorm(256, 1e-5), random_linear(256, columns))

    rows = [{0: Dim("rows", min=1, max=64)}]
    model = normalized(22)
    small = check(model, torch.randn(2, 256), dynamic=rows)
    for x in (torch.randn(count, 256) for count in range(3, 10)):
        assert_matches(small(x), in_float64(model, x))
    large = lower(export(normalized(40_000), torch.randn(2, 256), dynamic=rows))
    assert [len(labels_with(small, count)) for count in (4, 8, 9)] == [1, 1, 2]
    assert [len(labels_with(large, count)) for count in (4, 5)] == [1, 2]


def test_a_norm_of_which_only_the_last_rows_are_read_joins_their_matmul():
    layer = random_linear(64, 10)

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, wanted):
            normalized = F.rms_norm(x, [64])
            return self.layer(normalized.narrow(0, x.shape[0] - wanted.shape[0], wanted.shape[0]))

    sizes = [{0: Dim("tokens", min=1, max=40)}, {0: Dim("wanted", min=1, max=8)}]
    loaded = check(Head(), torch.randn(9, 64), torch.zeros(2), dynamic=sizes)
    assert loaded.explain().dispatches == 1
    for tokens, wanted in [(1, 1), (40, 1), (8, 8), (13, 5)]:
        inputs = torch.randn(tokens, 64), torch.zeros(wanted)
        assert_matches(loaded(*inputs), in_float64(Head(), *inputs))
    with pytest.raises(RuntimeError, match="elements, not"):
        loaded(torch.randn(3, 64), torch.zeros(5))


def test_a_padded_norm_computes_no_statistics_for_its_padding():
    def padded(x):
        return F.pad(F.rms_norm(x, [64]), (0, 0, 4000, -4000))

    assert check(padded, torch.randn(4002, 64)).explain().dispatches == 2
