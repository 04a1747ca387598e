"""The real model, from the hub."""

import pydoc_data.topics

import pytest
import torch

from anodize.explain import explain
from anodize.llm import ExportedModel, Quantization, export_model, quantize, source
from tests.llm.models import logits_of
from tests.support import relative_error

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(pydoc_data.topics.topics.values())[:10_000]
PLAIN = Quantization(bits=4, calibrated=False)
PROMPT = 40


def assert_one_short_program(path):
    explanation = explain(path.read_bytes())
    assert (explanation.partitions, explanation.outside) == (1, [])
    assert explanation.dispatches <= 160


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_four_bits_match_eager_over_a_prefill_and_32_steps(dtype, tolerance, tmp_path):
    (path,) = export_model(NAME, tmp_path / "smollm2.pte", PLAIN, dtype=dtype)
    assert_one_short_program(path)
    assert dtype == torch.float32 or path.stat().st_size <= 85_000_000

    model, tokenizer = source.load_model(NAME), source.load_tokenizer(NAME)
    quantize(model, tokenizer, PLAIN, dtype=dtype)
    tokens = tokenizer(TEXT).input_ids[: PROMPT + 32]
    expected = logits_of(model.float(), tokens)
    exported = ExportedModel(path)
    for length in range(PROMPT, len(tokens) + 1):
        error = relative_error(exported.next_logits(tokens[:length]), expected[length - 1])
        assert error <= tolerance, f"after {length} tokens"


def test_the_default_is_small_and_good(anodize_command, tmp_path):
    path = tmp_path / "smollm2.pte"
    assert anodize_command("export", NAME, "-o", path).status == 0
    assert_one_short_program(path)
    assert path.stat().st_size <= 85_000_000
    assert "Paris" in anodize_command("generate", path, "What is the capital of France?").out

    (tmp_path / "text").write_text(TEXT)
    rows = anodize_command("eval", path, "--text", tmp_path / "text").out.splitlines()[1:]
    original, quantized = (float(row.split()[0]) for row in rows)
    assert quantized <= 1.15 * original
