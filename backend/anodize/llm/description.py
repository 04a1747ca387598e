"""What a `.pte` carries so that it can be used by itself, as constant methods.

Three of them are Hugging Face's own JSON files, in gzip because every platform can unpack that.
"""

import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anodize.llm import generation_config, tokenizer

METHOD = "get_description"
_FILES = ("get_tokenizer", "get_tokenizer_config", "get_generation_config")
# Several times the largest tokenizers. A file that unpacks to more is damaged.
_LARGEST = 1 << 28


@dataclass(frozen=True)
class Description:
    # A hub name. A folder's name is the user's own affair, and must not ship inside their app.
    source: str | None
    has_separate_weights: bool
    tokenizer_json: str
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]
    # Only in version 1, whose `source` may be a folder's path from the `.pte`'s own folder.
    source_is_folder: bool = False

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        original: PreTrainedTokenizerBase,
        source: str | None,
        has_separate_weights: bool,
        more_config: Mapping[str, Any] | None = None,
    ) -> "Description":
        return cls(
            source,
            has_separate_weights,
            original.backend_tokenizer.to_str(),
            tokenizer.config_of(original) | dict(more_config or {}),
            generation_config.settings_of(model),
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer.StoredTokenizer.of(self.tokenizer_json, self.tokenizer_config)

    def methods(self) -> dict[str, torch.Tensor]:
        about = {
            "version": 2,
            "source": self.source,
            "has_separate_weights": self.has_separate_weights,
        }
        texts = (
            self.tokenizer_json,
            *map(json.dumps, (self.tokenizer_config, self.generation_config)),
        )
        packed = {
            method: gzip.compress(text.encode(), mtime=0)
            for method, text in zip(_FILES, texts, strict=True)
        }
        packed[METHOD] = lzma.compress(json.dumps(about).encode())
        return {
            method: torch.frombuffer(bytearray(data), dtype=torch.uint8)
            for method, data in packed.items()
        }

    @classmethod
    def read(cls, bytes_of: Callable[[str], bytes]) -> "Description":
        """`bytes_of` gives what one of the file's methods returns."""
        about = json.loads(lzma.LZMADecompressor().decompress(bytes_of(METHOD), _LARGEST))
        if "version" not in about:
            return cls._of_version_1(about)
        definition, config, settings = (
            zlib.decompressobj(wbits=31).decompress(bytes_of(method), _LARGEST).decode()
            for method in _FILES
        )
        return cls(
            about["source"],
            about["has_separate_weights"],
            definition,
            json.loads(config),
            json.loads(settings),
        )

    @classmethod
    def _of_version_1(cls, about: dict[str, Any]) -> "Description":
        """One document held everything, with the vocabulary as a list apart from its tokenizer."""
        definition = about["definition"]
        if about["tokens"] is not None:
            definition["model"]["vocab"] = {token: id for id, token in enumerate(about["tokens"])}
        return cls(
            about["source"],
            about["has_separate_weights"],
            json.dumps(definition),
            {**about["special_tokens"], "chat_template": about["chat_template"]},
            {},
            about["source_is_folder"],
        )
