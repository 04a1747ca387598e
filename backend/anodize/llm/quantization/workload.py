"""What the quantizer watches a model do, if that is not to continue a text."""

from typing import Protocol

from torch import Tensor


class Workload(Protocol):
    # The default budget, scales and offsets included.
    bits_per_weight: float

    def passages(self, text: str | None) -> Tensor:
        """[passages, tokens], from the user's text if there is any."""

    def loss(self, passage: Tensor) -> Tensor:
        """A number whose gradient says which changes harm the result.

        It may leave out the end of the passage, which then counts for nothing.
        """

    def run(self, passages: Tensor) -> object:
        """One forward pass over them all."""
