"""Recognises attention that a model spells out, so that no score matrix goes to memory.

    softmax(f(q @ k.mT)) @ v                            ->    attention with the score function f
    softmax(cat([f(q @ k.mT), sink]))[..., :-1] @ v     ->    the same, with a larger denominator

`f` is whatever the model does to each product alone: scales, biases, masks, casts, a soft cap. The
kernel evaluates it as it was written. The search follows index expressions, so views do not matter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from anodize import fx
from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.attention import PEAK, PRODUCT, TOTAL
from anodize.ir.dtypes import DType
from anodize.ir.graph import SlowPath
from anodize.ir.index import Indices
from anodize.ir.reading import is_float_cast
from anodize.ir.scalar import Apply, Convert, Load, Scalar
from anodize.ir.templates import Matmul
from anodize.ir.values import Map, Value, axes, operands_of
from anodize.lowering.attention import attend, check_head_sizes
from anodize.lowering.norms import Softmax
from anodize.lowering.registry import Op
from anodize.lowering.tensors import Unsupported

MAX_MAPS = 32  # between the product and the softmax, and from there to the second product

_EXPONENTIALS = ("softmax", "safe_softmax", "exp")
_OTHER_SPELLING = "it is not one softmax along the last axis of one product, with any sink last"


def written_attention(op: Op, shares: Value, values: Value) -> Value | None:
    """`shares @ values`, if that is attention and its kernel can run it."""
    if min(len(shares.shape), len(values.shape)) < 2 or 0 in shares.shape or not op.dtype.is_float:
        return None
    at = axes(shares.shape)
    paths = _paths(shares.at(at), Softmax)
    found = next((s for path in paths if (s := _Scores.behind(path, at))), None)
    reason = found.refusal(op, values) if found else _OTHER_SPELLING
    if found and not reason:
        return found.attention(shares, values, op.dtype)
    if reason and (_are_shares(shares) or _are_shares(values)):
        op.graph.slow.append(SlowPath("attention misses its kernel", fx.module_of(op.node), reason))
    return None


def _are_shares(operand: Value) -> bool:
    """Whether it is a softmax of a product, however that is spelled or arranged."""
    found, edge = {operand}, {operand}
    for _ in range(2 * MAX_MAPS):
        edge = {x for value in edge if isinstance(value, Map) for x in operands_of(value)} - found
        found |= edge
    # A classifier or a router, whose product has constant weights, is not attention.
    products = (x for x in found if isinstance(x, Matmul) and x.weight_format is None)
    # Quantized attention is meant to run as exact integer products.
    products = (x for x in products if x.largest_sum is None)
    for maps in (_between(product, operand) & found for product in products):
        is_normalized = any(isinstance(x, Map) and x.reduces for x in maps)
        if is_normalized and any(x.origin and x.origin.operator in _EXPONENTIALS for x in maps):
            return True
    return False


def _paths(scalar: Scalar, kind: type[Value]) -> Iterator[list[Scalar]]:
    """The ways from an element down to a load of a `kind`, through elementwise arithmetic."""
    pending, seen = [[scalar]], set()
    while pending:
        path = pending.pop()
        node = path[-1]
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, Load) and isinstance(node.value, kind):
            yield path
        elif isinstance(node, (Apply, Convert)):
            pending += [[*path, operand] for operand in reversed(node.operands)]
        elif _is_elementwise(node) and sum(isinstance(x, Load) for x in path) < MAX_MAPS:
            assert isinstance(node, Load)
            pending.append([*path, node.value.definition(node.indices)])


def _is_elementwise(node: Scalar) -> bool:
    if not isinstance(node, Load) or not isinstance(node.value, Map):
        return False
    return not node.value.keep and not node.value.reduces


@dataclass(frozen=True)
class _Scores:
    """A softmax whose input comes from a matrix product, at the general position `at`."""

    at: Indices  # in the second product's left operand: (..., query, key)
    to_softmax: list[Scalar]
    share: Load
    product: Load

    @staticmethod
    def behind(to_softmax: list[Scalar], at: Indices) -> "_Scores | None":
        share = to_softmax[-1]
        assert isinstance(share, Load)
        assert isinstance(share.value, Softmax)
        if at[-1] == 0 or share.indices[-1] != at[-1]:
            return None
        for *_, product in _paths(share.value.scores.at(share.indices), Matmul):
            assert isinstance(product, Load)
            assert isinstance(product.value, Matmul)
            if product.indices[2] == at[-1] and product.value.largest_sum is None:
                return _Scores(at, to_softmax, share, product)
        return None

    @property
    def softmax(self) -> Softmax:
        assert isinstance(self.share.value, Softmax)
        return self.share.value

    @property
    def matmul(self) -> Matmul:
        assert isinstance(self.product.value, Matmul)
        return self.product.value

    @cached_property
    def between(self) -> set[Value]:
        return _between(self.matmul, self.softmax.scores)

    def refusal(self, op: Op, values: Value) -> str | None:
        if not all(isinstance(x, Load) or is_float_cast(x) for x in self.to_softmax):
            return "its weights are changed after the softmax"
        casts = fx.look_through(op.node.all_input_nodes[0], fx.View.ANY | fx.View.CAST)
        if any(len(node.users) > 1 and node in op.values for node in casts):
            return "its weights have another reader"
        keys = values.shape[-2]
        if self.softmax.shape[-1] not in (keys, keys + 1) or self.matmul.columns != keys:
            return "it uses only some of its scores"
        rows = [*self.share.indices[:-1], *self.product.indices[:2]]
        is_per_query = ix.variables_of(self.product.indices[0]) & ix.variables_of(self.at[-2])
        is_per_key = ix.variables_of(*rows) & ix.variables_of(self.at[-1])
        if is_per_query or is_per_key or any(sc.lookups_in(rows)):
            return "its scores are rearranged between the products"
        if self.matmul.bias is not None or self.matmul.weights.format.is_packed:
            return "its keys are a linear layer's weights"
        if len(self.between) > MAX_MAPS:
            return "its score function is too long"
        scores = self.softmax.scores.at(self.share.indices)
        loads = sc.loads_in([self._with_product(scores, self.product), self.denominator(self.at)])
        if any(load.value in self.between for load in loads):
            return "a score depends on other scores"
        try:
            check_head_sizes(self.matmul.depth, values.shape[-1])
        except Unsupported as refusal:
            return str(refusal)
        return None

    def attention(self, shares: Value, values: Value, dtype: DType) -> Value:
        matmul = self.matmul

        def query_element(at: Indices) -> Scalar:
            return matmul.left.at((*self._moved(self.product.indices[:2], at[:-1]), at[-1]))

        def key_element(at: Indices) -> Scalar:
            (batch,) = self._moved(self.product.indices[:1], at[:-2])
            return matmul.right.at((batch, *at[-2:])[-len(matmul.right.shape) :])

        *batch, queries, keys = shares.shape
        query = Map((*batch, queries, matmul.depth), matmul.left.dtype, query_element)
        key = Map((*batch, keys, matmul.depth), matmul.right.dtype, key_element)
        # Queries and keys that were merely widened lose nothing as halves.
        types = {x.at(axes(x.shape)).dtype for x in (query, key)} | {shares.dtype}
        staged_type = shares.dtype if len(types) == 1 else DType.float32

        def score(at: Indices) -> Scalar:
            return self.score(views.broadcast_place(shares.shape, at))

        def denominator(at: Indices) -> Scalar:
            return self.denominator(views.broadcast_place(shares.shape[:-1], at))

        return attend(query, key, values, score, denominator, dtype, staged_type)

    def score(self, at: Indices) -> Scalar:
        """The softmax's input, with the product left for the kernel to supply."""
        scores = self.softmax.scores.at(self._moved(self.share.indices, at))
        return sc.convert(self._with_product(scores), DType.float32)

    def denominator(self, at: Indices) -> Scalar:
        """A query that sees no key gets 0 / 0, as in eager."""
        if self.softmax.shape[-1] == self.matmul.columns:
            return TOTAL
        row = self._moved(self.share.indices[:-1], at)
        sink = self._with_product(self.softmax.scores.at((*row, self.matmul.columns)), self.product)
        return TOTAL + sc.apply("precise::exp", sink - PEAK)

    def _moved(self, indices: Indices, at: Indices) -> Indices:
        """What `indices` come to at another position, of which the leading axes are given."""
        pairs = zip(self.at, at, strict=False)
        places = {atom: index for variable, index in pairs for atom in ix.atoms_of(variable)}
        return tuple(ix.substitute(index, places) for index in indices)

    def _with_product(self, score: Scalar, only: Load | None = None) -> Scalar:
        known: dict[Scalar, Scalar] = {}

        def rewritten(node: Scalar) -> Scalar:
            if node not in known:
                known[node] = rewrite(node)
            return known[node]

        def rewrite(node: Scalar) -> Scalar:
            if isinstance(node, Load) and node.value is self.matmul:
                return sc.convert(PRODUCT, node.dtype) if only in (None, node) else node
            if isinstance(node, Apply):
                return Apply(node.function, tuple(map(rewritten, node.operands)), node.dtype)
            if isinstance(node, Convert):
                return Convert(rewritten(node.operands[0]), node.dtype)
            if isinstance(node, Load) and _is_elementwise(node) and node.value in self.between:
                return rewritten(node.value.definition(node.indices))
            return node

        return rewritten(score)


def _between(first: Value, last: Value) -> set[Value]:
    """The values that `last` needs, and that need `first` or are `first`."""
    operands: dict[Value, set[Value]] = {}
    pending = [last]
    while pending:
        if (value := pending.pop()) not in operands and value.serial > first.serial:
            operands[value] = set(operands_of(value))
            pending += operands[value]
    found = {first}
    for value in sorted(operands, key=lambda value: value.serial):
        found |= {value} if operands[value] & found else set()
    return found
