"""The attention and mask functions that a transformers model calls when it runs in a `Decoder`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from anodize.errors import InputError
from anodize.llm.cache import KeyValueCache
from anodize.llm.masks import Reach, Rule
from anodize.llm.states import Call, current_call

_NAME = "anodize"


def cached_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    return using_attention(model, _NAME)


@contextmanager
def using_attention(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    original = model.config._attn_implementation
    model.config._attn_implementation = implementation
    try:
        yield
    finally:
        model.config._attn_implementation = original


def _mask(*, mask_function: Rule, local_size: int | None = None, **_: object) -> Tensor:
    """The model hands each layer its mask, whose width then tells the size of the layer's cache."""
    call = current_call()
    reach = call.state(lambda: Reach.of(mask_function, local_size, call.plan))
    mask = reach.mask(call, call.ahead.get("sliding_attention" if local_size else "full_attention"))
    call.notes.setdefault(_mask, set()).add(mask.shape[-1])
    return mask


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """`s_aux` holds each head's attention sink: one more score, which has no value."""
    call = current_call()
    if position_bias is not None:
        raise InputError("its attention adds a bias of its own for each pair of positions")
    if attention_mask is None:
        attention_mask = Reach().mask(call)
    elif attention_mask.shape[-1] not in call.notes.get(_mask, ()):
        raise InputError("it builds an attention mask of its own")
    keys, values = _remember(call, key, value, attention_mask.shape[-1])
    query = query.to(keys.dtype)
    if softcap is None and s_aux is None:
        output = functional.scaled_dot_product_attention(
            query, keys, values, attention_mask, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2).float(), None

    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    scores = grouped @ keys.float().unsqueeze(2).mT * (scaling or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = torch.where(attention_mask.unsqueeze(2), scores, -torch.inf)
    if s_aux is None:
        shares = scores.softmax(-1)
    else:
        sinks = s_aux.float().view(1, keys.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    output = (shares.to(values.dtype) @ values.unsqueeze(2)).flatten(1, 2)
    return output.transpose(1, 2).float(), None


def _remember(call: Call, key: Tensor, value: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """A layer that is handed an earlier layer's own key and value reads that layer's cache."""
    earlier = call.notes.setdefault(_remember, [])

    def find() -> KeyValueCache | int:
        for index, (other_key, other_value, (keys, _)) in enumerate(earlier):
            if other_key is key and other_value is value and keys.shape[2] == slots:
                return index
        return KeyValueCache(key, value, slots, call.plan)

    cache = call.state(find)
    if isinstance(cache, int):
        return earlier[cache][-1]
    earlier.append((key, value, cache(call, key, value)))
    return earlier[-1][-1]


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
