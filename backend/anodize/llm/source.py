"""Loads a model from the Hugging Face hub or a folder, or says why it cannot be used."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.errors import GatedRepoError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from anodize.errors import InputError, blaming_input
from anodize.llm import checkpoints, indexed, multimodal, rope
from anodize.llm.tokenizer import read_tokenizer

logger = logging.getLogger("anodize")

# Masks and tables that older versions of transformers saved, and that the model now computes.
_NOT_LEARNED = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")
_ADAPTER_SUFFIXES = (".safetensors", ".bin", ".npz")
_MERGE = "to merge it, keep it in a folder of its own and name that with --adapter"


def load_config(name: str) -> PreTrainedConfig:
    """A few kilobytes, so whatever can be refused from it is refused before the weights arrive."""
    config = read_config(name)
    check_config(config, name)
    return config


def read_config(name: str) -> PreTrainedConfig:
    """Of a model of any task."""
    path = Path(name)
    failure = f"cannot load {name}"
    if not path.exists():
        failure = f"cannot find the model {name}, as a folder or on the Hugging Face hub"
    with _loading(name, failure):
        if adapter := _find_adapter(name):
            raise InputError(f"{name} holds an adapter, {adapter}, which would go unused; {_MERGE}")
        if checkpoint := checkpoints.find(name):
            config = checkpoint.config()
        elif path.exists() and not (path / "config.json").is_file():
            raise InputError(f"{name} is not a model's folder: it holds no config.json")
        else:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def continues_text(config: PreTrainedConfig) -> bool:
    has_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or multimodal.is_multimodal(config)
    return has_decoder and not (config.is_encoder_decoder or "text_encoder" in config.sub_configs)


def check_config(config: PreTrainedConfig, name: str) -> None:
    if not continues_text(config):
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is already quantized; export it from its checkpoint's folder")


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with _loading(name, f"cannot load the tokenizer of {name}"):
        if checkpoint := checkpoints.find(name):
            tokenizer = checkpoint.tokenizer()
        else:
            tokenizer = read_tokenizer(name)
    check_tokenizer(tokenizer, name)
    return tokenizer


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    # Given no tokenizer files, transformers makes a tokenizer that knows no words.
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer; save one beside the model")
    if not tokenizer.is_fast:
        raise InputError(f"the tokenizer of {name} has no form that the tokenizers library reads")


def load_model(name: str, dtype: torch.dtype | str = "auto", warns: bool = True) -> PreTrainedModel:
    """The model, by default in its checkpoint's type. Of a multimodal one, what runs text."""
    config = load_config(name)
    saved_as = config.architectures
    is_multimodal = multimodal.is_multimodal(config)
    multimodal.avoid_timm(config)
    loader = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM
    with _loading(name, f"cannot load the weights of {name}"):
        if checkpoint := checkpoints.find(name):
            model, report = checkpoint.load(loader, config)
        else:
            model, report = loader.from_pretrained(
                name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
    # The other implementations take no float32 activations beside 16-bit weights.
    model.config._experts_implementation = "eager"
    with blaming_input(f"{name} cannot continue a text alone"):
        removed = multimodal.remove_encoders(model) if is_multimodal else []
    if removed and warns:
        logger.warning("Only the text model of %s is used, without %s", name, ", ".join(removed))

    def of_the_text_model(keys: set[str]) -> list[str]:
        # Checkpoints differ in how deep they nest an encoder.
        encoders = {module.rpartition(".")[2] for module in removed}
        return sorted(key for key in keys if encoders.isdisjoint(key.split(".")[:2]))

    # transformers would fill the first kind with random numbers, and drop the second.
    missing = of_the_text_model(report["missing_keys"])
    unused = [k for k in of_the_text_model(report["unexpected_keys"]) if not _NOT_LEARNED.search(k)]
    if missing and saved_as and type(model).__name__ not in saved_as:
        raise InputError(f"{name} is a {saved_as[0]}, not a causal language model")
    if adapted := [key for key in unused if "lora" in key.lower() or "adapter" in key.lower()]:
        raise InputError(
            f"{name} holds an adapter's unused weights, such as {adapted[0]}; {_MERGE}"
        )
    if missing:
        raise InputError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if unused:
        raise InputError(
            f"{name} has {len(unused)} weights that its config.json leaves unused, such as "
            f"{unused[0]}; correct the configuration, or save the model without them"
        )
    return model.requires_grad_(False)


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model can be exported for, if it has a limit."""
    declared = getattr(config.get_text_config(), "max_position_embeddings", None)
    limits = (declared, rope.steady_length(config), indexed.dense_length(config))
    return min((limit for limit in limits if limit and limit > 0), default=None)


def _find_adapter(name: str) -> str | None:
    path = Path(name)
    if not path.exists():
        found = find_adapter_config_file(name.partition(":")[0])
        return found and Path(found).name
    files = sorted(file.name for file in path.glob("adapter*") if file.suffix in _ADAPTER_SUFFIXES)
    return files[0] if files else None


@contextmanager
def _loading(name: str, failure: str) -> Iterator[None]:
    try:
        with blaming_input(failure):
            yield
    except InputError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, GatedRepoError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise InputError(
            f"{name} is a gated model: accept its licence at https://huggingface.co/{name}, then "
            "log in with `hf auth login` or set HF_TOKEN"
        ) from cause
