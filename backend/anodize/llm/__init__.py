"""Export, quantize, run and score Hugging Face language models."""

from anodize.errors import InputError
from anodize.llm.decoder import Decoder
from anodize.llm.evaluation import evaluate
from anodize.llm.export import export_model
from anodize.llm.exported import ExportedModel
from anodize.llm.generation import Conversation
from anodize.llm.images import Image
from anodize.llm.quantization import Quantization, quantize
from anodize.llm.sampling import Sampler
from anodize.llm.tool_calls import ToolCall

__all__ = [
    "Conversation",
    "Decoder",
    "ExportedModel",
    "Image",
    "InputError",
    "Quantization",
    "Sampler",
    "ToolCall",
    "evaluate",
    "export_model",
    "quantize",
]
