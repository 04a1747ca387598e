"""Recognises a checkpoint's task, and writes its `.pte`."""

from pathlib import Path
from typing import Any

import torch

from anodize import llm
from anodize.errors import InputError
from anodize.kernels.target import Target
from anodize.llm import checkpoints, multimodal, source
from anodize.llm.files import destinations, protect_source, write_program
from anodize.llm.progress import Progress, silent
from anodize.llm.quantization import Quantization
from anodize.partitioner import AnodizePartitioner
from anodize.tasks import embedding, sentence_modules, speech, vision
from anodize.tasks.job import Job

_DEFAULT_QUANTIZATION = Quantization()


def export_model(
    name: str | Path,
    output: str | Path,
    quantization: Quantization | None = _DEFAULT_QUANTIZATION,
    *,
    dtype: torch.dtype = torch.float16,
    context: int | None = None,
    separate_weights: bool = False,
    target: Target | str = "portable",
    progress: Progress = silent,
    text_only: bool = False,
    **others: Any,
) -> list[Path]:
    """As `anodize.llm.export_model`, for a hub name or a folder of any task.

    `text_only` leaves out an image encoder. `others` are the options of language models.
    """
    name = str(name)
    files = destinations(Path(output), separate_weights)
    config = source.read_config(name)
    partitioner = AnodizePartitioner(target=target)
    job = Job(name, config, quantization, dtype, context, separate_weights, partitioner, progress)
    if sentence_modules.are_in(name) or sentence_modules.is_plain_encoder(config):
        kind, lower = "a sentence embedding model", embedding.lower
    elif config.model_type == "whisper":
        kind, lower = "a speech recognition model", speech.lower
    elif multimodal.takes_images(config):
        return vision.export_model(job, Path(output), text_only, **others)
    elif not source.continues_text(config):
        raise InputError(
            f"{name} is a {config.model_type} model, not a causal language model, a sentence "
            "embedding model or Whisper; lower it with torch.export and anodize.AnodizePartitioner"
        )
    else:
        others |= {"dtype": dtype, "context": context, "separate_weights": separate_weights}
        return llm.export_model(
            name, output, quantization, target=target, progress=progress, **others
        )

    others["size"] = quantization and quantization.size
    if given := [option for option, value in others.items() if value]:
        raise InputError(f"{name} is {kind}, and the option {given[0]} is for language models")
    if checkpoints.find(name):
        raise InputError(f"{name} is already quantized or converted; export its original")
    protect_source(files, name)
    write_program(lower(job).to_executorch(), files, None)
    return files
