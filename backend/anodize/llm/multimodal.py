"""The text model of a checkpoint that also takes images or sound.

The checkpoint's own class runs the text, so nothing is assumed about how it wraps its language
model. The parts that a text never reaches are then removed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModel,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from anodize.llm.float32 import Float32Math


class _AbsentConfig(PreTrainedConfig):
    model_type = "anodize_absent"


class _AbsentEncoder(PreTrainedModel):
    config_class = _AbsentConfig

    def __init__(self, config: _AbsentConfig) -> None:
        super().__init__(config)
        self.post_init()


AutoModel.register(_AbsentConfig, _AbsentEncoder)


def is_multimodal(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and bool(config.sub_configs)


def takes_images(config: PreTrainedConfig) -> bool:
    return is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def avoid_timm(config: PreTrainedConfig) -> None:
    """Some image encoders come from the timm library, which exporting the text should not need."""
    for name in config.sub_configs:
        encoder = getattr(config, name, None)
        if encoder and MODEL_MAPPING_NAMES.get(type(encoder).model_type) == "TimmWrapperModel":
            absent = _AbsentConfig()
            # Past the validation of types: the parts around an encoder still read its sizes.
            absent.__dict__.update(encoder.__dict__)
            config.__dict__[name] = absent


@contextmanager
def watching() -> Iterator[set[nn.Module]]:
    """The set gains each module that is called."""
    ran: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: ran.add(module)):
        yield ran


@torch.no_grad()
def remove_encoders(model: PreTrainedModel) -> list[str]:
    """Removes the encoders and their adapters, which a text does not run. Returns their names."""
    with watching() as ran, Float32Math():
        model(torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    inside = set(model.get_decoder().modules())

    def unused(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            # Within the language model, a module may be read without being called.
            holds_model = any(isinstance(part, PreTrainedModel) for part in child.modules())
            if not ran.isdisjoint(child.modules()):
                yield from unused(child, f"{prefix}{name}.")
            elif holds_model or child not in inside:
                yield prefix + name

    names = list(unused(model, ""))
    for name in names:
        model.set_submodule(name, nn.Module())
    return names
