"""A matmul in which each token chooses its own matrices from a stack."""

from collections.abc import Callable, Hashable, Sequence

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.matrices import Matrix
from anodize.ir.scalar import Scalar
from anodize.ir.templates import Matmul, sample_of
from anodize.ir.values import Element, Value, axes
from anodize.ir.views import padded_at

Choice = Callable[[Indices], Index]  # the expert of a batch and a part


class Operand(Value):
    """An operand that only its own kernel reads, so that it is never stored."""

    def __init__(self, shape: Sequence[Index], dtype: DType, element: Element) -> None:
        super().__init__(shape, dtype)
        self._element = element

    def at(self, indices: Sequence[Index]) -> Scalar:
        return self._element(tuple(indices))


class ExpertMatmul(Matmul):
    """For each batch, the sum over its parts of `share * (stack[expert] @ input)`, plus a bias.

    `inputs` is [batch, parts, depth], `shares` is [batch, parts] or None for ones, and `stack` is
    [experts, columns, depth]. The batch is `tokens` tokens, or that many for each choice of one.

    As a matmul it has one row, along whose depth the parts lie end to end, each padded to whole
    chunks. So one pass along the depth also makes the weighted sum.
    """

    def __init__(
        self,
        tokens: Index,
        inputs: Value,
        shares: Value | None,
        stack: Value,
        choice: Choice,
        bias: Value | None,
        dtype: DType,
    ) -> None:
        self.inputs = inputs
        self.shares = shares
        self.choice = choice
        batch, self.parts, depth = inputs.shape
        length = Matrix.of(stack).format.chunk_length
        self.part_chunks = ix.ceil_divide(depth, length)
        self._part_depth = depth if self.parts == 1 else self.part_chunks * length
        left = Operand((batch, 1, self.parts * self._part_depth), inputs.dtype, self._left)
        super().__init__(left, stack, bias, dtype)
        self.tokens = tokens

    @property
    def experts(self) -> Index:
        return self.right.shape[0]

    @property
    def pairs(self) -> Index:
        """How many times an input meets an expert."""
        return self.batch * self.parts

    @property
    def weight_format(self) -> Hashable | None:
        """Stacks merge only where the same experts are chosen from them."""
        key = self.weights.merge_key
        return key and (key, self.choice(axes(self.inputs.shape[:2])))

    def sample(self) -> list[Scalar]:
        expert = sc.position(self.choice(axes(self.inputs.shape[:2])))
        return [expert, *sample_of([self.shares, self.inputs, *self.weights.parts, self.bias])]

    def _left(self, at: Indices) -> Scalar:
        batch, _, step = at
        part, depth = ix.unflatten(step, (self.parts, self._part_depth))
        place = (batch, part, depth)
        # A lone part is padded by its kernel, like any left operand, and so a norm can be factored.
        element = self.inputs.at(place) if self.parts == 1 else padded_at(self.inputs, place)
        return element if self.shares is None else element * self.shares.at((batch, part))
