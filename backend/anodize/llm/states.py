"""What layers keep between calls, and the call in which they use it.

A hook that stands in for a piece of a transformers model asks the running call for its state:

    call = current_call()
    cache = call.state(lambda: KeyValueCache(...))

The function runs once, when the `Decoder` is built. In later calls the hooks get the same states
in the same order, so they need no layer index.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anodize.ops.context import advance

T = TypeVar("T")


@dataclass(frozen=True)
class Rollback:
    """How far a call may start behind the furthest position that its conversation has reached."""

    positions: int
    # Until the conversation has been longer than this, a call may start anywhere in it.
    capacity: int = 0

    @classmethod
    def strictest(cls, limits: Iterable["Rollback | None"]) -> "Rollback | None":
        given = [limit for limit in limits if limit is not None]
        if not given:
            return None
        return cls(min(limit.positions for limit in given), min(limit.capacity for limit in given))


class LayerState(nn.Module):
    """Buffers that carry a conversation from one call to the next.

    Starting afresh: in a call at position 0, a state's old contents must have no effect.
    Rolling back: a call at an earlier position must be right wherever `rollback` allows it.
    Saving: a copy of the buffers, up to the furthest position along `position_axis`, restores it.
    """

    # None if a call may start at any earlier position.
    rollback: Rollback | None = None
    # The axis of every buffer along which entries fill in order. None if all of each one matters.
    # A load that chooses a smaller context shortens that axis, so `index_copy_` must write it.
    position_axis: int | None = None

    def keep(self, name: str, *shape: int, dtype: torch.dtype) -> None:
        """Adds a buffer of zeros. A fresh mapping takes no memory, and an export never writes."""
        pages = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        zeros = torch.frombuffer(pages, dtype=dtype).view(shape)
        self.register_buffer(name, zeros, persistent=False)


@dataclass(frozen=True)
class SavedBuffer:
    """A buffer of a `Decoder`, as a saved conversation holds it."""

    name: str
    tensor: Tensor
    position_axis: int | None

    def used(self, furthest: int) -> Tensor:
        """The view that matters once a conversation has reached `furthest` tokens."""
        if self.position_axis is None:
            return self.tensor
        length = min(furthest, self.tensor.shape[self.position_axis])
        return self.tensor.narrow(self.position_axis, 0, length)


class Horizon(LayerState):
    """The furthest position of the conversation. It fails a call that the states cannot serve."""

    furthest: Tensor

    def __init__(self, limit: Rollback) -> None:
        super().__init__()
        self.limit = limit
        self.keep("furthest", 1, dtype=torch.int64)

    def forward(self, position: Tensor, count: int) -> Tensor:
        """Returns `position`."""
        limit = self.limit
        reached, position = advance(self.furthest, position, count, limit.positions, limit.capacity)
        self.furthest.copy_(reached)
        return position


@dataclass(frozen=True)
class Plan:
    """What a decoder was asked for, which decides the sizes and types of its states."""

    context: int
    chunk: int
    # Of the cache, and of the operands of products.
    dtype: torch.dtype
    cache_bits: int | None


class Call:
    """One call of a `Decoder`, as the hooks inside the model see it."""

    def __init__(self, plan: Plan, position: Tensor, count: int, found: Iterable[Any]) -> None:
        self.plan = plan
        # Of the first token, as [1], and of every token, as [count].
        self.position = position
        self.positions = position + torch.arange(count)
        # By kind of layer: how many later tokens each one sees, as [count, 1]. Absent if none.
        self.ahead: dict[str, Tensor] = {}
        # Whatever one hook leaves for a later one in the same call.
        self.notes: dict[Any, Any] = {}
        self._found = iter(found)

    def state(self, make: Callable[[], T]) -> T:
        """What `make` gave at this point when the decoder was built, usually a `LayerState`."""
        return next(self._found)

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier = _call.set(self)
        try:
            yield
        finally:
            _call.reset(earlier)


# Not an argument, since some models do not hand their keyword arguments down to their layers.
_call: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    return _call.get()
