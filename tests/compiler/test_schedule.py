"""The scheduler's decisions on IR that is built by hand."""

from dataclasses import replace

import numpy as np
import pytest

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.attention import PRODUCT, Attention, total_or_one
from anodize.ir.dtypes import DType
from anodize.ir.graph import Argument, Graph
from anodize.ir.printer import Printer
from anodize.ir.templates import Matmul
from anodize.ir.values import Buffer, Constant, Map, Region, Source, reduce
from anodize.ir.verify import IllegalGraphError, verify
from anodize.kernels.devices import APPLE
from anodize.kernels.plan import plan
from anodize.kernels.target import Target
from anodize.schedule import steps

FLOAT = DType.float32


def schedule(graph, **limits):
    return steps.schedule(graph, replace(APPLE, **limits))


def given(*shape, number=0):
    return Source(shape, Buffer(Region.Input, FLOAT, ix.product(shape), number))


def graph_of(*results):
    return Graph(outputs=[Argument("out", x, tuple(range(len(x.shape)))) for x in results])


def linear(x, columns, dtype=FLOAT):
    return Matmul(x, Constant(np.zeros((columns, x.shape[2]), dtype.name), dtype), None, FLOAT)


def mapped(function, *xs):
    return Map(xs[0].shape, FLOAT, lambda at: function(*(x.at(at) for x in xs)))


def exp(x):
    return mapped(lambda a: sc.apply("precise::exp", a), x)


def columns(x, first, count):
    return views.view(x, (*x.shape[:2], count), lambda at: (*at[:2], first + at[2]))


def divided_by_sum(x, term=lambda a: a * a):
    """Along the last axis."""
    shape = (*x.shape[:-1], 1)
    total = reduce(shape, FLOAT, "Sum", x.shape[-1], lambda at, k: term(x.at((*at[:-1], k))))
    return mapped(lambda a, b: a / b, x, views.broadcast(total, x.shape))


def attention(query, key):
    return Attention(query, key, key, lambda _: PRODUCT, total_or_one, FLOAT, FLOAT)


def reasons(decided, fusion):
    return [refusal.reason for refusal in decided.refusals if refusal.fusion == fusion]


def test_a_cheap_map_is_recomputed_and_a_costly_one_is_stored():
    x = given(4, 8)
    cheap, costly = mapped(lambda a: a + 1, x), exp(x)
    decided = schedule(
        graph_of(*(mapped(lambda a, b, n=n: a * b + n, cheap, costly) for n in (1, 2)))
    )
    assert cheap in decided.placement.inlined
    assert decided.placement.buffer(costly).region is Region.Arena
    assert reasons(decided, "inlining") == ["2 kernels read it, and it is not cheap"]


def test_the_device_table_limits_what_is_inlined():
    first = mapped(lambda a: a + 1, given(4, 8))
    graph = graph_of(exp(exp(first)))
    assert first in schedule(graph).placement.inlined
    assert reasons(schedule(graph, most_inlined=1), "inlining") == [
        "its reader's code would be too long"
    ]


@pytest.mark.parametrize(
    ("combine", "rows", "reader", "is_stored"),
    [
        (lambda a, b: a + b, 1, divided_by_sum, True),
        (lambda a, b: a + b, 6, divided_by_sum, False),
        (lambda a, b: a * b, 1, divided_by_sum, False),
        (lambda a, b: a + b, 1, exp, False),
    ],
)
def test_a_matmul_adds_the_last_residual_for_a_norm_of_one_row(combine, rows, reader, is_stored):
    x = given(1, 6, 16)
    total = mapped(combine, x, linear(x, 16))
    last = views.view(total, (1, rows, 16), lambda at: (0, at[1] + 6 - rows, at[2]))
    decided = schedule(graph_of(reader(last)))
    assert (total in decided.steps[0].values) == is_stored
    assert len(decided.steps) == 2


def test_scheduling_leaves_the_graph_as_it_was():
    shared = exp(given(4, 8))
    first, second = (mapped(lambda a, n=n: a + n, shared) for n in (1, 2))
    before = Printer().graph(graph_of(first))
    assert shared in schedule(graph_of(first)).placement.inlined
    assert shared not in schedule(graph_of(first, second)).placement.inlined
    assert shared in schedule(graph_of(first)).placement.inlined
    assert Printer().graph(graph_of(first)) == before


def test_two_projections_and_their_product_are_one_step():
    x = given(1, 3, 16)
    gate, up = linear(x, 4), linear(x, 4)
    (step,) = schedule(graph_of(mapped(lambda a, b: a * b, gate, up))).steps
    (section,) = step.sections
    assert section.weight_rows([gate, up]).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_matmuls_of_different_formats_stay_apart():
    x = given(1, 3, 16)
    decided = schedule(graph_of(linear(x, 4), linear(x, 4, DType.float16)))
    assert len(decided.steps) == 2
    assert reasons(decided, "merging") == ["their weights have different formats"]


def test_each_reader_of_a_fused_weight_gets_its_own_columns():
    y = linear(given(1, 3, 16), 12)
    pairs = mapped(lambda a, b: a * b, columns(y, 4, 2), columns(y, 6, 2))
    (step,) = schedule(graph_of(pairs, exp(columns(y, 8, 4)))).steps
    assert [s.weight_rows([y]).tolist() for s in step.sections] == [[4, 6, 5, 7], [8, 9, 10, 11]]


def test_a_matmul_with_another_reader_is_also_stored_whole():
    y = linear(given(1, 3, 16), 12)
    decided = schedule(graph_of(exp(columns(y, 4, 8)), divided_by_sum(y)))
    step, _ = decided.steps
    assert [s.weight_rows([y]).tolist() for s in step.sections] == [[*range(4, 12)], [0, 1, 2, 3]]
    assert all(y in [store.target for store in section.stores] for section in step.sections)
    assert reasons(decided, "epilogue") == [
        "it has a reduction, which needs more than a pair of results"
    ]


def test_two_epilogues_cannot_have_one_column():
    y = linear(given(1, 3, 16), 12)
    decided = schedule(graph_of(exp(columns(y, 0, 8)), exp(columns(y, 6, 6))))
    assert reasons(decided, "epilogue") == ["another epilogue has those columns"]


@pytest.mark.parametrize(("term", "commutes"), [(lambda a: a * a, True), (lambda a: a, False)])
def test_only_a_sum_of_squares_moves_past_the_product(term, commutes):
    loop, step = schedule(graph_of(linear(divided_by_sum(given(1, 3, 16), term), 4))).steps
    assert loop.hosts == (step,)
    assert step.normalization.is_factored == commutes


def test_a_norm_with_another_reader_is_stored():
    norm = divided_by_sum(given(1, 3, 16))
    decided = schedule(graph_of(linear(norm, 4), exp(norm)))
    assert reasons(decided, "prologue") == ["the matmul has experts, or never a single row"]


def test_a_norm_of_each_part_of_a_row_is_stored():
    norm = views.reshape(divided_by_sum(given(1, 3, 2, 8)), (1, 3, 16))
    decided = schedule(graph_of(linear(norm, 4)))
    assert reasons(decided, "prologue") == ["its statistics are not those of the matmul's rows"]


@pytest.mark.parametrize(("queries", "dispatches"), [(2, 1), (40, 2)])
def test_attention_for_a_few_queries_normalizes_its_own_head(queries, dispatches):
    query, key = (
        divided_by_sum(given(1, 4, queries, 8)),
        divided_by_sum(given(1, 2, 5, 8, number=1)),
    )
    grouped = views.view(key, (1, 4, 5, 8), lambda at: (at[0], at[1] // 2, *at[2:]))
    compiled = plan(graph_of(attention(query, grouped)), Target.of("apple"))
    assert [x.domain for x in compiled.schedule.steps[-1].prologue] == [(1, 1, 1, 8), (1, 1, 5, 8)]
    assert len(compiled.launches) == dispatches


def test_a_head_that_attention_skips_is_still_written():
    key = divided_by_sum(given(1, 3, 5, 8, number=1))
    result = attention(given(1, 2, 1, 8), views.view(key, (1, 2, 5, 8), lambda at: at))
    (loop,) = schedule(graph_of(result)).steps[-1].prologue
    assert loop.domain == (1, 3, 5, 8)


def test_the_printer_shows_each_element():
    x = given(1, 2, 8)
    graph = graph_of(linear(divided_by_sum(x), 4))
    graph.inputs.append(Argument("x", x))
    assert Printer(graph).graph(graph).splitlines() == [
        "x: float32[1, 2, 8] = input",
        "v0: float32[1, 2, 1] = map",
        "  v0[0, i1, 0] = sum(x[0, i1, k] * x[0, i1, k] for k < 8)",
        "v1: float32[1, 2, 8] = map",
        "  v1[0, i1, i2] = x[0, i1, i2] / v0[0, i1, 0]",
        "w0: float32[4, 8] = weight",
        "v2: float32[1, 2, 4] = matmul",
        "  left = v1[0, i1, i2]",
        "  right, float32 = w0[i0, i1]",
        "return v2",
    ]


@pytest.mark.parametrize(
    ("element", "fault"),
    [
        (lambda x, at: x.at(at[:1]) + 1, "wrong number of indices"),
        (lambda x, at: x.at((at[0], ix.variable("stray", 8))), "variable that nothing defines"),
        (lambda x, at: sc.Apply("+", (x.at(at), sc.Position(at[0])), FLOAT), "different types"),
    ],
)
def test_the_verifier_shows_an_illegal_value(element, fault):
    x = given(4, 8)
    with pytest.raises(IllegalGraphError, match=rf"{fault}:\n.*float32\[4, 8\] = map"):
        verify(graph_of(Map(x.shape, FLOAT, lambda at: element(x, at))))
