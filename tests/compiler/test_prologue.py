"""What a matvec computes ahead of its product: norms, a residual that it stores, and gates."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from anodize.ir import views
from anodize.ir.values import copy
from anodize.kernels.devices import APPLE
from anodize.ops.stored import stored
from anodize.schedule.steps import schedule
from tests.compiler.test_fusion import Layers, dispatches
from tests.compiler.test_schedule import (
    divided_by_sum,
    exp,
    given,
    graph_of,
    linear,
    mapped,
    reasons,
)
from tests.compiler.weights import random_linear
from tests.support import Function, assert_matches, check, delegate


def rms(x):
    return F.rms_norm(x, [64], eps=1e-5)


def residual(x):
    return x + rms(x.flip(1))


def after_layer_norm(x, a, b):
    h = F.layer_norm(x + 3, [64])
    return h + b(a(rms(h)))


def one_pass_variance(x, a, b):
    mean = x.mean(1, keepdim=True)
    return a(x * ((x * x).mean(1, keepdim=True) - mean * mean).rsqrt())


def read_by_the_first_row(x, a, b, then=rms):
    """Threadgroups cannot read what the first of them is storing."""
    y = a(then(h := residual(x)))
    return torch.cat([torch.ones(1, 64), y]).narrow(0, 0, x.shape[0]) + y + h


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, a, b: (h := residual(x)) + b(a(rms(h))), 2),
        (lambda x, a, b: (h := residual(x)) + b(a(h)), 2),
        (after_layer_norm, 2),
        (lambda x, a, b: (h := residual(x)) + a(rms(h)), 2),
        (read_by_the_first_row, 2),
        (lambda x, a, b: read_by_the_first_row(x, a, b, then=lambda h: h * x), 2),
        (one_pass_variance, 1),
        (lambda x, a, b: b(stored(a(x).tanh()) * x.flip(1)), 2),
    ],
    ids=[
        *("before a norm", "before a matmul", "three statistics", "read by the epilogue"),
        *("read by the first row", "and before a gate", "two statistics in one scale", "gate"),
    ],
)
def test_any_number_of_rows(function, count):
    assert dispatches(function, random_linear(64, 64), random_linear(64, 64)) == count


def test_two_formats_side_by_side_both_compute_the_residual():
    def block(x, a, dense, b):
        n = rms(h := residual(x))
        return h + b(a(n)) + b(dense(n).relu())

    layers = random_linear(64, 64), torch.nn.Linear(64, 64), random_linear(64, 64)
    model = Layers(block, *layers)
    first, *_ = check(model, torch.randn(1, 64)).explain().program
    assert first.label.count("norm + norm") == 2


def shared_norm():
    return divided_by_sum(given(1, 1, 16))


def test_a_norm_that_is_stored_is_not_moved_past_the_product():
    norm = shared_norm()
    loop, step, _ = schedule(graph_of(linear(norm, 4), exp(norm)), APPLE).steps
    assert loop.hosts == (step,)
    assert (step.normalization.shared, step.normalization.is_factored) == (norm, False)


def test_only_the_outer_norm_moves_past_the_product():
    norm = shared_norm()
    *_, step, _ = schedule(graph_of(linear(divided_by_sum(norm), 4), exp(norm)), APPLE).steps
    assert (step.normalization.shared, step.normalization.is_factored) == (norm, True)


def test_a_large_matmul_leaves_the_residual_its_own_dispatch():
    norm = shared_norm()
    decided = schedule(graph_of(linear(norm, 4), exp(norm)), replace(APPLE, redoing_weights=63))
    assert reasons(decided, "prologue") == [
        "so many threadgroups would compute it that a dispatch costs less"
    ]


def test_a_matmul_of_one_row_of_several_cannot_store_them():
    norm = divided_by_sum(given(1, 3, 16))
    last = views.view(norm, (1, 1, 16), lambda at: (0, 2, at[2]))
    decided = schedule(graph_of(linear(last, 4), exp(norm)), APPLE)
    assert reasons(decided, "prologue") == ["the matmul reads only a part of it"]


@pytest.mark.parametrize(("function", "is_fused"), [(lambda x: x, True), (exp, False)])
def test_only_a_cheap_gate_joins_the_matmul(function, is_fused):
    factor = function(copy(given(1, 1, 16)))
    gate = mapped(lambda a, b: a * b, factor, copy(given(1, 1, 16, number=1)))
    *_, step = schedule(graph_of(linear(gate, 4)), APPLE).steps
    assert (step.normalization is not None) == is_fused


@pytest.mark.parametrize(
    ("gain", "stays_narrow"),
    [(lambda w: w.float(), True), (lambda w: 1 + w.float(), False)],
    ids=["a factor", "with more to work out at export"],
)
def test_a_gain_that_is_only_widened_is_stored_narrow(gain, stays_narrow):
    def layer(x, gains, weight):
        return F.linear(rms(x) * gain(gains), weight)

    model = Function(layer, gains=torch.randn(64).half(), weight=torch.randn(8, 64))
    x = torch.randn(1, 64)
    loaded = delegate(model, x)
    assert_matches(loaded(x), model(x))
    (dispatch,) = loaded.explain().program
    assert ("float16" in dispatch.reads) == stays_narrow
