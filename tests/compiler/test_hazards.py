"""Whatever is fused, no dispatch reads what is not yet written, or what it is writing itself.

The simulator can hide a race between threadgroups, so this looks at the dispatches' bindings.
"""

import operator
import random

import pytest

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.values import Buffer, Map, Region, Source, copy
from anodize.kernels.devices import APPLE, NVIDIA
from anodize.kernels.plan import plan
from anodize.kernels.target import Target
from tests.compiler.test_schedule import FLOAT, divided_by_sum, exp, given, graph_of, linear, mapped

WIDTH = 16
SIZE = ix.Fact("InputSize", 0, 1, 1, 40)
ROWS = ix.from_atom(SIZE)


def shifted(x, state):
    """Each row is the one before it, and the first is the state's."""

    def element(at):
        earlier = (0, at[1] - 1, at[2])
        return sc.branch(ix.less(at[1], 1), lambda: state.at((0, 0, at[2])), lambda: x.at(earlier))

    return Map(x.shape, FLOAT, element)


def last_row(x):
    return views.view(x, (1, 1, WIDTH), lambda at: (0, ROWS - 1, at[2]))


def random_graph(seed):
    chance, updates = random.Random(seed), {}
    values = [given(1, ROWS, WIDTH, number=number) for number in range(2)]
    unread = set()

    def some():
        value = chance.choice(values[-chance.choice([1, 2, 4, 8]) :])
        unread.discard(value)
        return value

    def project(x):
        return linear(x, WIDTH, chance.choice([FLOAT, DType.float16]))

    def convolve(x):
        state = Source((1, 1, WIDTH), Buffer(Region.State, FLOAT, WIDTH, f"state{len(updates)}"))
        updates[state] = last_row(x)
        return copy(mapped(lambda a, b, c: a + b * c, x, shifted(x, state), some()))

    def read_state():
        state = chance.choice(list(updates)) if updates else last_row(some())
        return mapped(operator.mul, some(), views.broadcast(state, (1, ROWS, WIDTH)))

    makers = [
        lambda: project(some()),
        lambda: project(divided_by_sum(some())),
        lambda: project(mapped(operator.mul, some(), some())),
        lambda: divided_by_sum(some()),
        lambda: mapped(operator.add, some(), divided_by_sum(some())),
        lambda: mapped(operator.add, some(), some()),
        lambda: exp(some()),
        lambda: convolve(some()),
        lambda: convolve(project(some())),
        lambda: convolve(project(mapped(operator.mul, some(), some()))),
        read_state,
    ]
    for _ in range(chance.randint(2, 9)):
        values.append(chance.choice(makers)())
        unread.add(values[-1])
    graph = graph_of(*(value for value in values if value in unread))
    graph.updates = updates
    return graph


def hazards(launches, rows):
    written = set()
    for launch in (x for x in launches if ix.substitute(x.guard, {SIZE: rows})):
        for buffer, use in launch.bindings.items():
            is_result = buffer.region in (Region.Arena, Region.Output)
            if use.reads and is_result and buffer not in written:
                yield f"{launch.label} reads what is not yet written"
            if use.reads and buffer.region is Region.State and buffer in written:
                yield f"{launch.label} reads a state that is already replaced"
            if use.reads and use.writes:
                yield f"{launch.label} reads what it writes"
        written |= {buffer for buffer, use in launch.bindings.items() if use.writes}


@pytest.mark.parametrize(
    "seeds", [(87, 200, 303, *range(12)), pytest.param(range(400), marks=pytest.mark.slow)]
)
def test_a_random_mix_of_norms_gates_and_convolutions(seeds):
    for seed in seeds:
        launches = plan(random_graph(seed), Target(NVIDIA if seed % 4 == 3 else APPLE)).launches
        for rows in (1, 2, 5, 9, 40):
            assert not list(hazards(launches, rows)), f"seed {seed}, with {rows} rows"
