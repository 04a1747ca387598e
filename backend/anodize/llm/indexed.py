"""Indexed attention, in which an indexer picks a budget of earlier tokens for each query.

While the text is within that budget the indexer picks every token. So a decoder leaves it out and
attends to all of them, and its context ends there.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

from anodize.errors import InputError
from anodize.llm.patching import overriding, replacing

LAYER_TYPE = "indexed_attention"


def dense_length(config: PreTrainedConfig) -> int | None:
    """The longest text of which every token is picked, or None if no layer has an indexer."""
    config = config.get_text_config()
    if LAYER_TYPE not in (getattr(config, "layer_types", None) or ()):
        return None
    blocks = getattr(config, "index_topk_blocks", 0) * getattr(config, "index_block_size", 0)
    budget = (
        getattr(config, "index_topk", None) or getattr(config, "indexer_budget", None) or blocks
    )
    if not budget:
        raise InputError("its attention picks among earlier tokens, and does not say how many")
    return int(budget)


def check_context(config: PreTrainedConfig, context: int) -> None:
    length = dense_length(config)
    if length is not None and context > length:
        raise InputError(
            f"a context of {context} is too long: past {length} tokens this model's attention "
            f"picks among the earlier ones, so the context can be {length} at most"
        )


@contextmanager
def without_indexers(model: PreTrainedModel) -> Iterator[None]:
    """Their layers get no mask, which a decoder takes for a causal one."""
    if dense_length(model.config) is None:
        yield
        return
    indexers = [part for name, part in model.named_modules() if name.endswith(".indexer")]
    masks = ("create_compression_mask", "build_attention_mask_from_topk")
    with (
        # Some callers unpack a pair, and the others only hand the result on.
        overriding("forward", dict.fromkeys(indexers, lambda *_, **__: ((), ()))),
        replacing(model, dict.fromkeys(masks, lambda *_, **__: None)),
    ):
        yield
