"""Exports a Whisper model: a language model for the engine, which first listens to some audio.

    spectrogram(samples) -> the log-mel frames of one window
    listen(frames, limits)     fills the keys and values that every later step attends to
    step, sample, forward      as for any language model, with Whisper's rules in the logits

text/transcript.cpp calls them.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, PreTrainedModel

from anodize.errors import InputError, blaming_input, explaining
from anodize.llm import engine_methods, source
from anodize.llm.decoder import Decoder
from anodize.llm.engine import Task
from anodize.llm.export import tag_weights
from anodize.llm.progress import Progress, silent
from anodize.llm.quantization import Quantization, quantize
from anodize.llm.weights import cast_parameters
from anodize.tasks.encoders import Mixed
from anodize.tasks.job import Job
from anodize.tasks.spectrogram import Spectrogram, normalized
from anodize.tasks.speech_calibration import Listening
from anodize.tasks.speech_rules import Rules

# A changed token can move every later window, so a transcript has little room for error.
_DEFAULT_BITS = 8
# The longest prompt: the start, a language, the task, and "no timestamps".
_CHUNK = 4


class _HeardAttention(nn.Module):
    """Stands in for a layer's cross-attention, with the keys and values that `Listener` left."""

    keys: Tensor
    values: Tensor

    def __init__(self, original: Any, positions: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.q_proj, self.out_proj = original.q_proj, original.out_proj
        for name in ("keys", "values"):
            zeros = torch.zeros(1, original.num_heads, positions, original.head_dim, dtype=dtype)
            self.register_buffer(name, zeros, persistent=False)

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        query = _heads(self.q_proj(hidden_states), self.keys).to(self.keys.dtype)
        attended = functional.scaled_dot_product_attention(query, self.keys, self.values)
        return self.out_proj(attended.transpose(1, 2).flatten(2).float()), None


class _Hearing(nn.Module):
    """The other half of that cross-attention. The two hold the same buffers."""

    keys: Tensor
    values: Tensor

    def __init__(self, original: Any, reader: _HeardAttention) -> None:
        super().__init__()
        self.k_proj, self.v_proj = original.k_proj, original.v_proj
        for name, buffer in reader.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, heard: Tensor) -> None:
        self.keys.copy_(_heads(self.k_proj(heard), self.keys))
        self.values.copy_(_heads(self.v_proj(heard), self.values))


def _heads(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(-1, (like.shape[1], -1)).transpose(1, 2)


class Listener(nn.Module):
    """Takes over the encoder of `model`, and the keys and values of its cross-attention."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = model.model.encoder
        self.layers = nn.ModuleList()
        for layer in model.model.decoder.layers:
            reader = _HeardAttention(layer.encoder_attn, model.config.max_source_positions, dtype)
            self.layers.append(_Hearing(layer.encoder_attn, reader))
            layer.encoder_attn = reader

    def forward(self, frames: Tensor, limits: Tensor) -> Tensor:
        heard = self.encoder(normalized(frames, limits).T[None])[0]
        for layer in self.layers:
            layer(heard)
        # A method must give something.
        return heard[0, 0, :1]


class Writer(nn.Module):
    """The decoder of a model that has a `Listener`, as `Decoder` calls a language model."""

    def __init__(self, model: PreTrainedModel, rules: Rules) -> None:
        super().__init__()
        self.config = model.config
        self.decoder = model.model.decoder
        self.proj_out = model.proj_out
        self.rules = rules

    def forward(self, tokens: Tensor, *, logits_to_keep: int, **options: Any) -> SimpleNamespace:
        # A layer skips its cross-attention unless it is given something to attend to.
        states = self.decoder(input_ids=tokens, encoder_hidden_states=tokens, **options)[0]
        logits = self.proj_out(states[:, -logits_to_keep:])
        return SimpleNamespace(logits=self.rules(tokens[0], logits[0])[None])


def lower(job: Job) -> EdgeProgramManager:
    if job.context is not None:
        raise InputError(f"{job.name} takes audio of any length, and has no context to choose")
    tokenizer = source.load_tokenizer(job.name)
    with blaming_input(f"cannot load the feature extractor of {job.name}"):
        extractor = AutoFeatureExtractor.from_pretrained(job.name, trust_remote_code=False)
        spectrogram = Spectrogram(extractor)
    model = job.load(AutoModelForSpeechSeq2Seq)
    with explaining(f"{job.name} cannot be exported"):
        rules = Rules(model.generation_config, model.config.vocab_size)
    workload = Listening(model, tokenizer, extractor, rules.start)
    round_weights(model, job.quantization, job.dtype, job.progress, workload)

    job.progress("Tracing", 0, None)
    context = model.config.max_target_positions
    with explaining(f"{job.name} cannot be exported"), torch.no_grad():
        listener = Mixed(Listener(model, job.dtype), job.dtype, {})
        samples = torch.zeros(spectrogram.samples)
        frames = torch.zeros(spectrogram.frames, spectrogram.bands)
        others = {
            "spectrogram": torch.export.export(spectrogram, (samples,)),
            "listen": torch.export.export(listener, (frames, torch.zeros(2))),
        }
        decoder = Decoder(Writer(model, rules), context, _CHUNK, dtype=job.dtype)
        step = decoder.export(engine_methods.max_rows(decoder))
    if job.separate_weights:
        tag_weights(step)
        tag_weights(others["listen"])

    job.progress("Compiling", 0, None)
    constants = job.constants(Task.SPEECH, tokenizer, {}, {"lang_to_id": rules.languages}) | {
        "get_max_seq_len": _CHUNK,
        "get_max_context_len": context,
        "get_eos_ids": rules.end,
        "get_speech_tokens": [rules.start, rules.task, rules.no_timestamps],
        "get_speech_sizes": spectrogram.sizes(),
    }
    return engine_methods.lower_methods(decoder, step, job.partitioner, constants, others)


def round_weights(
    model: PreTrainedModel,
    settings: Quantization | None,
    dtype: torch.dtype,
    progress: Progress = silent,
    workload: Listening | None = None,
) -> None:
    if settings:
        settings = replace(settings, bits=settings.bits or _DEFAULT_BITS)
        # The tables of positions are small, and are indexed in a way that would unpack them.
        halves = (model.model.encoder, model.model.decoder)
        for half in halves:
            vars(half)["embed_positions"] = half._modules.pop("embed_positions")
        quantize(model, None, settings, dtype=dtype, progress=progress, workload=workload)
        for half in halves:
            half.embed_positions = vars(half).pop("embed_positions")
    cast_parameters(model, dtype)
