"""From a Hugging Face name or folder to a `.pte` that ExecuTorch's `TextLLMRunner` can run."""

import os
from pathlib import Path

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError, explaining
from anodize.kernels.target import Target
from anodize.llm import description, engine_methods, indexed, loaded, origins, rope, sizing, source
from anodize.llm.checkpoints import importing
from anodize.llm.checkpoints.adapters import Adapter
from anodize.llm.checks import check_model
from anodize.llm.decoder import Decoder
from anodize.llm.files import WEIGHTS_TAG, destinations, protect, protect_source, write_program
from anodize.llm.image_tokens import NO_IMAGES, ImageEncoder
from anodize.llm.memory import collect_garbage, keep_on_disk
from anodize.llm.progress import Progress, silent
from anodize.llm.quantization import Quantization, quantize
from anodize.llm.tables import split_large_tables
from anodize.llm.weights import cast_parameters, use_plain_linear
from anodize.partitioner import AnodizePartitioner
from anodize.replacing import writing

_DEFAULT_CONTEXT = 2048
DEFAULT_CHUNK = 256
_DEFAULT_QUANTIZATION = Quantization()


def export_model(
    name: str | Path | PreTrainedModel,
    output: str | Path,
    quantization: Quantization | None = _DEFAULT_QUANTIZATION,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    adapter: str | Path | None = None,
    dtype: torch.dtype = torch.float16,
    context: int | None = None,
    chunk: int | None = None,
    cache_bits: int | None = None,
    separate_weights: bool = False,
    target: Target | str = "portable",
    progress: Progress = silent,
    images: ImageEncoder | None = None,
    why_no_images: str | None = None,
) -> list[Path]:
    """Writes the model to `output`, unquantized if `quantization` is None. Returns the files.

    `name` is a hub name, a folder, or a loaded model with its `tokenizer`, which is left unchanged.
    A quantized checkpoint keeps its own codes, unless `quantization` asks for others. `adapter` is
    a LoRA to merge first.
    `context` is the most tokens in a conversation and `chunk` the most in one call. `cache_bits`
    is 8 or 4 for a quantized cache. `separate_weights` puts the weights in a `.ptd` beside it.
    `target` is the partitioner's. The last two come from `anodize.tasks.export_model`.
    """
    partitioner = AnodizePartitioner(target=target, check_overflow=True)
    files = destinations(Path(output), separate_weights)
    if cache_bits not in (None, 4, 8):
        raise InputError(f"the cache can have 4 or 8 bits, not {cache_bits}")
    lora = None if adapter is None else Adapter.read(str(adapter))
    protect(files, lora.files if lora else [], "the adapter")
    origin = str(name) if isinstance(name, str | os.PathLike) else None
    if origin is None:
        model, tokenizer = loaded.take(name, tokenizer, dtype)
        context, chunk = lengths(model.config, context, chunk)
        if model.name_or_path and Path(model.name_or_path).is_dir():
            protect_source(files, model.name_or_path)
        if loaded.packed_weights(model) and quantization is _DEFAULT_QUANTIZATION:
            quantization = None
    else:
        context, chunk = lengths(source.load_config(origin), context, chunk)
        protect_source(files, origin)
        progress("Loading", 0, None)
        tokenizer = source.load_tokenizer(origin) if tokenizer is None else tokenizer
        source.check_tokenizer(tokenizer, origin)
        model = source.load_model(origin, warns=not images and not why_no_images)

    if lora:
        lora.merge(model, dtype)
        origin = None  # it no longer names this model
    is_imported = importing.keep_or_expand(model, quantization, dtype)
    use_plain_linear(model)
    split_large_tables(model)
    with loaded.expanded(model):
        scales = check_model(model, tokenizer, dtype, context, chunk)
    encoder_bytes, more_config = 0, {NO_IMAGES: why_no_images} if why_no_images else {}
    if images:
        both = (scales, images.text_scales)
        scales = {name: max(each.get(name, 1) for each in both) for x in both for name in x}
        encoder_bytes, more_config = images.quantize(), {**images.tokenizer_config}
    if is_imported:
        importing.pack(model, dtype)
        with writing(files[0]):
            keep_on_disk(loaded.packed_weights(model), files[0].resolve().parent)
        quantization = None
    hub_name = None if origin is None or Path(origin).exists() else origin
    about = description.Description.of(
        model, tokenizer, hub_name, separate_weights, more_config
    ).methods()
    about |= images.constants if images else {}
    constants = {**_runner_constants(model, tokenizer, context, chunk), **about}
    # ExecuTorch's runner reads as many logits as the tokenizer has ids.
    vocabulary = max(tokenizer.get_vocab().values()) + 1
    collect_garbage()

    def lower(model: PreTrainedModel, progress: Progress = silent) -> EdgeProgramManager:
        progress("Tracing", 0, None)
        with explaining(f"{type(model).__name__} cannot be exported"):
            decoder = Decoder(
                model,
                context,
                chunk,
                cache_bits,
                vocabulary=vocabulary,
                dtype=dtype,
                scales=scales,
                images=images.tokens if images else None,
            )
            exported = decoder.export(engine_methods.max_rows(decoder))
            others = images.trace() if images else {}
        for program in (exported, *others.values()) if separate_weights else ():
            tag_weights(program)
        collect_garbage()
        progress("Compiling", 0, None)
        methods = {**constants, "get_vocab_size": decoder.vocabulary}
        return engine_methods.lower_methods(decoder, exported, partitioner, methods, others)

    size = quantization.size if quantization else None
    if quantization and size is not None:
        described = sum(map(len, about.values())) + encoder_bytes
        program = sizing.fit(model, tokenizer, quantization, dtype, described, lower, progress)
    else:
        if quantization is None:
            cast_parameters(model, dtype)
        else:
            quantize(model, tokenizer, quantization, dtype=dtype, progress=progress)
        del tokenizer
        collect_garbage()
        edge = lower(model, progress)
        del model
        collect_garbage()
        program = edge.to_executorch()
        del edge
    write_program(program, files, size)
    if origin is not None and hub_name is None:
        origins.remember(files[0], Path(origin))
    del program
    collect_garbage()
    return files


def lengths(config: PreTrainedConfig, context: int | None, chunk: int | None) -> tuple[int, int]:
    limit = source.position_limit(config)
    if context is None:
        context = min(_DEFAULT_CONTEXT, limit or _DEFAULT_CONTEXT)
    if context < 2:
        raise InputError(f"the context must hold at least 2 tokens, not {context}")
    rope.check_context(config, context)
    indexed.check_context(config, context)
    if limit is not None and context > limit:
        raise InputError(f"a context of {context} is more than the model's {limit} positions")
    if chunk is None:
        chunk = min(DEFAULT_CHUNK, context)
    if not 1 <= chunk <= context:
        raise InputError(f"the chunk must be from 1 to the context of {context}, not {chunk}")
    return context, chunk


def _runner_constants(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, context: int, chunk: int
) -> dict[str, object]:
    listed = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    constants = {
        "get_max_seq_len": chunk,
        "get_max_context_len": context,
        "get_bos_id": tokenizer.bos_token_id,
        "get_eos_ids": sorted(ends - {None}) or None,
        "use_kv_cache": True,
        "enable_dynamic_shape": chunk > 1,
    }
    return {method: value for method, value in constants.items() if value is not None}


def tag_weights(exported: ExportedProgram) -> None:
    """ExecuTorch's way to ask a delegate to keep a constant outside the `.pte`."""
    for node in exported.graph.find_nodes(op="placeholder"):
        if node.name not in exported.graph_signature.user_inputs:
            node.meta.setdefault("custom", {})["delegate_constant_tag"] = WEIGHTS_TAG
