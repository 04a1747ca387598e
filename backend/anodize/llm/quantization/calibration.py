"""The tokens that the quantizer watches the model work on, as [passages, length]."""

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError
from anodize.heap import trim_heap
from anodize.llm.experts import stacks
from anodize.llm.float32 import Float32Math
from anodize.llm.progress import Progress
from anodize.llm.source import position_limit

_PASSAGES = 64
# Writing is slow, and a narrow model's Hessians need few tokens: about seven for each column.
_FEWEST_PASSAGES = 32
_COLUMNS_PER_PASSAGE = 18
_LENGTH = 128
_CHARACTERS_PER_PASSAGE = 4096
# A model that chats will be asked to, so a share of its calibration is in that form.
_CHAT_EVERY = 14
# Each step of writing reads all the weights. Twice as many texts, half as long, halve the steps.
_TEXTS_PER_PASSAGE = 2
# Hotter text drifts into nonsense, on which early layers seem to matter more than they do.
_TEMPERATURE = 0.9
# Each row takes several float32 copies of the vocabulary.
_SAMPLED_AT_ONCE = 16


def gather(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str | None, progress: Progress
) -> Tensor:
    """Pieces of `text`. The model writes as many more as are needed."""
    length = _length(model)
    parts = [] if text is None else [_from_text(tokenizer, text, length)]
    if (missing := _passages_needed(model) - sum(map(len, parts))) > 0:
        count, each = missing * _TEXTS_PER_PASSAGE, -(-length // _TEXTS_PER_PASSAGE)
        written = _from_model(model, tokenizer, count, each, progress)
        trim_heap()
        parts.append(written.view(missing, -1)[:, :length])
    return torch.cat([part.cpu() for part in parts])


def random_passage(model: PreTrainedModel) -> Tensor:
    known = len(model.get_output_embeddings().weight)
    return torch.randint(known, (1, _length(model)), generator=torch.Generator().manual_seed(0))


def _length(model: PreTrainedModel) -> int:
    return min(_LENGTH, position_limit(model.config) or _LENGTH)


def _passages_needed(model: PreTrainedModel) -> int:
    """Each of a mixture's experts sees only a share of the tokens."""
    if any(stacks(model)):
        return _PASSAGES
    wanted: int = model.get_output_embeddings().weight.shape[1] // _COLUMNS_PER_PASSAGE
    return min(max(wanted, _FEWEST_PASSAGES), _PASSAGES)


def _from_text(tokenizer: PreTrainedTokenizerBase, text: str, length: int) -> Tensor:
    """Evenly spaced pieces."""
    # Tokenizing takes hundreds of bytes for each character, so a long text is thinned first.
    spacing = max(_CHARACTERS_PER_PASSAGE, len(text) // _PASSAGES)
    text = "".join(text[at : at + _CHARACTERS_PER_PASSAGE] for at in range(0, len(text), spacing))
    start = tokenizer("").input_ids
    length -= len(start)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    count = min(_PASSAGES, len(tokens) // length)
    if count == 0:
        raise InputError(
            f"the calibration text has {len(tokens)} tokens; it needs at least {length}, "
            f"and {_PASSAGES * length} are best"
        )
    pieces = tokens.unfold(0, length, len(tokens) // count)[:count]
    return torch.cat([torch.tensor(start, dtype=torch.int64).expand(count, -1), pieces], dim=1)


@torch.no_grad()
def _from_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    length: int,
    progress: Progress,
) -> Tensor:
    """Text that the model writes itself, each row starting from a random token."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.full((count, length), -1)
    seeds = torch.randint(tokenizer.vocab_size, (count,), generator=generator).tolist()
    for index, seed in enumerate(seeds):
        opening = [*tokenizer("").input_ids, seed]
        if tokenizer.chat_template and index % _CHAT_EVERY == 0:
            question = [{"role": "user", "content": tokenizer.decode([seed])}]
            opening = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
        tokens[index, : len(opening)] = torch.tensor(opening[:length])

    tokens = tokens.to(model.device)
    known = len(model.get_output_embeddings().weight)
    special = [token for token in tokenizer.all_special_ids if token < known]
    cache = DynamicCache(config=model.config)
    for position in range(1, length):
        with Float32Math(keep_bfloat16=True):
            logits = model(tokens[:, position - 1 : position], cache=cache, use_cache=True).logits
        # After an end of text, a chat model would fall into its usual greeting.
        logits[:, -1, special] = -torch.inf
        draws = torch.rand(count, 1, generator=generator).to(model.device)
        pieces = zip(*(x.split(_SAMPLED_AT_ONCE) for x in (logits[:, -1], draws)), strict=True)
        sampled = torch.cat([_sampled(*piece) for piece in pieces])
        tokens[:, position] = torch.where(tokens[:, position] < 0, sampled, tokens[:, position])
        trim_heap()
        progress("Writing calibration text", position + 1, length)
    return tokens


def _sampled(logits: Tensor, draws: Tensor) -> Tensor:
    """torch.multinomial draws a number for every word of the vocabulary, at many times the cost."""
    cumulative = (logits.float() / _TEMPERATURE).softmax(-1).cumsum_(-1)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
