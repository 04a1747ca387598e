"""Finds out in seconds, before the slow steps, whether a model will export and be right.

A text runs through the model's own code and through a `Decoder`. For a large model that text is
short, so two cheap checks cover the rest of the context. Building a `Decoder` of the real size runs
each cache across the ends of its window and its ring, against the model's own mask (`masks.py`).
And two tokens run at the last positions.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functional_call
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError, explaining
from anodize.llm import indexed, rope
from anodize.llm.attention import using_attention
from anodize.llm.checkpoints.encoded import as_stored
from anodize.llm.decoder import Decoder, without_values
from anodize.llm.experts import stacks, using_experts
from anodize.llm.float32 import Float32Math, Unrounded
from anodize.llm.memory import row_slices
from anodize.llm.numbers import metal_numbers
from anodize.llm.precision import widened_vectors
from anodize.llm.ranges import RangeWatcher, overflow

_TEXT = "The river ran past the old mill, and 12 boats waited below it.\n\n"
# The text is as long as about a second of arithmetic allows, in parameters times tokens.
_WORK = 2 * 10**10
_FEWEST_TOKENS = 24
_MOST_TOKENS = 2048
# Far above float32's noise, and far below the effect of a missing piece of attention.
_TOLERANCE = 1e-3
_SHARE_OF_STACKS = 0.2


@torch.no_grad()
def check_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    context: int,
    chunk: int,
) -> dict[str, float]:
    """Returns the scales with which a `Decoder` keeps the model within the range of `dtype`."""
    # Added tokens are not counted: a text model may share its tokenizer with one that sees images.
    words, known = tokenizer.vocab_size, model.get_input_embeddings().weight.shape[0]
    if words > known:
        raise InputError(f"the tokenizer has {words} tokens, but the model only {known}")

    with explaining(f"{type(model).__name__} cannot be exported"):
        _check_stacks(model)
        _check_weights(model, dtype)
        _check_tracing(Decoder(model, context, chunk))
        tokens = _text(model, tokenizer, context)
        ends = _ends_of_pieces(tokens.shape[1])
        watcher = RangeWatcher(model)
        with using_attention(model, "eager"), using_experts(model, "eager"), watcher, Unrounded():
            expected = _own_logits(model, tokens, ends)
        if not expected.isfinite().all():
            raise InputError("its own code gives logits that are not numbers")
        if not agree(_decoder_logits(model, tokens, ends), expected):
            raise InputError(
                "a text gives other logits in pieces than whole, so its layers do more between "
                "tokens than the cache follows (such as a position bias, or positions of its own)"
            )
        # An indexer needs the earlier tokens that the cache of this check only pretends to hold.
        if tokens.shape[1] < context and indexed.dense_length(model.config) is None:
            _check_last_positions(model, tokens[:, :2], context)
        return watcher.scales(dtype)


def _check_stacks(model: PreTrainedModel) -> None:
    """Small ones may stay float. Experts would not be packed, and each token would run them all."""
    known = {f"{name}.{attribute}" for name, _, attribute in stacks(model)}
    others = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if sum(size > 1 for size in parameter.shape) > 2 and name not in known
    )
    if others > _SHARE_OF_STACKS * model.num_parameters():
        raise InputError(
            "much of it is stacks of matrices whose layers do not use transformers' experts "
            "interface"
        )


def _check_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for name, parameter in model.named_parameters():
        if parameter.numel() == 0:
            continue
        slices = row_slices(torch.atleast_2d(as_stored(parameter)).flatten(0, -2))
        largest = torch.stack([end.abs() for _, rows in slices for end in rows.aminmax()]).max()
        if not largest.isfinite():
            raise InputError(f"the weight {name} holds a NaN or an infinity")
        if largest > torch.finfo(dtype).max:
            raise overflow(f"weights as large as {float(largest):.0f} in {name}")


def _check_tracing(decoder: Decoder) -> None:
    """Runs the decoder with no values at all, as the export will."""
    with without_values(), FakeTensorMode(allow_non_fake_inputs=True):
        decoder(*decoder.example())


def _check_last_positions(model: PreTrainedModel, tokens: Tensor, context: int) -> None:
    """A decoder tells a model where it is through `position_ids` alone, which must be enough.

    So must float32, for the angles of RoPE.
    """
    start = context - tokens.shape[1]

    class LateCache(DynamicCache):
        """Holds nothing, but says that `start` tokens have passed."""

        def get_seq_length(self, *_: object, **__: object) -> int:
            return start

        def get_query_offset(self, *_: object, **__: object) -> int:
            return 0

    given = {"position_ids": torch.arange(start, context)[None], "attention_mask": tokens >= 0}
    with using_attention(model, "eager"), using_experts(model, "eager"), Float32Math(), Unrounded():
        expected = model(tokens, cache=LateCache(config=model.config), use_cache=True, **given)
        with rope.steady_rope(model), metal_numbers(model):
            actual = model(tokens, use_cache=False, **given)
    if not agree(actual.logits, expected.logits):
        raise InputError(
            f"within a context of {context} its layers change with a count of tokens that they "
            "keep themselves, or its positions need float64; a shorter context may export"
        )


def agree(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def _text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, context: int) -> Tensor:
    """A sentence, and then random tokens."""
    affordable = max(_WORK // model.num_parameters(), _FEWEST_TOKENS)
    length = min(affordable, _MOST_TOKENS, context)
    generator = torch.Generator().manual_seed(0)
    others = torch.randint(tokenizer.vocab_size, (length,), generator=generator).tolist()
    return torch.tensor([(tokenizer(_TEXT).input_ids + others)[:length]])


def _ends_of_pieces(length: int) -> list[int]:
    """Three chunks and a single token. Each call reads all the weights, so there are few."""
    sizes = [(length - 1 + turn) // 3 for turn in range(3)]
    return sorted({*accumulate(sizes), length} - {0})


def _own_logits(model: PreTrainedModel, tokens: Tensor, ends: list[int]) -> Tensor:
    rows = torch.tensor(ends) - 1
    options = {"use_cache": False, "logits_to_keep": rows}
    logits: Tensor = functional_call(model, widened_vectors(model), (tokens,), options).logits[0]
    # Some models take no notice of `logits_to_keep`.
    return logits if len(logits) == len(rows) else logits[rows]


def _decoder_logits(model: PreTrainedModel, tokens: Tensor, ends: list[int]) -> Tensor:
    pieces = list(pairwise([0, *ends]))
    chunk = max(end - start for start, end in pieces)
    decoder = Decoder(model, tokens.shape[1], chunk, dtype=torch.float32)
    with Float32Math(), Unrounded():
        return torch.cat([decoder(tokens[:, a:b], torch.tensor([a])) for a, b in pieces])
