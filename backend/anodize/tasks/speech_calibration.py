"""What the quantizer watches a Whisper model do. No recording is at hand, so it hears babble."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anodize.tasks.passages import passages
from anodize.tasks.spectrogram import normalized

_PASSAGES = 16
_LENGTH = 256  # in tokens, and in positions of the encoder
_FRAMES_IN_A_SOUND = 8
# In hertz: where each of a voice's resonances can lie, and how wide it is.
_FORMANTS = [(250, 850, 60), (850, 2400, 90), (2300, 3200, 140), (3300, 4200, 220)]


def babble(extractor: Any, frames: int, generator: torch.Generator) -> Tensor:
    """Log-mel frames of a voice that glides between random vowels, hisses and pauses."""
    filters = torch.from_numpy(extractor.mel_filters).float()
    hertz = torch.linspace(0, extractor.sampling_rate / 2, len(filters))

    def gliding(low: float, high: float, every: int = _FRAMES_IN_A_SOUND) -> Tensor:
        targets = torch.rand(1, 1, frames // every + 2, generator=generator)
        return low + (high - low) * functional.interpolate(targets, frames, mode="linear")[0].T

    def resonance(centre: Tensor, width: float) -> Tensor:
        return 1 / (1 + ((hertz - centre) / width) ** 2)

    pitch = gliding(90, 220, every=frames) * gliding(0.85, 1.15, every=4 * _FRAMES_IN_A_SOUND)
    from_harmonic = (hertz + pitch / 2) % pitch - pitch / 2
    harmonics = torch.exp(-((from_harmonic / 35) ** 2)) / (1 + (hertz / 600) ** 2)
    vowel = harmonics * sum(resonance(gliding(low, high), width) for low, high, width in _FORMANTS)
    noise = torch.empty(frames, len(hertz)).exponential_(generator=generator)
    hiss = noise * resonance(gliding(2000, 7000), 900) ** 2
    room = noise * 10 ** gliding(-8, -3, every=frames) / (1 + hertz / 500)
    kind = gliding(0, 1)
    loudness = 10 ** gliding(0, 2.5)
    power = room + loudness * (vowel * (kind > 0.4) + 0.003 * hiss * ((kind > 0.25) & (kind < 0.4)))
    mel = (power @ filters).log10()
    return normalized(mel, torch.tensor([mel.max(), frames]))


@dataclass
class Listening:
    """The quantizer's workload. It needs as many rows in the encoder as in the decoder, so a
    passage comes with a few seconds of sound, somewhere in the window."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    extractor: Any
    start: int  # the token that opens a transcript
    bits_per_weight = 9.0

    def passages(self, text: str | None) -> Tensor:
        config = self.model.config
        length = min(_LENGTH, config.max_source_positions, config.max_target_positions)
        rows = passages(self.tokenizer, text, [length] * _PASSAGES)
        return torch.tensor([[self.start, *row * length][:length] for row in rows])

    def loss(self, passage: Tensor) -> Tensor:
        """The text does not match the sound, so the targets are drawn from the model itself."""
        (logits,) = self.run(passage[None])
        drawn = torch.multinomial(logits.softmax(-1), 1, generator=_generator(passage))
        return functional.cross_entropy(logits, drawn[:, 0], reduction="sum")

    def run(self, passages: Tensor) -> Tensor:
        encoder = self.model.model.encoder
        states = torch.stack([self._sound(passage) for passage in passages]).requires_grad_()
        for layer in encoder.layers:
            states = layer(states, None)
        heard = encoder.layer_norm(states)
        written = self.model.model.decoder(passages, encoder_hidden_states=heard, use_cache=False)
        return self.model.proj_out(written[0])

    def _sound(self, passage: Tensor) -> Tensor:
        """As the encoder's first layer gets it."""
        encoder, generator = self.model.model.encoder, _generator(passage)
        frames = babble(self.extractor, 2 * len(passage), generator)
        states = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(frames.T)))).T
        places = encoder.embed_positions.weight
        start = int(torch.randint(len(places) - len(states) + 1, (), generator=generator))
        return states + places[start : start + len(states)]


def _generator(passage: Tensor) -> torch.Generator:
    return torch.Generator().manual_seed(int(passage.sum()))
