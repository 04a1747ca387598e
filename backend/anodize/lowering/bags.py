"""Embedding bags: the rows that each stretch of the tokens selects, pooled."""

from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar, apply, looked_up
from anodize.ir.scans import Accumulation
from anodize.ir.values import Map, Value, identity
from anodize.lowering.indexing import selection
from anodize.lowering.registry import Op, lowers
from anodize.lowering.scatters import mean_of
from anodize.lowering.sorting import count_leading
from anodize.lowering.tensors import Unsupported

SUM, MEAN, MAX = range(3)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Op,
    table: Value,
    tokens: Value,
    starts: Value,
    scales_gradient: bool,
    mode: int,
    sparse: bool,
    factors: Value | None,
    includes_end: bool,
    padding: int,
) -> tuple[Value, None, None, None]:
    if 0 in op.shape:
        raise Unsupported("it has no bags")
    bags = op.shape[0]
    shape, place = selection(op, table, [tokens], wraps=False)

    def bag_of(at: Indices) -> Scalar:
        """-1 for padding, and `bags` for a token past the last bag's end."""

        def has_started(bag: Index) -> Scalar:
            return apply("<=", starts.at((bag,)), sc.position(at[0]))

        bag = count_leading(starts.shape[0], has_started) - 1
        return sc.where(apply("!=", tokens.at(at), padding), bag, -1)

    owners = Map(tokens.shape, DType.int32, bag_of, keep=True)

    def pooled(combine: str, dtype: DType, term: Value, end: Index = bags) -> Value:
        def write(at: Indices) -> tuple[Indices, Scalar]:
            owner = owners.at(at[:1])
            is_owned = apply("&", apply(">=", owner, 0), apply("<", owner, sc.position(end)))
            kept = sc.where(is_owned, term.at(at), identity(combine, dtype))
            return (looked_up(owner, bags), at[1]), kept

        empty = Map((bags, term.shape[1]), dtype, lambda _: identity(combine, dtype))
        return Accumulation(empty, term.shape, write, combine)

    def row_element(at: Indices) -> Scalar:
        return table.at(place(at)) * (1 if factors is None else factors.at(at[:1]))

    rows = Map(shape, DType.float32, row_element, keep=False)
    totals = pooled("Maximum" if mode == MAX else "Sum", DType.float32, rows)
    # Eager's mean divides the last bag by a count that runs to the end of the tokens.
    ones = views.filled((shape[0], 1), DType.int32, 1)
    counts = pooled("Sum", DType.int32, ones, bags + (mode == MEAN))

    def peak(at: Indices) -> Scalar:
        return sc.where(views.broadcast_at(counts, at), totals.at(at), 0)

    results = {SUM: totals, MEAN: mean_of(totals, counts), MAX: Map(op.shape, op.dtype, peak)}
    return views.cast(results[mode], op.dtype), None, None, None
