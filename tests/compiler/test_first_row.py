"""A causal convolution of a matmul's results, which is its epilogue for one token only."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from anodize.explain import explain
from tests.support import Function, assert_matches, delegate

DYNAMIC = [{0: Dim("tokens", min=1, max=6)}, None]


def convolved(new, history):
    inputs, count = torch.cat([history, new]), new.shape[0]
    return (inputs.narrow(0, 0, count) - 2 * inputs.narrow(0, 1, count) + 3 * new).tanh()


def twice(new, history):
    """With a second reader, `new` is stored."""
    return new, convolved(new, history)


@pytest.mark.parametrize(
    ("function", "dispatches"),
    [
        (lambda y, history: convolved(y, history), 1),
        (lambda y, history: (convolved(y[:, 6:18], history[:, :12]), y[:, 18:].exp()), 1),
        (lambda y, history: convolved(y[:, 5:17], history[:, :12]), 2),
        (lambda y, history: convolved(y.flip(1), history), 2),
        (lambda y, history: convolved(y, history * y.sum()), 2),
        (lambda y, history: twice(y[:, :8] * y[:, 16:], history[:, :8]), 1),
        (lambda y, history: twice(y.relu(), history), 1),
        (lambda y, history: twice(y[:, :8] * y[:, 16:], history[:, :8] * y[:1, 8:16]), 2),
    ],
    ids=[
        *("whole", "some columns", "from an odd one", "reversed", "after all results"),
        *("of a pair's product", "of an epilogue", "and of another pair"),
    ],
)
def test_any_number_of_tokens(function, dispatches):
    def layer(x, history, weight):
        return function(F.linear(x, weight), history)

    model, history = Function(layer, weight=torch.randn(24, 32) / 16), torch.randn(2, 24)
    loaded = delegate(model, torch.randn(2, 32), history, dynamic=DYNAMIC)
    assert loaded.explain().dispatches == dispatches
    for tokens in (1, 2):
        x = torch.randn(tokens, 32)
        assert_matches(loaded(x, history), model(x, history))


def test_waiting_writes_do_not_keep_every_layers_results():
    def layers(x, weight, **lasts):
        for last in lasts.values():
            y = F.linear(x, weight)
            x = F.linear(y + last, weight.T.contiguous())
            last.copy_(y[-1])
        return x

    lasts = {f"last{number}": torch.zeros(4096) for number in range(8)}
    x = torch.zeros(1024, 8)
    loaded = delegate(Function(layers, weight=torch.ones(4096, 8), **lasts), x)
    assert explain(loaded.data).arena_bytes < 4 * len(x) * lasts["last0"].nbytes
