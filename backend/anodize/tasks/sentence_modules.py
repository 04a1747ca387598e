"""What a sentence-transformers checkpoint does around its transformer, read from its files."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from anodize.errors import InputError, blaming_input

logger = logging.getLogger("anodize")


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return torch.where(weights > 0, states * weights, 0).sum(1)


# From states [texts, tokens, width], places [tokens, 1] that count from 1, and lengths
# [texts, 1, 1]. With each, its name in older checkpoints, which join their modes in this order.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x, at, n: x[:, 0]),
    "max": ("max_tokens", lambda x, at, n: torch.where(at <= n, x, -torch.inf).amax(1)),
    "mean": ("mean_tokens", lambda x, at, n: _weighted(x, at <= n) / n[:, 0]),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda x, at, n: _weighted(x, at <= n) / n[:, 0].sqrt(),
    ),
    "weightedmean": (
        "weightedmean_tokens",
        lambda x, at, n: _weighted(x, at * (at <= n)) / (n * (n + 1) / 2)[:, 0],
    ),
    "lasttoken": ("lasttoken", lambda x, at, n: _weighted(x, at == n)),
}


class Head(nn.Module):
    """From the states of padded texts to a vector for each."""

    def __init__(self, modes: list[str], layers: list[nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.layers = nn.Sequential(*layers)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        places = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        counts = lengths[:, None, None]
        pooled = [_POOLINGS[mode][1](states, places, counts) for mode in self.modes]
        return self.layers(torch.cat(pooled, -1))


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


@dataclass(frozen=True)
class SentenceModules:
    head: Head
    max_tokens: int | None
    lowercases: bool
    # Prefixes by name, and the name of the one that a text gets unasked.
    prompts: dict[str, str]
    default_prompt: str | None


def are_in(name: str) -> bool:
    """A name that cannot be found has none, and the exporter that gets it says why."""
    try:
        path = _find(name, "modules.json")
    except (OSError, ValueError):
        return False
    if path is None:
        return False
    with blaming_input(f"cannot read modules.json of {name}"):
        return "Pooling" in map(_kind, _read(name, "modules.json"))


def is_plain_encoder(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is of BERT's kind, with no head or only that of its pretraining."""
    is_encoder = not (config.is_encoder_decoder or getattr(config, "is_decoder", False))
    saved_as = (config.architectures or ["Model"])[0]
    is_bare = (
        saved_as.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and "Head" not in saved_as
    )
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and is_encoder and is_bare


def read(name: str) -> SentenceModules:
    if not are_in(name):
        # As sentence-transformers does.
        logger.warning("%s names no pooling, so a text's vector is the mean of its tokens'", name)
        return SentenceModules(Head(["mean"], []), None, False, {}, None)
    with blaming_input(f"cannot read the sentence-transformers files of {name}"):
        modules = _read(name, "modules.json")
        kinds = list(map(_kind, modules))
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise InputError(
                f"{name} has the modules {', '.join(kinds)}; a Transformer and a Pooling can be "
                "followed only by Dense and Normalize"
            )
        pooling = _read(name, f"{modules[1]['path']}/config.json")
        layers = [
            _dense(name, module["path"]) if _kind(module) == "Dense" else Normalize()
            for module in modules[2:]
        ]
        own = _read(name, "sentence_bert_config.json", {})
        general = _read(name, "config_sentence_transformers.json", {})
        prompts = {key: text or "" for key, text in (general.get("prompts") or {}).items()}
        default = general.get("default_prompt_name")
        if default is not None and default not in prompts:
            raise InputError(f"{name} has no prompt named {default!r}, which is its default")
        if not pooling.get("include_prompt", True):
            raise InputError(f"{name} leaves its prompts out of the pooling, which is unsupported")
        head = Head(_modes(name, pooling), layers).requires_grad_(False)
        lowercases = bool(own.get("do_lower_case"))
        return SentenceModules(head, own.get("max_seq_length"), lowercases, prompts, default)


def _modes(name: str, pooling: dict[str, Any]) -> list[str]:
    older = [mode for mode, (flag, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or older or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - _POOLINGS.keys():
        raise InputError(f"{name} has an unknown kind of pooling, {min(unknown)}")
    return modes


def _dense(name: str, folder: str) -> nn.Module:
    config = _read(name, f"{folder}/config.json")
    # The file names a class to import, and only torch's own are trusted.
    package, _, activation = config["activation_function"].rpartition(".")
    if not package.startswith("torch.nn") or config.get("use_residual"):
        raise InputError(f"{folder} of {name} is not a linear layer with an activation of torch's")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    path = _find(name, f"{folder}/model.safetensors") or _find(name, f"{folder}/pytorch_model.bin")
    if path is None:
        raise InputError(f"{folder} of {name} has no weights")
    nn.ModuleDict({"linear": linear}).load_state_dict(load_state_dict(path))
    return nn.Sequential(linear, getattr(nn, activation)())


def _kind(module: dict[str, str]) -> str:
    """The library has moved its classes between packages, and kept their names."""
    is_the_librarys = module["type"].startswith("sentence_transformers.")
    return module["type"].rpartition(".")[2] if is_the_librarys else module["type"]


def _find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _read(name: str, file: str, default: Any = None) -> Any:
    if path := _find(name, file):
        return json.loads(Path(path).read_bytes())
    if default is None:
        raise InputError(f"{name} lacks {file}")
    return default
