"""Export, quantize, run and score Hugging Face language models."""

from anodize.errors import InputError
from anodize.llm.decoder import Decoder
from anodize.llm.evaluation import evaluate
from anodize.llm.export import export_model
from anodize.llm.exported import ExportedModel
from anodize.llm.generation import Conversation, Sampler
from anodize.llm.quantization import Quantization, quantize

__all__ = [
    "Conversation",
    "Decoder",
    "ExportedModel",
    "InputError",
    "Quantization",
    "Sampler",
    "evaluate",
    "export_model",
    "quantize",
]
