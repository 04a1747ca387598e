"""Every write to a buffer takes effect as in eager, and every method sees it."""

import copy

import pytest
import torch
from executorch.exir import to_edge

import anodize
from anodize.pte import read_method
from tests.support import Function, Loaded, assert_matches, delegate, export, lower


def outside(x):
    return x.double().abs().float()


def modules(functions, **buffers):
    return {name: Function(function, **buffers) for name, function in functions.items()}


def assert_same_calls(methods, strict=True, load=None):
    """Calls each method twice over, and all that are named "read" after each."""
    eager, x = copy.deepcopy(methods), torch.randn(4)
    programs = {name: export(module, x) for name, module in methods.items()}
    loaded = load(programs) if load else lower(programs, strict)
    readers = [name for name in methods if name.startswith("read")]
    for name in [each for first in [*methods] * 2 for each in (first, *readers)]:
        x = torch.randn(4)
        assert_matches(loaded(x, method=name), eager[name](x))
    return loaded


def through_to_backend(programs):
    return Loaded(to_edge(programs).to_backend(anodize.AnodizePartitioner()).to_executorch().buffer)


def read(x, a, b, **_):
    return torch.stack([a, b]) * 1


def swap(x, a, b, **_):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return x * 2


def keep_twice(x, a, b, **_):
    y = x * 3
    a.copy_(y)
    b.copy_(y)
    return x + 1, y


def return_the_old_value(x, a, **_):
    old = a.clone()
    a.copy_(x)
    return old


ASSIGNMENTS = {
    "input": lambda x, a, **_: (a.copy_(x), x * 2)[1],
    "constant": lambda x, a, first, **_: (a.copy_(first), x * 2)[1],
    "buffer": lambda x, a, b, **_: (b.copy_(a), a.add_(x), x * 2)[2],
    "returned": lambda x, b, **_: b.copy_(x),
    "nothing else": lambda x, a, **_: (a.copy_(x), x)[1],
    "swap": swap,
    "twice": keep_twice,
    "old": return_the_old_value,
    "read": read,
    "read as it is": lambda x, a, **_: a,
}


@pytest.mark.parametrize("strict", [True, False])
def test_a_buffer_takes_a_value_that_no_operator_computed(strict):
    a, b, first = (torch.randn(4) for _ in range(3))
    loaded = assert_same_calls(modules(ASSIGNMENTS, a=a, b=b, first=first), strict)
    assert all(loaded.explain(name).outside == [] for name in ASSIGNMENTS)


@pytest.mark.parametrize("how", ["strict", "outside", "decomposed"])
def test_a_write_converts_and_broadcasts(how):
    @torch.no_grad()
    def step(x, whole, wide):
        return whole.copy_(x * 9) + 1, wide.copy_(x) * 2

    model = Function(step, whole=torch.zeros(4, dtype=torch.int32), wide=torch.zeros(3, 4))
    if how != "decomposed":
        assert_same_calls({"forward": model}, strict=how == "strict")
        return
    with pytest.raises(ValueError, match="another type or shape"):
        lower(export(model, torch.ones(4)).run_decompositions({}))


def test_buffers_that_are_rebound_take_the_old_values():
    class Rebinding(Function):
        def forward(self, x):
            self.a, self.b, self.c = self.b + x, self.c.clone(), self.a.clone()
            return x * 2

    def copies(x, a, b, c):
        return c.copy_(a.copy_(b)) + b.copy_(a)

    buffers = {name: torch.randn(4) for name in "abc"}
    model, x = Rebinding(None, **buffers), torch.randn(4)
    eager = copy.deepcopy(model)
    reader = Function(lambda x, a, b, c: torch.stack([a, b, c]), **buffers)
    loaded = lower({"forward": export(model, x), "read": export(reader, x)})
    for _ in range(3):
        loaded(x), eager(x)
        assert_matches(loaded(x, method="read"), torch.stack([eager.a, eager.b, eager.c]))
    assert_same_calls({"copies": Function(copies, **buffers), "read": reader})


def test_operators_outside_keep_the_sharing():
    functions = {
        "between": lambda x, a, **_: (a.add_(outside(a * x)), x * 2)[1],
        "reads first": lambda x, a, **_: (a.copy_(outside(a) - x), x * 2)[1],
        "writes last": lambda x, b, **_: (b.copy_(outside(x)), x * 2)[1],
        "returns early": lambda x, a, **_: (a.add_(outside(x) + 1), x.double())[1].float(),
        "replaces": lambda x, a, b: (a.add_(x), b.copy_(outside(b)) + x)[1],
        "reads the new": lambda x, a, **_: outside(a.mul_(x)) + a,
        "reads the old late": lambda x, a, **_: (outside(outside(x) + 1) * a, a.copy_(x * 2))[0],
        "exchanges": lambda x, a, b: (outside(a * x) + b, swap(x, a, b))[0],
        "read": read,
        "read a clone": lambda x, a, **_: outside(a.clone()),
    }
    strided = torch.randn(4, 2)[:, 0]
    assert_same_calls(modules(functions, a=strided, b=torch.randn(4)), strict=False)


@pytest.mark.parametrize("strict", [True, False])
def test_a_method_may_only_write(strict):
    def reset(a):
        a.zero_()

    def add(x, a):
        a.add_(x)

    a, x = torch.ones(4), torch.randn(4)
    methods = modules({"reset": reset, "add": add, "read": lambda a: a * 1}, a=a)
    loaded = lower({n: export(m, *[x] * (n == "add")) for n, m in methods.items()}, strict)
    assert loaded(x, method="add").shape == (0,)
    assert_matches(loaded(method="read"), 1 + x)
    loaded(method="reset")
    assert loaded(method="read").tolist() == [0] * 4
    assert loaded.explain("reset").outside == []


def test_a_write_that_cannot_be_lowered_names_its_cause():
    with pytest.raises(ValueError, match="returns no tensor"):
        delegate(Function(lambda x, a: (a.add_(x), ())[1], a=torch.ones(4)), torch.ones(4))
    model = Function(lambda x: model.gain.add_(x) * 2)
    model.gain = torch.nn.Parameter(torch.ones(4), requires_grad=False)
    with pytest.raises(ValueError, match="parameter gain is written"):
        delegate(model, torch.ones(4))


def test_the_item_of_a_state_is_read_outside():
    def step(x, count):
        number = count[0].item()
        count.add_(1)
        return x * number

    assert_same_calls(modules({"forward": step}, count=torch.tensor([2])), strict=False)


def test_a_cache_beside_an_operator_outside_is_still_written_in_place():
    def step(x, position, cache):
        return outside(cache.index_copy_(0, position, x)[:4] * 2) + 1

    model = Function(step, cache=torch.zeros(1 << 20))
    loaded = delegate(model, torch.ones(1), torch.tensor([2]), strict=False)
    assert loaded(torch.ones(1), torch.tensor([2])).tolist() == [1, 1, 3, 1]
    assert (loaded.explain().partitions, loaded.explain().arena_bytes) == (2, 0)
    assert len(loaded.data) < 50_000


@pytest.mark.parametrize(
    ("reader", "dtype"),
    [
        (lambda x, a: outside(a) + x, torch.float32),
        (lambda x, a: a.double(), torch.float32),
        (lambda x, a: a.float() + x, torch.float64),
    ],
    ids=["operator", "whole method", "type"],
)
def test_sharing_that_cannot_be_kept_is_refused(reader, dtype):
    functions = {"read": reader, "write": lambda x, a: (a.add_(x), x * 2)[1]}
    with pytest.raises(ValueError, match="cannot share the buffer a"):
        assert_same_calls(modules(functions, a=torch.ones(4, dtype=dtype)), strict=False)


def test_to_backend_is_right_or_refuses():
    def lowered(*names):
        functions = {name: ASSIGNMENTS[name] for name in names}
        methods = modules(functions, a=torch.randn(4), b=torch.randn(4))
        assert_same_calls(methods, load=through_to_backend)

    with pytest.raises(ValueError, match="to_edge_transform_and_lower"):
        lowered("input", "read")
    with pytest.raises(ValueError, match="to_edge_transform_and_lower"):
        lowered("buffer")
    lowered("old")


def test_a_float64_buffer_stays_outside():
    def step(x, total):
        return total.float() * x, total.add_(x.double()).float()

    assert_same_calls(modules({"forward": step}, total=torch.ones(4).double()), strict=False)


def count(x, **buffers):
    (state,) = buffers.values()
    return state.add_(x[: state.shape[-1]]) * 1


def look(x, **buffers):
    (state,) = buffers.values()
    return state * 1


def test_equal_names_are_not_shared_and_two_names_of_one_buffer_are():
    first, halves, strided = torch.zeros(4), torch.randn(4, 2), torch.randn(4, 3).T
    methods = {
        "one": Function(count, state=first),
        "another module": Function(count, state=torch.zeros(4)),
        "another name": Function(count, total=first),
        "even": Function(count, state=halves[:, 0]),
        "odd": Function(count, state=halves[:, 1]),
        "strided": Function(count, state=strided),
        "read a constant": Function(look, state=torch.arange(4, dtype=torch.int32)),
        "read by another name": Function(look, seen=first),
        "read strided": Function(look, state=strided),
    }
    assert_same_calls(methods)


def test_copies_of_a_module_are_pointed_out(caplog):
    assert_same_calls({name: Function(count, state=torch.ones(4)) for name in "ab"})
    assert "do not share them: state" in caplog.text


def test_buffers_that_overlap_are_refused():
    whole = torch.zeros(4)
    methods = {"write": Function(count, a=whole), "read": Function(look, b=whole[1:3])}
    with pytest.raises(ValueError, match="b is another view"):
        assert_same_calls(methods)


def test_one_method_may_know_a_buffer_by_two_names():
    class Tied(torch.nn.Module):
        def __init__(self, state):
            super().__init__()
            self.writer, self.reader = Function(count, a=state), Function(look, b=state)

        def forward(self, x):
            return self.reader(x) + self.writer(x) * self.reader(x)

    state = torch.randn(4)
    assert_same_calls({"both": Tied(state), "read": Function(look, c=state)})


@pytest.mark.parametrize(
    ("write", "is_narrowed"),
    [
        (lambda a, i, x: a.index_copy_(0, i, x), True),
        (lambda a, i, x: a.index_put_((i,), x), True),
        (lambda a, i, x: a.index_put_((i,), x, accumulate=True), False),
        (lambda a, i, x: a.index_add_(0, i, x), False),
        (lambda a, i, x: a.index_copy_(0, i, a[i] + x), False),
    ],
    ids=["copy", "put", "accumulate", "add", "read and add"],
)
def test_a_state_is_narrowed_only_where_no_result_changes(write, is_narrowed):
    model = Function(lambda i, x, a: write(a, i, x).bfloat16(), a=torch.full((64,), 256.0))
    inputs = torch.tensor([1]), torch.tensor([0.75])
    loaded = delegate(copy.deepcopy(model), *inputs)
    for _ in range(4):
        assert torch.equal(loaded(*inputs), model(*inputs))
    assert loaded.explain().state_bytes == 64 * (2 if is_narrowed else 4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_that_is_only_gathered_from_is_not_kept_resident(is_tied):
    def model(tokens, table, head):
        return torch.nn.functional.linear(table[tokens], table if is_tied else head)

    module = Function(model, table=torch.randn(4096, 16), head=torch.randn(4096, 16))
    tokens = torch.tensor([4095, 7])
    loaded = delegate(module, tokens)
    assert_matches(loaded(tokens), module(tokens))
    (program,) = read_method(loaded.data, "forward").partitions
    sparse = [blob.length for blob in program.blobs if blob.isSparse]
    assert sparse == ([] if is_tied else [module.table.nbytes])
