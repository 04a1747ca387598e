"""Fuses a normalization into the matmul that follows it, for calls with a few rows.

Each threadgroup can work out a row's statistics for itself, such as LayerNorm's mean and variance,
and normalize its inputs as it loads them. RMSNorm needs no such first pass, since a factor that is
the same along a row commutes with the product:

    (x * rsqrt(mean(x*x) + eps) * gain) @ W  =  rsqrt(mean(x*x) + eps) * ((x * gain) @ W)

The kernel then adds up the squares as it goes, and scales its results. Rounding on the way into the
product is skipped, which only makes the result more exact. The statistic must be the sum of the
squares of x: if that fits a float, x is far from both ends of the range, and so is its product.
`exp(x) / sum(exp(x))` has no such room.

A map that other kernels read too can join the prologue. Every threadgroup then computes it, and the
first one also stores it. That is how a norm after a block, with the residual, costs no dispatch:

    h = x + norm(y);  norm(h) @ W;  ... h + ...

So can a gate, which has no statistics but is as cheap to redo as to load.
"""

import operator
from dataclasses import dataclass, replace
from functools import reduce

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Indices
from anodize.ir.reading import Inlined, look_through, memory_loads, reductions_in
from anodize.ir.scalar import Apply, Load, Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import Map, Reduce, Store, Value, axes

MAX_STATISTICS = 2  # `staged_rows.metal` has room for as many
_GATE_LOADS = 2


@dataclass(frozen=True)
class Factored:
    """An element of the left operand, as the product of `others` and `scale`."""

    others: list[Scalar]
    scale: Scalar  # what depends on the statistic
    root: Scalar  # the statistic is the sum of its squares along the row

    @property
    def element(self) -> Scalar:
        return reduce(operator.mul, self.others)


@dataclass(frozen=True)
class Normalization:
    """The stored value that is a matmul's left operand, and how the matmul can do without it."""

    operand: Map
    left: Value
    inlined: frozenset[Value]  # with `values`
    shared: Map | None = None  # `operand` or a map that it reads, which has other readers too
    stores_shared: bool = False  # one of its hosts does
    is_factored: bool = False  # the last statistic scales the results

    @property
    def values(self) -> list[Map]:
        return list(dict.fromkeys([self.shared or self.operand, self.operand]))

    def statistics(self, at: Indices) -> list[Load]:
        """Innermost first."""
        return reductions_in([self.left.at(at)], self.inlined)

    def first_pass(self, at: Indices) -> list[Load]:
        """The statistics that must be known before an input is loaded."""
        return self.statistics(at)[: -1 if self.is_factored else None]

    def shared_store(self, at: Indices) -> Store:
        assert self.shared
        return self.shared.store(ix.unflatten(ix.flatten(at, self.left.shape), self.shared.shape))

    def factored(self, at: Indices) -> Factored | None:
        total = self.statistics(at)[-1]
        factors = _factors(self.left.at(at), total, self.inlined)
        scales = [factor for factor in factors if total in reductions_in([factor], self.inlined)]
        others = [factor for factor in factors if factor not in scales]
        assert isinstance(total.value, Reduce)
        if not others or total.value.combine != "Sum":
            return None
        match look_through(total.value.term(total.indices, at[2]), self.inlined):
            case Apply(function="*", operands=(root, other)) if root is other:
                return Factored(others, reduce(operator.mul, scales), root)
        return None


def stored_operand(matmul: Matmul, inlined: Inlined) -> Map | None:
    """The stored map that is the left operand."""
    load = look_through(matmul.left.at(axes(matmul.left.shape)), inlined, casts=True)
    return load.value if isinstance(load, Load) and isinstance(load.value, Map) else None


def is_norm(value: Map, inlined: Inlined) -> bool:
    return bool(reductions_in(value.sample(), inlined))


def is_gate(value: Map, inlined: Inlined) -> bool:
    """Whether an element takes only two loads, and products or sums of them."""
    nodes = list(sc.walk(value.sample(), inlined))
    functions = {node.function for node in nodes if isinstance(node, Apply)}
    is_plain = not any(isinstance(x, sc.Branch) or any(sc.lookups_in(x.indices)) for x in nodes)
    is_cheap = functions <= {"*", "+", "-"} and len(memory_loads(nodes, inlined)) <= _GATE_LOADS
    return is_plain and is_cheap and not value.keep and not is_norm(value, inlined)


def normalization(
    matmul: Matmul, operand: Map, shared: Map | None, inlined: frozenset[Value]
) -> Normalization | str:
    """How the matmul can compute `operand` and `shared` itself, or why it cannot."""
    if matmul.weight_format is None or matmul.largest_sum is not None:
        return "the matmul is no linear layer on floats"
    found = Normalization(operand, matmul.left, inlined | {operand, shared or operand}, shared)
    at = axes(matmul.left.shape)
    statistics = found.statistics(at)
    reductions = [load.value for load in statistics if isinstance(load.value, Reduce)]
    if len(set(reductions)) < len(reductions):
        return "it has too many statistics"
    is_per_row = not any(ix.variables_of(*x.indices) & ix.variables_of(at[2]) for x in statistics)
    if not is_per_row or any(reduction.extent != matmul.depth for reduction in reductions):
        return "its statistics are not those of the matmul's rows"
    if matmul.depth == 1 or any(reduction.dtype is not DType.float32 for reduction in reductions):
        return "its statistics are not of floats along a row"
    if shared and shared.count != matmul.left.count:
        return "the matmul reads only a part of it"
    to_store = reductions_in(found.shared_store(at).scalars(), inlined) if shared else []
    if not set(to_store) <= set(statistics):
        return "the matmul reads it in another order"
    if statistics and statistics[-1] not in to_store:
        found = replace(found, is_factored=_commutes(found, at))
    return found if len(found.first_pass(at)) <= MAX_STATISTICS else "it has too many statistics"


def _commutes(found: Normalization, at: Indices) -> bool:
    factored = found.factored(at)
    if factored is None or not _is_along_row(factored.scale, at, found.inlined):
        return False
    if _outer_statistics(factored.scale, found.inlined) != {found.statistics(at)[-1]}:
        return False
    parts = (factored.root, *factored.others)
    root, *others = (look_through(x, found.inlined, casts=True) for x in parts)
    return root in others


def _outer_statistics(scalar: Scalar, inlined: Inlined) -> set[Scalar]:
    """Those that it reads itself, and not in the terms of another."""
    node = look_through(scalar, inlined)
    if isinstance(node, Load) and node.value.is_reduction:
        return {node}
    return {x for operand in set(node.operands) for x in _outer_statistics(operand, inlined)}


def _is_along_row(scale: Scalar, at: Indices, inlined: Inlined) -> bool:
    """Whether it is the same all along a row."""
    indices = [index for node in sc.walk([scale], inlined) for index in node.indices]
    return not ix.variables_of(*indices) & ix.variables_of(at[2])


def _factors(scalar: Scalar, total: Load, inlined: Inlined) -> list[Scalar]:
    """Taken apart only as far as is needed to set aside what depends on `total`."""
    if total not in reductions_in([scalar], inlined):
        return [scalar]
    node = look_through(scalar, inlined, casts=True)
    if isinstance(node, Apply) and node.dtype.is_float and node.function in ("*", "/"):
        left, right = node.operands
        divisors = _factors(right, total, inlined) if node.function == "*" else [1 / right]
        return _factors(left, total, inlined) + divisors
    return [scalar]
