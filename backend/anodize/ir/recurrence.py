"""A linear recurrence as a pair of values, which one hand-written kernel computes."""

from collections.abc import Callable
from dataclasses import dataclass

from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar
from anodize.ir.templates import sample_of
from anodize.ir.values import InPlace, Value, axes

# From (tokens taken so far, head, row, column) to the place of that element in the states.
Place = Callable[[Index, Index, Index, Index], Indices]
Start = Callable[[Scalar], Scalar]

_STATE = sc.Named("state", DType.float32)


@dataclass(frozen=True)
class Tokens:
    """What each token does to a head's matrix S, whose rows go with values and columns with keys.

        S *= decay;  S += strength * (value - S key) keyᵀ;  output = S query

    Unless it `corrects`, the term `S key` is left out.
    """

    query: Value  # [tokens, heads, queries, columns]
    key: Value  # [tokens, heads, columns]
    value: Value  # [tokens, heads, rows]
    decay: Value  # [tokens, heads, rows or 1, columns or 1]
    strength: Value  # [tokens, heads, rows or 1]
    corrects: bool
    normalizes: bool  # keys and queries are scaled to unit length first


class Recurrence(InPlace):
    """`states`, with the matrices after each of the last `kept` tokens in their places.

    The first token starts from the matrix at its place, with `start` applied to each element.
    """

    def __init__(
        self, states: Value, place: Place, kept: int, start: Start, tokens: Tokens
    ) -> None:
        self.length, self.heads, self.queries, self.columns = tokens.query.shape
        self.rows = tokens.value.shape[2]
        super().__init__(
            states,
            (self.heads, self.rows, self.columns),
            lambda at: (place(self.length, *at), _STATE),
        )
        self.place = place
        self.kept = kept
        self.start = start
        self.tokens = tokens
        self.outputs = RecurrenceOutputs(self)

    def sample(self) -> list[Scalar]:
        tokens = self.tokens
        operands = [tokens.query, tokens.key, tokens.value, tokens.decay, tokens.strength]
        lookups = sc.lookups_in(self.place(0, *axes(self.domain)))
        return [*sample_of(operands), self.start(_STATE), *(lookup.scalar for lookup in lookups)]


class RecurrenceOutputs(Value):
    """[tokens, heads, queries, rows]. It has no kernel of its own: the recurrence's stores it."""

    def __init__(self, recurrence: Recurrence) -> None:
        shape = (recurrence.length, recurrence.heads, recurrence.queries, recurrence.rows)
        super().__init__(shape, DType.float32)
        self.recurrence = recurrence

    def sample(self) -> list[Scalar]:
        return sample_of([self.recurrence])
