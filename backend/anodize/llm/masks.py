"""Which positions a layer sees, found by asking the mask that the model itself makes for it.

A configuration is no guide: a model may ignore its `sliding_window`, or give one to a layer that
has no cache of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anodize.errors import InputError
from anodize.llm.cache import KeyValueCache, held_positions, slots_for
from anodize.llm.states import Call, Plan

# transformers' form of a mask: from a batch, a head, a query and a key to whether it is seen.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Reach:
    """A query sees itself and earlier positions, at most `window` in all."""

    window: int | None = None
    # Chunked attention: the text is cut into blocks of `window`, and a query sees only its own.
    is_blocked: bool = False

    @classmethod
    def of(cls, rule: Rule, hint: int | None, plan: Plan) -> "Reach":
        """The reach that a cache of the real size shows to agree with `rule`.

        `hint` is the size of the window or block, if the model told it.
        """
        last = torch.tensor([plan.context - 1])
        window = hint or int(_ask(rule, last, torch.arange(plan.context)).sum())
        limited = [cls(window), cls(window, is_blocked=True)] if window < plan.context else []
        for reach in (*limited, cls()):
            if all(reach._agrees(rule, plan, start) for start in reach._boundaries(plan)):
                return reach
        if _ask(rule, torch.tensor([0]), last).any():
            raise InputError("its tokens see later ones, as in an encoder or in cross-attention")
        raise InputError("its attention mask is neither causal, a sliding window, nor chunked")

    def mask(self, call: Call, ahead: Tensor | None = None) -> Tensor:
        """[1, 1, tokens, slots], over what a cache for this reach returns.

        Each token also sees as many later ones of this call as `ahead` says.
        """
        slots = slots_for(self.window, call.plan)
        queries, keys = call.positions[:, None], held_positions(call, slots)[None, :]
        if ahead is None:
            seen = keys <= queries
        else:
            # The first condition becomes the end of attention's loop.
            seen = (keys < call.position + queries.shape[0]) & (keys <= queries + ahead)
        if self.window is not None:
            seen = seen & (keys > queries - self.window) & (keys >= 0)
            if self.is_blocked:
                seen = seen & (keys >= queries - queries % self.window)
        return seen[None, None]

    def _boundaries(self, plan: Plan) -> set[int]:
        """The starts of calls that cross the first two ends of the window and of the ring."""
        ends = [self.window or 0, slots_for(self.window, plan)]
        crossings = [turn * end - 1 for end in ends for turn in (1, 2)]
        starts = [0, plan.chunk, plan.context, *crossings, *(c - plan.chunk + 2 for c in crossings)]
        return {min(max(start, 0), plan.context - plan.chunk) for start in starts}

    def _agrees(self, rule: Rule, plan: Plan, start: int) -> bool:
        """Runs a chunk at `start` through a cache whose keys are their own positions."""
        plan = replace(plan, dtype=torch.int64, cache_bits=None)
        slots = slots_for(self.window, plan)
        example = torch.empty(1, 1, 1, 1)
        cache = KeyValueCache(example, example, slots, plan)
        oldest = max(start - slots, 0)
        for first, count in ((oldest, start - oldest), (start, plan.chunk)):
            call = Call(plan, torch.tensor([first]), count, ())
            keys, _ = cache(call, *[call.positions.view(1, 1, count, 1)] * 2)
        mask = self.mask(call)[0, 0]
        everywhere = torch.arange(plan.context)
        rows = {0, 1, plan.chunk // 2, plan.chunk - 2, plan.chunk - 1} & set(range(plan.chunk))
        return all(
            keys.flatten()[mask[row]].equal(
                everywhere[_ask(rule, call.positions[row, None], everywhere)]
            )
            for row in rows
        )


def _ask(rule: Rule, query: Tensor, keys: Tensor) -> Tensor:
    first = torch.tensor([0])
    with _MoreText():
        return rule(first, first, query, keys).expand(keys.shape)


class _MoreText(TorchFunctionMode):
    """A rule may look tokens up in a table, such as which image each belongs to.

    The table covers only the call that made it. Later tokens are text, as its last one is.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and args[0].dim() == 2:
            table, (batch, tokens) = args
            return table[batch, tokens.clamp(max=table.shape[1] - 1)]
        return func(*args, **(kwargs or {}))
