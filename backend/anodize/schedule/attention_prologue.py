"""Fuses the loops that prepare a head's query and key into the attention that reads them.

    q = rope(norm(q));  keys[position] = rope(norm(k));  attention(q, keys, values)

A matmul's epilogue cannot do this, since a norm needs a whole head. A threadgroup of attention
reads one head, so for a few tokens it first runs those loops for that head alone, and then reads
what it wrote. Heads that share a key each write it, and all write the same bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.attention import Attention
from anodize.ir.folding import is_static, tabulate
from anodize.ir.index import Index, Indices
from anodize.ir.reading import Inlined, memory_loads, reductions_in
from anodize.ir.values import Loop, Reduce, Store, axes


@dataclass(frozen=True)
class HeadLoop:
    """The part of `loop` that writes what one head reads, in terms of `head_variables`."""

    loop: Loop
    pinned: Mapping[int, Index]  # the position along some axes of its domain

    @property
    def domain(self) -> Indices:
        return tuple(1 if a in self.pinned else size for a, size in enumerate(self.loop.domain))

    def store(self, indices: Indices) -> Store:
        return self.loop.store(tuple(self.pinned.get(a, i) for a, i in enumerate(indices)))


def head_variables(attention: Attention) -> Indices:
    """What a threadgroup of attention works on."""
    sizes = {"batch": attention.batch, "head": attention.heads, "query": attention.queries}
    return tuple(ix.variable(name, size) for name, size in sizes.items())


def head_loop(
    attention: Attention, loop: Loop, inlined: Inlined, most_terms: int
) -> HeadLoop | str:
    """How a threadgroup of `attention` can run its part of `loop`, or why it cannot."""
    reductions = [load.value for load in reductions_in(loop.sample(), inlined)]
    if any(isinstance(x, Reduce) and ix.high(x.extent) > most_terms for x in reductions):
        return f"it reduces over more than {most_terms} elements"
    unpinned = list(head_variables(attention))
    at = (*unpinned, ix.variable("key", attention.keys))
    lines = [(attention.query, at[2]), (attention.key, at[3]), (attention.value, at[3])]
    reads = [x.at((*at[:2], line, ix.variable("element", x.shape[3]))) for x, line in lines]
    reads += [attention.score(at), attention.denominator(at[:3])]
    loads = [load for load in memory_loads(reads, inlined) if load.value is loop]

    variables = axes(loop.domain)
    pinned: dict[int, Index] = {}
    for axis, written in enumerate(loop.store(variables).indices):
        read, *others = {load.indices[axis] for load in loads}
        if written == 0 or written not in variables or others:
            continue
        own_axis = variables.index(written)
        for variable in unpinned:
            if own_axis not in pinned and _covers(read, variable, loop.domain[own_axis]):
                pinned[own_axis] = read
                unpinned.remove(variable)
                break
    return HeadLoop(loop, pinned)


def _covers(index: Index, variable: Index, size: Index) -> bool:
    """Whether `index` depends on `variable` alone, and takes just the values below `size`."""
    if variable == 0 or ix.variables_of(index) != ix.variables_of(variable):
        return False
    (atom,) = ix.variables_of(variable)
    if index == variable:
        return atom.extent == size
    if not isinstance(atom.extent, int) or not is_static(index) or any(sc.lookups_in([index])):
        return False
    taken = np.unique(tabulate(index, {atom: np.arange(atom.extent)}))
    return isinstance(size, int) and np.array_equal(taken, np.arange(size))
