"""The stages of `anodize embed` and `anodize transcribe`, as their default exports compute them.

PyTorch runs transformers' own model in float16.
"""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.cases import MODEL_TOLERANCE, ModuleCase
from benchmarks.modules import MINILM, Network
from benchmarks.noise import values


def _packed(model: nn.Module, bits: int, group: int) -> nn.Module:
    """One width stands in for those that calibration would choose."""
    from anodize.llm import Quantization, quantize

    quantize(model, None, Quantization(bits, group, calibrated=False))
    return model


def _sentence_encoder(**sizes: int) -> nn.Module:
    from anodize.tasks.embedding import SentenceEncoder
    from anodize.tasks.encoders import Mixed
    from anodize.tasks.sentence_modules import Head, Normalize

    model = Network("bert", [], "", **sizes).network
    model.pooler = None
    return Mixed(
        SentenceEncoder(_packed(model, 6, 64), Head(["mean"], [Normalize()])), torch.half, {}
    )


class _PeerEncoder(Network):
    def __init__(self, **sizes: int) -> None:
        super().__init__("bert", ["input_ids"], "last_hidden_state", **sizes)

    def forward(self, tokens: Tensor, _: Tensor) -> Tensor:
        return nn.functional.normalize(super().forward(tokens).mean(1))


def _embed(name: str, texts: int, tokens: int, **sizes: int) -> ModuleCase:
    def inputs() -> list[Tensor]:
        return [torch.arange(texts * tokens).view(texts, -1) * 7, torch.full((texts,), tokens)]

    build, peer = partial(_sentence_encoder, **sizes), partial(_PeerEncoder, **sizes)
    name = f"embed/{name}/{texts}x{tokens}"
    return ModuleCase(name, build, inputs, peer, tolerance=MODEL_TOLERANCE, copies=1)


def _spectrogram() -> nn.Module:
    from transformers import WhisperFeatureExtractor

    from anodize.tasks.spectrogram import Spectrogram

    return Spectrogram(WhisperFeatureExtractor())


def _whisper(**sizes: int) -> nn.Module:
    """The sizes that transformers defaults to are whisper-tiny's."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    return WhisperForConditionalGeneration(WhisperConfig(use_cache=False, **sizes)).eval()


def _as_exported(**sizes: int) -> nn.Module:
    from anodize.llm import Quantization
    from anodize.tasks.speech import round_weights

    round_weights(model := _whisper(**sizes), Quantization(calibrated=False), torch.half)
    return model


class _Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.encoder = model.model.encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features)[0]


def _encode(name: str, frames: int, **sizes: int) -> ModuleCase:
    sizes |= {"max_source_positions": frames // 2}

    def build() -> nn.Module:
        from anodize.tasks.encoders import Mixed

        return Mixed(_Encoder(_as_exported(**sizes)), torch.half, {})

    return ModuleCase(
        f"transcribe/{name}/encoder",
        build,
        lambda: [values(1, 80, frames)],
        lambda: _Encoder(_whisper(**sizes).half()),
        tolerance=MODEL_TOLERANCE,
        copies=1,
    )


class _Attention(nn.Module):
    """A layer's attention alone, since a profile that leaves it out feeds NaNs to what follows."""

    def forward(self, heads: Tensor, lengths: Tensor) -> Tensor:
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mask = torch.arange(key.shape[2], device=key.device) < lengths[:, None, None, None]
        return nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


class _Step(nn.Module):
    """One token with Whisper's rules. It gives probabilities, since some logits are -inf."""

    def __init__(self, **sizes: int) -> None:
        from transformers import GenerationConfig

        from anodize.llm import Decoder
        from anodize.tasks.speech import Listener, Writer
        from anodize.tasks.speech_rules import Rules

        super().__init__()
        model = _as_exported(**sizes)
        Listener(model, torch.half)
        count = model.config.vocab_size
        tokens = GenerationConfig(
            eos_token_id=count - 40, decoder_start_token_id=0, no_timestamps_token_id=count - 30
        )
        writer = Writer(model, Rules(tokens, count))
        self.decoder = Decoder(writer, model.config.max_target_positions, 1, dtype=torch.half)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        return self.decoder(token, position).softmax(-1)


def _step(name: str, position: int, **sizes: int) -> ModuleCase:
    return ModuleCase(
        f"transcribe/{name}/step{position}",
        partial(_Step, **sizes),
        lambda: [torch.tensor([[7]]), torch.tensor([position])],
        tolerance=MODEL_TOLERANCE,
        copies=1,
        job=f"{name}-step{position}",
    )


_TINY_WHISPER = {
    "d_model": 64,
    "vocab_size": 128,
    "pad_token_id": 0,
    **{
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 64}.items()
    },
}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}

CASES = [
    *(_embed("minilm-l6", *shape, **MINILM) for shape in [(1, 16), (16, 128)]),
    ModuleCase(
        "embed/minilm-l6/16x128/attention",
        _Attention,
        lambda: [values(16, 128, 3, 12, 32), torch.full((16,), 128)],
        _Attention,
        copies=1,
    ),
    ModuleCase("transcribe/spectrogram", _spectrogram, lambda: [values(480_240).float()], copies=1),
    _encode("whisper-tiny", 3000),
    *(_step("whisper-tiny", position) for position in (4, 128)),
]
SMOKE_CASES = [
    _embed("tiny", 2, 4, **_TINY, num_attention_heads=1),
    _encode("tiny", 16, **_TINY_WHISPER),
    _step("tiny", 4, **_TINY_WHISPER, max_source_positions=8),
]
