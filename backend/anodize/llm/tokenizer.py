"""A checkpoint's tokenizer, and the tokenizer.json and tokenizer_config.json of a `.pte`."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import (
    get_tokenizer_config,
    tokenizer_class_from_name,
)
from transformers.utils import cached_file

from anodize.llm.prompts import control_tokens

# transformers' class for a tokenizer that its tokenizer.json describes completely.
_PLAIN_CLASS = "PreTrainedTokenizerFast"


def read_tokenizer(name: str) -> PreTrainedTokenizerBase:
    return with_own_splitting(AutoTokenizer.from_pretrained(name, trust_remote_code=False), name)


def with_own_splitting(tokenizer: PreTrainedTokenizerBase, name: str) -> PreTrainedTokenizerBase:
    """transformers gives a byte-level tokenizer the splitting that is usual for its class. A model
    was trained with that of its tokenizer.json, which may have more steps, such as one for digits.
    """
    path = cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    if path and tokenizer.is_fast and type(tokenizer) is not PreTrainedTokenizerFast:
        own = Tokenizer.from_file(path)
        splitting = _splitting(own)
        steps = splitting.get("pretokenizers", ())
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        if is_byte_level and splitting != _overruled_splitting(tokenizer, name):
            backend = tokenizer.backend_tokenizer
            backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
    return tokenizer


def _overruled_splitting(tokenizer: PreTrainedTokenizerBase, name: str) -> dict[str, Any] | None:
    """That of the class which the checkpoint names, if transformers knows it to be the wrong one.

    Whoever saved the tokenizer through that class wrote its splitting over the model's own.
    """
    named = tokenizer_class_from_name(get_tokenizer_config(name).get("tokenizer_class") or "")
    if named and issubclass(named, PreTrainedTokenizerFast) and not isinstance(tokenizer, named):
        return _splitting(named.from_pretrained(name).backend_tokenizer)
    return None


def _splitting(tokenizer: Tokenizer) -> dict[str, Any]:
    step = tokenizer.pre_tokenizer
    return {} if step is None else json.loads(step.__getstate__())


def config_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Entries are chosen one by one, because a loaded tokenizer also knows where its files were."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    config = {
        **tokenizer.special_tokens_map,
        "tokenizer_class": _PLAIN_CLASS,
        "clean_up_tokenization_spaces": False,
        "chat_template": template,
        "chat_control_tokens": list(control_tokens(tokenizer)),
        "response_template": tokenizer.response_template,
    }
    return {key: value for key, value in config.items() if value is not None}


class StoredTokenizer(PreTrainedTokenizerFast):
    """A transformers tokenizer whose saved files ExecuTorch's `TextLLMRunner` can read too."""

    @classmethod
    def of(cls, definition: str, config: dict[str, Any]) -> "StoredTokenizer":
        # Other keys are arguments that could make transformers open a file.
        known = ("chat_template", "chat_control_tokens", "response_template")
        options = {k: v for k, v in config.items() if k in known or k.endswith("_token")}
        return cls(tokenizer_object=Tokenizer.from_str(definition), **options)

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> tuple[str, ...]:
        saved = super().save_pretrained(save_directory, **options)
        for file in map(Path, saved):
            if file.name.endswith("tokenizer.json"):
                file.write_text(json.dumps(_without_metaspace(json.loads(file.read_bytes()))))
            elif file.name.endswith("tokenizer_config.json"):
                config = {**json.loads(file.read_bytes()), "tokenizer_class": _PLAIN_CLASS}
                file.write_text(json.dumps(config, indent=2))
        return saved


def _without_metaspace(definition: dict[str, Any]) -> dict[str, Any]:
    """The runner lacks the Metaspace step. This is how Llama 2 was published without it."""
    first = definition["pre_tokenizer"]
    steps = first.get("pretokenizers", [first]) if first else []
    metaspace = next((step for step in steps if step["type"] == "Metaspace"), None)
    if metaspace is None:
        return definition
    mark = metaspace["replacement"]

    normalizers = [definition["normalizer"]] if definition["normalizer"] else []
    if metaspace["prepend_scheme"] != "never":
        normalizers.append({"type": "Prepend", "prepend": mark})
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": mark})

    words = {"Regex": f"{mark}[^{mark}]*"}
    split = {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
    steps = [step for step in steps if step is not metaspace] + [split] * metaspace["split"]

    decoder = definition["decoder"]
    if decoder and decoder["type"] == "Metaspace":
        decoder = {"type": "Replace", "pattern": {"String": mark}, "content": " "}
    return {
        **definition,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
        "decoder": decoder,
    }
