"""What a `.pte` carries so that it can be used by itself: its tokenizer and where it came from."""

import json
import lzma
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

METHOD = "get_description"
# Several times the largest tokenizers. A file that unpacks to more is damaged.
_LARGEST = 1 << 28


@dataclass(frozen=True)
class Description:
    # A hub name, or a folder's path from the `.pte`'s own folder.
    source: str
    source_is_folder: bool
    has_separate_weights: bool
    # The content of a tokenizer.json, less its model's tokens when they can be listed by id.
    # That saves a quarter of the compressed size.
    definition: dict[str, Any]
    tokens: list[str] | None
    special_tokens: dict[str, str]
    chat_template: str | None

    @classmethod
    def of(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        source: str,
        source_is_folder: bool,
        has_separate_weights: bool,
    ) -> "Description":
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        ids = definition["model"]["vocab"]
        is_in_order = isinstance(ids, dict) and list(ids.values()) == list(range(len(ids)))
        tokens = list(definition["model"].pop("vocab")) if is_in_order else None
        return cls(
            source,
            source_is_folder,
            has_separate_weights,
            definition,
            tokens,
            tokenizer.special_tokens_map,
            tokenizer.get_chat_template() if tokenizer.chat_template else None,
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        model = self.definition["model"]
        if self.tokens is not None:
            model = {**model, "vocab": {token: id for id, token in enumerate(self.tokens)}}
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(json.dumps({**self.definition, "model": model})),
            chat_template=self.chat_template,
            **{role: text for role, text in self.special_tokens.items() if role.endswith("_token")},
        )

    def encode(self) -> torch.Tensor:
        text = json.dumps(vars(self), ensure_ascii=False, separators=(",", ":"))
        return torch.frombuffer(bytearray(lzma.compress(text.encode())), dtype=torch.uint8)

    @classmethod
    def decode(cls, data: torch.Tensor) -> "Description":
        text = lzma.LZMADecompressor().decompress(data.numpy().tobytes(), _LARGEST)
        return cls(**json.loads(text))
