"""What one token costs in each family of dense layer, on Apple's tiles."""

import pytest
import torch

from anodize.llm import Decoder, Quantization, quantize
from tests.llm.models import logits_of, some_tokens, tiny_model, tiny_tokenizer
from tests.support import lower, relative_error

_DENSE = {"intermediate_size": 96, "num_key_value_heads": 2}


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "settings", "most"),
    [
        ("llama", {}, 5),
        ("qwen3", {}, 5),
        ("phi3", _DENSE, 5),
        ("gpt2", {}, 5),
        ("gemma2", {}, 5),
        ("gemma3_text", {}, 5),
        slow("phi3", {**_DENSE, "partial_rotary_factor": 0.75}, 5),
        slow("qwen2", _DENSE, 5),
        slow("mistral", {}, 5),
        slow("stablelm", {}, 5),
        slow("gpt_neox", {}, 5),
        slow("falcon", {}, 5),
        slow("phi", _DENSE, 5),
        slow("starcoder2", _DENSE, 5),
        slow("granite", _DENSE, 5),
        slow("cohere", _DENSE, 5),
        slow("olmo", _DENSE, 5),
        # Its query norm spans all heads, so the mean takes a dispatch of its own.
        slow("olmo2", _DENSE, 6),
        slow("glm4", {**_DENSE, "head_dim": 32}, 5),
    ],
)
def test_a_layer_takes_few_dispatches_and_no_slow_path(architecture, settings, most):
    model = tiny_model(architecture, **settings)
    quantize(model, tiny_tokenizer(), Quantization(bits=4, calibrated=False), dtype=torch.float32)
    loaded = lower(Decoder(model, context=40, chunk=12).export())

    explanation = loaded.explain()
    labels = [dispatch.label for dispatch in explanation.program]
    first, second = (n for n, label in enumerate(labels) if label.startswith("attention"))
    assert second - first <= most, "\n".join(labels)
    assert len(labels) <= 2 * most + 3, "\n".join(labels)
    assert explanation.slow == []

    tokens = some_tokens(17)
    expected = logits_of(model, tokens)
    for start, end in [(0, 12), (12, 13), (13, 16), (16, 17)]:
        logits = loaded(torch.tensor([tokens[start:end]]), torch.tensor([start]))
        assert relative_error(logits[0], expected[end - 1]) < 1e-5
