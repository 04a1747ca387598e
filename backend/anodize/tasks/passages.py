"""Calibration text for a model that cannot write its own."""

import pydoc_data.topics
from collections.abc import Iterator

import torch
from transformers import PreTrainedTokenizerBase

# More characters than a token of prose has.
_CHARACTERS = 16


def passages(
    tokenizer: PreTrainedTokenizerBase, text: str | None, lengths: list[int]
) -> Iterator[list[int]]:
    """One of up to each length. Without the user's text, half come from Python's manual, and half
    are random tokens, which stand for other subjects and languages.
    """
    generator = torch.Generator().manual_seed(0)
    prose = " ".join(pydoc_data.topics.topics.values()) if text is None else text
    for index, length in enumerate(lengths):
        start = len(prose) * index // len(lengths)
        piece = prose[start : start + _CHARACTERS * length]
        tokens = tokenizer.backend_tokenizer.encode(piece, add_special_tokens=False).ids
        if not tokens or (text is None and index % 2):
            tokens = torch.randint(tokenizer.vocab_size, (length,), generator=generator).tolist()
        yield tokens[:length]
