"""Exports a vision-language model: a language model for the engine, with two more methods.

    resample(lines, like) -> the lines at the length of `like`, as columns
    see(pixels, width) -> the features of one view's tokens

text/images.cpp calls them. A checkpoint whose images cannot work exports as its text model alone.
"""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import AutoModelForMultimodalLM, AutoProcessor, PreTrainedModel, ProcessorMixin

from anodize import llm
from anodize.errors import InputError, blaming_input
from anodize.llm import checkpoints, lowering, multimodal, source
from anodize.llm.export import DEFAULT_CHUNK, lengths
from anodize.llm.images import LONGEST_SIDE, ImageText
from anodize.llm.memory import collect_garbage
from anodize.llm.prompts import control_tokens
from anodize.llm.tokenizer import with_own_splitting
from anodize.ops.resample import resample
from anodize.tasks import image_calibration, image_checks
from anodize.tasks.encoders import Mixed
from anodize.tasks.image_rule import ImageRule, radius_of, rule_of
from anodize.tasks.image_viewer import Viewer
from anodize.tasks.job import Job

logger = logging.getLogger("anodize")

_DEFAULT_CONTEXT = 4096
# Of the context, for an image whose size the processor leaves open.
_IMAGE_SHARE = 0.75
_LINES_IN_A_CALL = 128
# Under a size, the encoder gets this many times the average bits, as it does by default.
_SHARE_OF_BITS = 1.2
_FEWEST_BITS = 3
_PROGRAM_BYTES = 500_000
_OTHER_BYTES = 3_000_000  # the programs and the tokenizer


def export_model(job: Job, output: Path, text_only: bool, **options: Any) -> list[Path]:
    """`options` are the other arguments of `llm.export_model`."""
    source.check_config(job.config, job.name)
    lengths(job.config, job.context, options.get("chunk"))
    options |= {"context": job.context, "dtype": job.dtype, "progress": job.progress}
    try:
        if text_only:
            raise InputError("--text-only was given")
        with blaming_input("its image encoder cannot be used"):
            encoder = _Encoder(job, options.get("chunk"))
        options |= {"tokenizer": encoder.tokenizer, "images": encoder}
        options |= {"context": encoder.context, "chunk": encoder.chunk}
    except InputError as cause:
        if not text_only:
            logger.warning("The file will take no images, because %s", cause)
        # The cause ships inside the file, and a folder's name is the user's own affair.
        options["why_no_images"] = str(cause).replace(job.name, "the checkpoint")
    collect_garbage()
    return llm.export_model(
        job.name,
        output,
        job.quantization,
        separate_weights=job.separate_weights,
        target=job.partitioner.target,
        **options,
    )


class Resampler(nn.Module):
    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius = radius

    def forward(self, lines: Tensor, like: Tensor) -> Tensor:
        resampled: Tensor = resample(lines, like.shape[0], self.radius)
        return resampled

    def export(self) -> ExportedProgram:
        example = torch.zeros(2, 5, 3, dtype=torch.uint8), torch.zeros(7, dtype=torch.uint8)
        before, after = (Dim(name, min=1, max=LONGEST_SIDE) for name in ("before", "after"))
        sizes = {0: Dim("lines", min=1, max=_LINES_IN_A_CALL), 1: before}, {0: after}
        return torch.export.export(self, example, dynamic_shapes=sizes)


class _Encoder:
    """An `ImageEncoder`. Making one checks it, and raises the cause if images cannot work."""

    def __init__(self, job: Job, chunk: int | None) -> None:
        self._job = job
        if checkpoints.find(job.name):
            raise InputError("an image encoder cannot be read from a quantized or converted model")
        limit = source.position_limit(job.config) or _DEFAULT_CONTEXT
        self.context = job.context or min(_DEFAULT_CONTEXT, limit)
        with blaming_input("its processor cannot be loaded"):
            processor = AutoProcessor.from_pretrained(job.name, trust_remote_code=False)
            self.tokenizer = with_own_splitting(processor.tokenizer, job.name)
            self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        with blaming_input("its processor fails on an image"):
            settings, rule, example = self._read(processor)
        self._radius = radius_of(settings)
        model = _load(job)
        job.progress("Checking the image encoder", 0, None)
        self._viewer = viewer = Viewer(model.base_model, rule, settings, example)
        with blaming_input("its processor fails on an image"):
            text = self._text(processor, rule)
        with blaming_input("its own code fails on an image"):
            sample = image_checks.run_sample(model, processor, rule, text, self.context)
        self.tokens = sample.kind
        of_text = {*model.get_decoder().modules(), model.get_output_embeddings()}
        scales = sample.ranges.scales(job.dtype).items()
        self.text_scales = {name: x for name, x in scales if model.get_submodule(name) in of_text}
        is_block = bool(self.tokens.sees_ahead_in)
        self.chunk = _chunk(chunk, self.context, rule.view_tokens if is_block else 0)
        with blaming_input("its language model cannot be given an image's features"):
            image_checks.check_decoder(model, rule, sample)

        total = model.num_parameters()
        with (
            blaming_input("its encoder cannot be run on one view alone"),
            multimodal.watching() as ran,
        ):
            ranges = image_checks.check_viewer(viewer, self._radius, sample)
        for name, child in list(viewer.model.named_children()):
            if ran.isdisjoint(child.modules()):
                viewer.model.set_submodule(name, nn.Module())
        self._scales = ranges.scales(job.dtype)
        self._bits = _bits_within(job, total)
        with blaming_input("its encoder cannot be compiled"):
            lowering.check_is_whole(self._trace_viewer(torch.float32), job.partitioner)

        rule = replace(rule, is_block=is_block, has_grid_positions=self.tokens.has_grid_positions)
        self.constants = {"get_image_rule": torch.tensor(list(bytes(rule)), dtype=torch.uint8)}
        described = {key: value for key, value in asdict(text).items() if key != "rule"}
        marks = [
            *control_tokens(self.tokenizer),
            *_marks_of(text, self.tokenizer.added_tokens_encoder),
        ]
        self.tokenizer_config = {
            "images": described,
            "chat_control_tokens": [*dict.fromkeys(marks)],
        }

    def _read(self, processor: ProcessorMixin) -> tuple[dict[str, Any], ImageRule, dict[str, Any]]:
        """The image processor's settings, their rule, and what it gives for some image."""
        token = getattr(self._job.config, "image_token_id", None)
        if token is None or not getattr(processor, "image_token", None):
            raise InputError("its prompts have no token that stands for an image")
        own = processor.image_processor
        settings = own.to_dict() | processor._merge_kwargs()["images_kwargs"]
        rule = replace(rule_of(settings, int(_IMAGE_SHARE * self.context)), token=token)
        if "merge_size" in settings:
            own.size = replace(own.size, longest_edge=rule.most_area)
        size = rule.examples()[0]
        example, text = image_checks.processed(processor, image_checks.noise(*size))
        if not rule.cell:
            count = text.count(self.tokenizer.convert_ids_to_tokens(token))
            rule = replace(rule, view_tokens=max(count // len(rule.plan(*size).view_tokens), 1))
        return settings, rule, example

    def _text(self, processor: ProcessorMixin, rule: ImageRule) -> ImageText:
        token = self.tokenizer.convert_ids_to_tokens(rule.token)
        layouts = image_checks.layouts_of(processor, self._viewer, self._radius, token)
        needs_parts = image_checks.needs_parts(processor)
        return ImageText(bytes(rule), processor.image_token, token, layouts, needs_parts)

    def quantize(self) -> int:
        job = self._job

        def progress(step: str, done: int, total: int | None) -> None:
            job.progress(f"Image encoder: {step.lower()}", done, total)

        image_calibration.quantize_encoder(
            self._viewer, job.quantization, job.dtype, progress, self._bits
        )
        return _PROGRAM_BYTES + sum(x.nbytes for x in self._viewer.state_dict().values())

    def trace(self) -> dict[str, ExportedProgram]:
        see = self._trace_viewer(self._job.dtype)
        return {"resample": Resampler(self._radius).export(), "see": see}

    @torch.no_grad()
    def _trace_viewer(self, dtype: torch.dtype) -> ExportedProgram:
        viewer = self._viewer
        width, height = image_calibration.view_size(viewer)
        example = viewer.arguments(torch.zeros(height, width, 3, dtype=torch.uint8))
        mixed = Mixed(viewer, dtype, self._scales)
        return torch.export.export(mixed, example, dynamic_shapes=(viewer.sizes(),))


def _load(job: Job) -> PreTrainedModel:
    """The language model stays in its checkpoint's type, and all else is float32."""
    model = job.load(AutoModelForMultimodalLM, dtype="auto")
    if not hasattr(model.base_model, "get_image_features"):
        raise InputError("its code has no get_image_features")
    of_text = set(model.get_decoder().parameters())
    for parameter in model.base_model.parameters():
        if parameter not in of_text:
            parameter.data = parameter.data.float()
    return model


def _chunk(given: int | None, context: int, block: int) -> int:
    """`block` is how many tokens must be read in one pass."""
    least = max(min(block, context), 3)
    chunk = given or min(max(DEFAULT_CHUNK, least), context)
    if chunk < least:
        raise InputError(f"its images need a chunk of {least} tokens or more, not {chunk}")
    return chunk


def _bits_within(job: Job, parameters: int) -> float:
    """For each weight of the encoder, in a model of so many `parameters`."""
    if not job.quantization or job.quantization.size is None:
        return image_calibration.BITS_PER_WEIGHT
    average = 8 * (job.quantization.size - _OTHER_BYTES) / parameters
    if average < _FEWEST_BITS:
        raise InputError(f"{job.quantization.size:,} bytes leave no room for its image encoder")
    return min(_SHARE_OF_BITS * average, image_calibration.BITS_PER_WEIGHT)


def _marks_of(text: ImageText, added: dict[str, int]) -> list[str]:
    """The added tokens that stand in and around images. No user's text may give them."""
    written = "\0".join(
        [text.placeholder, text.token, *(x for y in text.layouts.values() for x in y)]
    )
    return [token for token in added if token.strip() and token in written]
