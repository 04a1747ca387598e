"""The tokens that the quantizer watches the model work on, as [sequences, length]."""

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError
from anodize.llm.float32 import Float32Math
from anodize.llm.progress import Progress
from anodize.llm.source import position_limit

_SEQUENCES = 64
_LENGTH = 128
# A model that chats will be asked to, so a share of its calibration is in that form.
_CHAT_EVERY = 8
# A model's own text is easier for it than people's, and narrower. A little heat offsets that.
_TEMPERATURE = 1.15


def from_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> Tensor:
    """Evenly spaced pieces of the user's text."""
    start = tokenizer("").input_ids
    length = _length(model) - len(start)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    count = min(_SEQUENCES, len(tokens) // length)
    if count == 0:
        raise InputError(
            f"the calibration text has {len(tokens)} tokens; it needs at least {length}, "
            f"and {_SEQUENCES * length} are best"
        )
    pieces = tokens.unfold(0, length, len(tokens) // count)[:count]
    return torch.cat([torch.tensor(start, dtype=torch.int64).expand(count, -1), pieces], dim=1)


@torch.no_grad()
def from_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, progress: Progress
) -> Tensor:
    """Text that the model writes itself, each sequence starting from a random token."""
    generator = torch.Generator().manual_seed(0)
    length = _length(model)
    tokens = torch.full((_SEQUENCES, length), -1)
    seeds = torch.randint(tokenizer.vocab_size, (_SEQUENCES,), generator=generator).tolist()
    for index, seed in enumerate(seeds):
        opening = [*tokenizer("").input_ids, seed]
        if tokenizer.chat_template and index % _CHAT_EVERY == 0:
            question = [{"role": "user", "content": tokenizer.decode([seed])}]
            opening = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
        tokens[index, : len(opening)] = torch.tensor(opening[:length])

    known = len(model.get_output_embeddings().weight)
    special = [token for token in tokenizer.all_special_ids if token < known]
    cache = DynamicCache(config=model.config)
    for position in range(1, length):
        with Float32Math():
            logits = model(tokens[:, position - 1 : position], cache=cache, use_cache=True).logits
        # After an end of text, a chat model would fall into its usual greeting.
        logits[:, -1, special] = -torch.inf
        cumulative = (logits[:, -1] / _TEMPERATURE).softmax(-1).cumsum(-1)
        # torch.multinomial draws a number for every word of the vocabulary, at many times the cost.
        draws = torch.rand(_SEQUENCES, 1, generator=generator) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, draws)[:, 0]
        tokens[:, position] = torch.where(tokens[:, position] < 0, sampled, tokens[:, position])
        progress("Writing calibration text", position + 1, length)
    return tokens


def _length(model: PreTrainedModel) -> int:
    return min(_LENGTH, position_limit(model.config) or _LENGTH)
