"""A tiny model for each kind of layer state, and replies from the engine in tokens."""

import functools

import pytest
import torch

from anodize.llm.engine import Session, Status
from tests.llm.models import VOCABULARY, logits_of, tiny_model
from tests.llm.test_recurrent import recurrent_model

CONTEXT = 64
CHUNK = 8
# With so few tokens to choose from, the text repeats itself, and drafts are often half right.
FEW = (40, 41, 42)
ALL_BUT_A_FEW = [token for token in range(VOCABULARY) if token not in FEW]


class _InFloat64(torch.nn.Module):
    """The GPU has no such type, and a decoder does not narrow this spelling, so it runs outside."""

    def forward(self, x):
        return x.type(torch.DoubleTensor).sin().float()


def _partly_delegated():
    model = tiny_model()
    model.model.layers[0].mlp.act_fn = _InFloat64()
    return model


_MODELS = {
    "full": lambda: tiny_model(num_hidden_layers=1),
    "ring": lambda: tiny_model("mistral", num_hidden_layers=1),
    "quantized": lambda: tiny_model(num_hidden_layers=1),
    "shared": lambda: tiny_model("gemma4_text"),
    "convolution": lambda: recurrent_model("lfm2"),
    "recurrent": lambda: recurrent_model("qwen3_5_text"),
}
_QUICK = ("full", "ring", "recurrent")
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in _QUICK)) for kind in _MODELS]


@functools.cache
def source_model(kind):
    return {**_MODELS, "partly delegated": _partly_delegated}[kind]()


def greedy(kind, prompt, count):
    """What transformers chooses, with no cache."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits_of(source_model(kind), text)[-1].argmax()))
    return text[len(prompt) :]


def rest_of_reply(session):
    """The tokens that are still to come, and how the reply ends."""
    tokens = []
    while (step := session.next())[0] == Status.OK:
        tokens.append(step[1])
    return tokens, step[0]


def reply(session, prompt, count, stop_tokens=(), **request):
    session.start(prompt, stop_tokens, max_tokens=count, **request)
    return rest_of_reply(session)[0]


def fresh_reply(model, prompt, count, **request):
    """From an empty cache, one token at a time."""
    return reply(Session(model), prompt, count, lookup=False, **request)
